"""Calls the forward and the backward kernel, on arrays that they take as they are."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._attention.cudnn.partition import NamedShape, on_shards
from jaxops._attention.operands import CudnnCall
from jaxops._base.arrays import cast, only_where
from jaxops._base.types import Function, Tree

_QUERY, _KEY, _SCORES, _LOGSUMEXP = "tkgh", "skgh", "kgts", "kgto"
SHRINK = 2.0**-30  # A query times this has scores of nearly 0, and loses no bit in bfloat16.


class KernelInputs(NamedTuple):
    """Each array has all batch axes or broadcasts along all, and likewise its two axes of heads.

    The lengths are those of `padded_lengths`. Never both a bias and a mask are present.
    """

    query: Array
    key: Array
    value: Array
    bias: Array | None = None
    mask: Array | None = None
    lengths: Array | None = None  # [..., 2], of the queries and of the keys.

    @property
    def layouts(self) -> list[NamedShape]:
        """Describes the arrays that are present."""
        pairs = zip(self, (_QUERY, _KEY, _KEY, _SCORES, _SCORES, "l"), strict=True)
        return [NamedShape(x.shape, letters) for x, letters in pairs if x is not None]

    @property
    def per_query(self) -> NamedShape:
        *batch, queries, key_heads, group, _ = self.query.shape
        return NamedShape((*batch, key_heads, group, queries, 1), _LOGSUMEXP)


def _attend(call: CudnnCall, inputs: KernelInputs) -> Array:
    def flat(x: Array, heads: int) -> Array:
        """Leaves one batch axis, and one axis of heads where two begin at `heads`."""
        return x.reshape(math.prod(x.shape[:-4]), *x.shape[-4:heads], -1, *x.shape[heads:][2:])

    lengths: Any = (None, None) if inputs.lengths is None else inputs.lengths.reshape(-1, 2).T
    return jax.nn.dot_product_attention(
        *(flat(x, -3) for x in inputs[:3] if x is not None),
        *jax.tree.map(lambda x: flat(x, -4), (inputs.bias, inputs.mask)),
        scale=call.scale,
        is_causal=call.is_causal,
        query_seq_lengths=lengths[0],
        key_value_seq_lengths=lengths[1],
        local_window_size=None if call.window is None else (call.window, 0),
        implementation="cudnn",
    )


def _linearized(call: CudnnCall, inputs: KernelInputs, count: int) -> tuple[Array, Array, Tree]:
    """Returns the result, the logsumexp, and the pullback to the first `count` inputs."""
    result, pull = jax.vjp(
        lambda *first: _attend(call, KernelInputs(*first, *inputs[count:])), *inputs[:count]
    )
    # JAX returns the logsumexp only in half precision, but its pullback holds it in float32.
    (logsumexp,) = (leaf for leaf in jax.tree.leaves(pull) if leaf.dtype == np.float32)
    if logsumexp.shape != (result.shape[0], result.shape[2], result.shape[1]):
        raise NotImplementedError(f"cuDNN saves a float32 array of shape {logsumexp.shape}.")
    return result, logsumexp, pull


def _split(
    f: Function, arguments: Tree, layouts: list[NamedShape], results: list[NamedShape]
) -> Tree:
    leaves, tree = jax.tree.flatten(arguments)
    return on_shards(lambda *xs: f(*jax.tree.unflatten(tree, xs)), leaves, layouts, results)


def forward(call: CudnnCall, inputs: KernelInputs) -> tuple[Array, Array]:
    """Returns the result, like the queries, and the logsumexp, like the scores with one key."""

    def on_shard(inputs: KernelInputs) -> tuple[Array, Array]:
        result, logsumexp, _ = _linearized(call, inputs, 3)
        return result.reshape(inputs.query.shape), logsumexp.reshape(inputs.per_query.shape)

    return _split(on_shard, (inputs,), inputs.layouts, [inputs.layouts[0], inputs.per_query])


def backward(
    call: CudnnCall,
    inputs: KernelInputs,
    result: Array,
    logsumexp: Array,
    g: Array,
    shrunk: Array | None,
    count: int,
) -> tuple[Array, ...]:
    """Returns the gradients of the first `count` inputs, in float32.

    `shrunk` marks the queries that were multiplied by `SHRINK`. The keys get the gradient that
    they would get from those queries at full size.
    """

    def on_shard(
        inputs: KernelInputs, result: Array, logsumexp: Array, g: Array, shrunk: Array | None
    ) -> list[Array]:
        def pulled(g: Array, count: int) -> list[Array]:
            # The pullback is built around the saved arrays, so that no forward kernel runs again.
            again, its_logsumexp, pull = _linearized(call, inputs, count)
            saved: Any = {id(again): result, id(its_logsumexp): logsumexp}
            pull = jax.tree.map(lambda leaf: saved.get(id(leaf), leaf).reshape(leaf.shape), pull)
            return list(pull(g.reshape(again.shape)))

        def with_shrunk(d_key: Array) -> Array:
            return d_key + pulled(only_where(g, shrunk, 0), 3)[1] / SHRINK

        gradients = pulled(g, count)
        if shrunk is not None:  # They are padding, which a loss seldom reads.
            with jax.named_scope("shrunk_queries_count"):
                counts = jnp.any(shrunk & (g != 0))
                gradients[1] = lax.cond(counts, with_shrunk, lambda d_key: d_key, gradients[1])
        return [cast(gradient, np.float32) for gradient in gradients]

    layouts = [*inputs.layouts, inputs.layouts[0], inputs.per_query, inputs.layouts[0]]
    layouts += [] if shrunk is None else [NamedShape(shrunk.shape, "tkgo")]
    return _split(on_shard, (inputs, result, logsumexp, g, shrunk), layouts, layouts[:count])
