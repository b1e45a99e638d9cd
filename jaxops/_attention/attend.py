"""Attention's VJP, and its two passes as functions that a platform can replace."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._attention import passes
from jaxops._attention.cudnn import passes as kernel_passes
from jaxops._attention.cudnn.choice import for_bias_gradient
from jaxops._attention.operands import (
    Attended,
    AttentionInputs,
    Method,
    Operands,
    Rules,
    like_query,
)
from jaxops._attention.tiles import tile_shape
from jaxops._base.arrays import cast, mapped_axis_first
from jaxops._base.autodiff import apply_rule
from jaxops._base.checks import nan_unless
from jaxops._base.compiling import logger
from jaxops._base.opaque import Call, Dims, Dispatched, batched_by
from jaxops._base.sharding import likely_devices
from jaxops._base.trees import all_present
from jaxops._base.types import Function, Shape, Tree


def _mapped_size(x: Array, dim: int | None) -> int | None:
    return None if dim is None else x.shape[dim]


def _spread(x: Array, size: int) -> Array:
    """Gives each item of a `vmap` a copy, if they share `x`."""
    return jnp.broadcast_to(x, (size, *x.shape[1:]))


def _in_one_tile(f: Function) -> Function:
    def whole(operands: Operands, *arrays: Tree, **options: object) -> Tree:
        return f(operands.without_padding(), *arrays, **options, sizes=operands.inputs.scores_shape)

    whole.__name__ = f"attention_{f.__name__}"
    return whole


def in_tiles(
    f: Function,
    operands: Operands,
    *arrays: Tree,
    method: Method,
    suggest: Function = tile_shape,
    **options: object,
) -> Tree:
    """Runs the pass `f` in tiles of the shape that `suggest` gives."""
    if method.cudnn and method.cudnn.is_required:
        raise ValueError(
            '`implementation` is "cudnn", which needs a program that is compiled for a CUDA device '
            "and not exported. Pass None, to take cuDNN only where it runs."
        )
    sizes = shape = operands.inputs.scores_shape
    if all(isinstance(n, int) and n for n in shape[-2:]):
        sizes = suggest(shape, likely_devices(*operands.inputs[:3]))
    logger.debug("attention_%s runs in tiles of %s, of scores %s.", f.__name__, sizes, shape)
    return f(operands, *arrays, method=method, **options, sizes=sizes)


class AttentionPass(Dispatched):
    """A pass that runs in tiles. JAX differentiates it in one tile, which needs no loop."""

    def __init__(self, f: Function, on_cudnn: Function) -> None:
        super().__init__(_in_one_tile(f))
        self.in_tiles, self.on_cudnn = functools.partial(in_tiles, f), on_cudnn

    def __call__(self, *arguments: Tree, **options: Any) -> Tree:
        if "wanted" in options and options["wanted"].bias:
            options["method"] = for_bias_gradient(arguments[0], options["method"])
        return super().__call__(*arguments, **options)

    def replacement(self, platform: str, exporting: bool) -> Function:
        # An export may run on a GPU that cuDNN was never checked on.
        variant = None if exporting and platform == "gpu" else self.variants.get(platform)
        return variant or self.in_tiles

    def partitioned_variant(self, call: Call) -> Function | None:
        method: Any = dict(call.options)["method"]
        return self.on_cudnn if method.cudnn else None

    def batch(self, call: Call, leaves: Sequence[Array], dims: Dims) -> Tree:
        """Makes the mapped axis a batch axis, so that all sequences share one loop."""
        size = jax.tree.leaves(list(map(_mapped_size, leaves, dims)))[0]
        rank = leaves[0].ndim + (dims[0] is None)
        lifted = (mapped_axis_first(x, dim, rank) for x, dim in zip(leaves, dims, strict=True))
        tree: Any = call.tree
        operands, *others = tree.unflatten(lifted)
        spread = functools.partial(_spread, size=size)
        wanted: Any = dict(call.options).get("wanted", (False,) * len(operands.inputs))
        each = zip(operands.inputs, (True, True, True, *wanted[3:]), strict=True)
        inputs = AttentionInputs(*(spread(x) if flag else x for x, flag in each))
        arguments = operands._replace(inputs=inputs), *jax.tree.map(spread, others)
        return call.apply(self, *jax.tree.leaves(arguments))


attention_forward = AttentionPass(passes.forward, kernel_passes.forward)
attention_backward = AttentionPass(passes.backward, kernel_passes.backward)


def _with_longest_length(
    inputs: AttentionInputs, rules: Rules
) -> tuple[AttentionInputs, Rules, Array]:
    """Lets the items along axis 0 share their keys, though each has its own number of them.

    A key that only some have must not bring NaN to the others. So such a key is cleared, and the
    third result is a factor that is NaN for the items that have it.
    """
    exists = rules.key_exists
    assert exists is not None
    is_disputed = like_query((exists.any(0, keepdims=True) & ~exists.all(0, keepdims=True)).mT)
    is_finite = all_present(*(jnp.isfinite(x).all(-1, keepdims=True) for x in inputs[1:3]))
    is_bad = is_disputed & ~is_finite
    key, value = (jnp.where(is_bad, 0, x) for x in inputs[1:3])
    has_bad = jnp.any(exists & jnp.moveaxis(is_bad, -4, -2).mT, -1, keepdims=True)
    last = jnp.sum(exists, -1, np.int32, keepdims=True) - 1
    last = last if rules.last is None else jnp.minimum(rules.last, last)
    return (
        inputs._replace(key=key, value=value),
        rules._replace(last=last, key_exists=exists.any(0, keepdims=True)),
        nan_unless(~has_bad, inputs.scale.dtype),
    )


def _batch(dims: tuple[Operands], operands: Operands, *, method: Method) -> tuple[Array, Array]:
    """Attends once for all items of a `vmap`, so that what they share gets one gradient."""
    (its,) = dims
    size = jax.tree.leaves(jax.tree.map(_mapped_size, operands, its))[0]
    rank = operands.inputs.query.ndim + (its.inputs.query is None)
    inputs, rules, dropout = jax.tree.map(
        functools.partial(mapped_axis_first, rank=rank), operands, its
    )
    if method.cudnn or jax.tree.leaves((its.inputs.key, its.inputs.value)):
        inputs = AttentionInputs(*(_spread(x, size) for x in inputs[:3]), *inputs[3:])
        return attend(Operands(inputs, rules, dropout), method=method)

    # The items share their keys, as the heads of a group do. So they become more such heads.
    group, validity = inputs.query.shape[-2], None
    if its.rules.key_exists is not None:
        inputs, rules, validity = _with_longest_length(inputs, rules)

    def as_heads(x: Array, axis: int = -3) -> Array:
        if x.shape[0] == x.shape[axis] == 1:
            return x[0]
        x = jnp.moveaxis(_spread(x, size), 0, axis - 1)
        x = jnp.broadcast_to(x, (*x.shape[:axis], group, *x.shape[axis + 1 :]))
        return lax.collapse(x, rank + axis - 1, rank + axis + 1)

    def as_items(x: Array, axis: int) -> Array:
        x = x.reshape(*x.shape[:axis], size, group, *x.shape[axis + 1 :])
        return jnp.moveaxis(x, axis - 1, 0)

    query = as_heads(_spread(inputs.query, size), -2)
    small, rules, dropout = jax.tree.map(as_heads, (inputs[3:], rules, dropout))
    inputs = AttentionInputs(query, inputs.key[0], inputs.value[0], *small)
    result, logsumexp = attend(Operands(inputs, rules, dropout), method=method)
    result, logsumexp = as_items(result, -2), as_items(logsumexp, -3)
    if validity is None:
        return result, logsumexp
    return result * cast(like_query(validity), result.dtype), logsumexp * validity


@batched_by(_batch)
def attend(operands: Operands, *, method: Method) -> tuple[Array, Array]:
    """Returns the result, like the queries, and the logsumexp, like the scores with one key."""

    def forward(
        _: object, operands: Operands
    ) -> tuple[tuple[Array, Array], tuple[Operands, Attended]]:
        result, peak, total = attention_forward(operands, method=method)
        logsumexp = peak + jnp.log(jnp.where(total == 0, 1, total))
        attended = Attended(result, passes.finite(peak), total)
        return (cast(result, operands.inputs.query.dtype), logsumexp), (operands, attended)

    def backward(
        wanted: tuple[Operands],
        residuals: tuple[Operands, Attended],
        cotangents: tuple[Array | None, ...],
    ) -> tuple[Operands]:
        (operands, attended), (g, d_logsumexp) = residuals, cotangents
        g = jnp.zeros_like(attended.result) if g is None else g
        flags = AttentionInputs(*map(bool, wanted[0].inputs))
        found = attention_backward(
            operands, attended, (g, d_logsumexp), wanted=flags, method=method
        )
        return (Operands(found, None, None),)  # type: ignore[arg-type]

    return apply_rule(forward, backward, operands)


def describe_attention(operands: Operands, *, method: Method) -> tuple[Shape, str]:
    """Returns the scores' shape for a call of `attend`, and which implementation it takes."""
    *batch, key_heads, group, queries, keys = operands.inputs.scores_shape
    way = (
        "cuDNN, if it passes its check" if method.cudnn else f"our tiles, because {method.obstacle}"
    )
    return (*batch, key_heads * group, queries, keys), f"It takes {way}."
