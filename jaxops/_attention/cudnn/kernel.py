"""Calls the forward and the backward kernel on each device's own sequences and heads.

JAX's wrapper of the kernel would give each device the whole mask, and cannot split grouped heads.
"""

import math
import string
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import AbstractMesh, Mesh, NamedSharding, Sharding

from jaxops._attention.operands import CudnnCall
from jaxops._base.arrays import cast, only_where
from jaxops._base.types import Function, Shape, Tree

_HEADS = "kg"
Split = dict[str, tuple[str, ...]]  # The mesh axes that split each named axis of the arrays.
_QUERY, _KEY, _SCORES, _LOGSUMEXP = "tkgh", "skgh", "kgts", "kgto"
SHRINK = 2.0**-30  # A query times this has scores of nearly 0, and loses no bit in bfloat16.


class NamedShape(NamedTuple):
    """An array's shape, and a letter for each axis after the batch. `k` and `g` are the heads."""

    shape: Shape
    letters: str

    @property
    def lanes(self) -> str:
        return string.ascii_uppercase[: len(self.shape) - len(self.letters)] + _HEADS

    @property
    def names(self) -> list[str]:
        """Names every axis. A lane along which the array broadcasts gets a name of its own."""
        pairs = zip(self.lanes.removesuffix(_HEADS) + self.letters, self.shape, strict=True)
        return [f"one_{a}" if a in self.lanes and n == 1 else a for a, n in pairs]


def on_shards(
    f: Function,
    arrays: Sequence[Array],
    layouts: Sequence[NamedShape],
    results: Sequence[NamedShape],
) -> Sequence[Array]:
    """Calls `f(*arrays)`, split as the lanes of the first array are.

    A result is summed over the devices that split a lane along which it has size 1.
    """
    first = layouts[0]

    def partition(mesh: Mesh, given: Sequence[Any], _: object) -> tuple[Any, ...]:
        mesh, split = _split_of(given[0].sharding, first, mesh.axis_sizes)

        def sharding(layout: NamedShape) -> NamedSharding:
            return NamedSharding(mesh, jax.P(*map(split.get, layout.names)))

        def summed(x: Array, layout: NamedShape) -> Array:
            shared = tuple(a for lane in split if lane not in layout.names for a in split[lane])
            return lax.psum(x, shared) if shared else x

        def on_shard(*arrays: Array) -> tuple[Array, ...]:
            with jax.sharding.use_abstract_mesh(AbstractMesh((), ())):
                return tuple(map(summed, f(*arrays), results))

        return mesh, on_shard, tuple(map(sharding, results)), tuple(map(sharding, layouts))

    partitioned = custom_partitioning(lambda *arrays: tuple(f(*arrays)))
    names = [[layout.names for layout in side] for side in (layouts, results)]
    partitioned.def_partition(
        partition,
        infer_sharding_from_operands=lambda *given: partition(*given)[2],  # Only without Shardy.
        decode_shardings=False,  # JAX cannot decode a split over a part of a mesh's axis.
        sharding_rule=" -> ".join(", ".join(map(" ".join, side)) for side in names),
        need_replication_factors=tuple(
            dict.fromkeys(a for side in names for its in side for a in its if a not in first.lanes)
        ),
    )
    return partitioned(*arrays)


def _split_of(sharding: Sharding, layout: NamedShape, mesh_sizes: Shape) -> tuple[Mesh, Split]:
    """Describes how `sharding` splits the lanes, on a mesh whose axes have prime sizes.

    Where that cannot describe it, the answer is another split, and the compiler moves the data.
    """
    count = sharding.num_devices
    sizes = [prime for size in mesh_sizes or [count] for prime in _prime_factors(size)]
    slices: Any = sharding.devices_indices_map((count,) * len(layout.shape))
    mesh = Mesh(np.reshape(list(slices), sizes), tuple(f"part{i}" for i in range(len(sizes))))
    starts = np.array([[part.start or 0 for part in its] for its in slices.values()])
    # How far one step along each axis of the mesh moves a device's shard.
    steps = {
        name: abs(starts[math.prod(sizes[i + 1 :])] - starts[0])
        for i, name in enumerate(mesh.axis_names)
    }
    split: Split = {}
    for axis, (lane, length) in enumerate(zip(layout.names, layout.shape, strict=True)):
        for _, name in sorted((-step[axis], name) for name, step in steps.items() if step[axis]):
            if lane in layout.lanes and length % mesh.shape[name] == 0:
                split[lane], length = (*split.get(lane, ()), name), length // mesh.shape[name]
                del steps[name]
    return mesh, split


def _prime_factors(n: int) -> list[int]:
    least = next((p for p in range(2, n + 1) if n % p == 0), None)
    return [] if least is None else [least, *_prime_factors(n // least)]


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
    wide = [leaf for leaf in jax.tree.leaves(pull) if leaf.dtype == np.float32]
    batch, queries, heads, _ = result.shape
    if [leaf.shape for leaf in wide] != [(batch, heads, queries)]:
        raise NotImplementedError(f"This JAX keeps other float32 residuals for cuDNN: {wide}.")
    return result, wide[0], pull


def _with_residuals(pull: Tree, replacements: Sequence[tuple[Array, Array]]) -> Tree:
    """Returns the pullback with some residuals replaced, each given as `(old, new)`."""
    leaves, tree = jax.tree.flatten(pull)
    for old, new in replacements:
        if not any(leaf is old for leaf in leaves):
            raise NotImplementedError(f"This JAX does not keep {old} as a residual for cuDNN.")
        leaves = [new.reshape(old.shape) if leaf is old else leaf for leaf in leaves]
    return jax.tree.unflatten(tree, leaves)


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
            pull = _with_residuals(pull, [(again, result), (its_logsumexp, logsumexp)])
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
