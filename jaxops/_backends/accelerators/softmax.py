"""Softmaxes that a GPU runs in one kernel per pass, with each row held in registers.

XLA does so only for a single result, built from steps of the form `a op broadcast(reduce(a))` in
which the reduction has no other use. Hence the odd-looking sums here, and hence the backward pass
measures the row again, behind a barrier that keeps it apart from the forward pass.
"""

import math

import jax.numpy as jnp
from jax import Array, lax

from jaxops._activations.softmax import (
    keeps_result,
    log_softmax_backward,
    log_softmax_forward,
    softmax_backward,
    softmax_forward,
)
from jaxops._base.arrays import (
    cast,
    only_where,
    row_sum,
)
from jaxops._base.types import Axes
from jaxops._math.denominators import (
    Denominator,
    SplitDenominator,
    existing_logits,
    exponentials,
    fusible_centred,
    fusible_softmax,
    fusible_total,
    softmax_value,
)

_LONGEST_ROW = 16384
_LAST = (-1,)
_MINOR, _MAJOR = 0.5, 0.6  # The gap keeps a rounding from putting a probability on both sides.


def _is_short(x: Array, axes: Axes) -> bool:
    return axes == (x.ndim - 1,) and isinstance(x.shape[-1], int) and x.shape[-1] <= _LONGEST_ROW


@softmax_value.variant("gpu")
def _softmax_value(x: Array, where: Array | None, *, axes: Axes) -> Array:
    if not _is_short(x, axes):
        return softmax_value.reference(x, where, axes=axes)
    return cast(only_where(fusible_softmax(existing_logits(x, where), _LAST), where, 0), x.dtype)


@softmax_forward.variant("gpu")
def _softmax_forward(x: Array, where: Array | None, *, axes: Axes) -> tuple[Array, Denominator]:
    p, denominator = softmax_forward.reference(x, where, axes=axes)
    return _softmax_value(x, where, axes=axes) if _is_short(x, axes) else p, denominator


@softmax_backward.variant("gpu")
def _softmax_backward(
    kept: Array, where: Array | None, statistics: Denominator, cotangent: Array, *, axes: Axes
) -> Array:
    if not _is_short(kept, axes):
        return softmax_backward.reference(kept, where, statistics, cotangent, axes=axes)
    p = lax.optimization_barrier(kept)
    p = p if keeps_result(p) else fusible_softmax(existing_logits(p, where), _LAST)
    g = jnp.where(p == 0, 0, cast(cotangent, p.dtype))
    once = g - row_sum(p * g, _LAST)  # Near p = 1 this leaves a rounding error.
    return only_where(p * (once - row_sum(p * once, _LAST)), where, 0)


@log_softmax_forward.variant("gpu")
def _log_softmax_forward(
    x: Array, where: Array | None, *, axes: Axes
) -> tuple[Array, SplitDenominator]:
    y, statistics = log_softmax_forward.reference(x, where, axes=axes)
    if not _is_short(x, axes):
        return y, statistics
    centred = fusible_centred(existing_logits(x, where), _LAST)
    y = centred - jnp.log(fusible_total(jnp.exp(centred), _LAST))
    minor = jnp.where(y < math.log(_MINOR), jnp.exp(y), 0)
    y = jnp.where(y > math.log(_MAJOR), minor + jnp.log1p(-row_sum(minor, _LAST)), y)
    return cast(only_where(y, where, -jnp.inf), x.dtype), statistics


@log_softmax_backward.variant("gpu")
def _log_softmax_backward(
    x: Array, where: Array | None, statistics: SplitDenominator, cotangent: Array, *, axes: Axes
) -> Array:
    if not _is_short(x, axes):
        return log_softmax_backward.reference(x, where, statistics, cotangent, axes=axes)
    p = fusible_softmax(existing_logits(lax.optimization_barrier(x), where), _LAST)
    g = only_where(cast(cotangent, p.dtype), where, 0)
    minor = jnp.where(p < _MINOR, p, 0)
    complement = jnp.where(p > _MAJOR, minor + row_sum(minor, _LAST), 1 - p)
    gradient = g * complement + p * (g - row_sum(g, _LAST))
    return jnp.where(p + row_sum(p, _LAST) == 0, 0, only_where(gradient, where, 0))


@exponentials.variant("gpu")
def _exponentials(z: Array, peak: Array, left_out: Array | None = None) -> Array:
    # XLA would store a comparison of `z` that two passes share. Halving keeps +inf apart.
    info = jnp.finfo(z.dtype)
    factor = jnp.where(peak == jnp.inf, 0.5, jnp.ones_like(peak))
    e = jnp.exp(jnp.minimum(z * factor - jnp.clip(peak, info.min, info.max), 0))
    return e if left_out is None else jnp.where(left_out, 0, e)
