"""Variants for GPUs and TPUs, where products must be large, and passes over memory few."""

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._attention.attend import AttentionPass, attention_backward, attention_forward
from jaxops._attention.operands import Method, Operands
from jaxops._base.arrays import at_least, cast, in_float16, inverse_power_of_two, row_peak, row_sum
from jaxops._base.bits import PACKING_PLATFORMS
from jaxops._base.chunks import to_be_overwritten
from jaxops._base.compiling import logger
from jaxops._base.opaque import in_order, kept_in_memory, stays_rounded
from jaxops._base.types import Axes, Function, Tree
from jaxops._heads.linear import product
from jaxops._math.moments import Span, Standardizer, measure_rows, two_sums
from jaxops._math.special import above_zero, clipped_sum

Pair = tuple[Array, Array]


def _reduced_together(a: Array, b: Array, axes: Axes, combine_a: Function = lax.add) -> Pair:
    """Reduces `a` and sums `b`, in one pass whose results are many.

    XLA would store the operands of two reductions down a column, or of one with few results.
    """
    zeros = (np.zeros((), a.dtype),) * 2
    for stage in filter(None, (axes[-1:], axes[:-1])):
        a, b = lax.reduce((a, b), zeros, lambda x, y: (combine_a(x[0], y[0]), x[1] + y[1]), stage)
        a, b = (lax.expand_dims(x, stage) for x in (a, b))
    return a, b


@two_sums.variant("gpu")
def _two_sums(a: Array, b: Array, *, axes: Axes) -> Pair:
    return _reduced_together(a, b, axes)


def _measure_narrow_groups(x: Array, epsilon: Array, span: Span) -> Standardizer:
    """Takes two passes, of two reductions each."""
    z = cast(x, epsilon.dtype)
    peak, mean = _reduced_together(jnp.abs(z), z * (1 / span.size(z)), span.axes, lax.max)
    unit = inverse_power_of_two(jnp.maximum(span.by_group(row_peak, peak), jnp.sqrt(epsilon)))
    mean = span.by_group(row_sum, mean)
    pivot = lax.reduce_precision(mean, 8, jnp.finfo(x.dtype).nmant)  # Exact for a constant row.
    deviation = span.spread(Standardizer(unit, pivot * unit, None, unit), z).deviation(z)
    sums = _reduced_together(deviation, deviation * deviation, span.axes)
    drift, squares = (span.by_group(row_sum, total) / span.size(z) for total in sums)
    variance = at_least(squares - drift * drift, 0)
    unit = jnp.where((variance == 0) & (drift == 0), 1, unit)  # Or `epsilon` could underflow.
    return Standardizer(unit, pivot * unit, drift, lax.rsqrt(variance + epsilon * unit * unit))


@measure_rows.variant("gpu", "tpu")
def _measure_rows(x: Array, epsilon: Array, *, span: Span, centre: bool) -> Standardizer:
    if span.groups and x.dtype.itemsize == 2:
        return _measure_narrow_groups(x, epsilon, span)
    return measure_rows.plain(x, epsilon, span=span, centre=centre)


@product.variant("gpu", "tpu")
def _product(
    a: Array, b: Array, *, axes: tuple[Axes, Axes], precision: lax.PrecisionLike, dtype: np.dtype
) -> Array:
    if a.dtype == b.dtype:
        return lax.dot_general(a, b, (axes, ((), ())), precision, dtype)
    (a, of_a), (b, of_b) = ((x, 1.0) if x.dtype == np.float16 else in_float16(x) for x in (a, b))
    return cast(of_a * of_b * lax.dot_general(a, b, (axes, ((), ())), precision, np.float32), dtype)


@in_order.variant("gpu", "tpu")
def _in_order(first: Tree, then: Tree) -> tuple[Tree, Tree]:
    return lax.optimization_barrier((first, then))


PACKING_PLATFORMS.add("gpu")


@kept_in_memory.variant("gpu", "tpu")
def _kept_in_memory(x: Array) -> Array:
    """XLA would compute `x` again in the backward pass, and so keep its larger source."""
    return lax.optimization_barrier(x)


@stays_rounded.variant("gpu")
def _stays_rounded(x: Array) -> Array:
    """XLA drops a rounding that the next step widens again, unless a step lies between them."""
    return jnp.where(jnp.isnan(x), jnp.nan, x)


# With these two short forms, XLA fuses an activation into a norm that follows it.
@above_zero.variant("gpu")
def _above_zero(x: Array) -> Array:
    """A GPU compares subnormal numbers as they are."""
    return x > 0


@clipped_sum.variant("gpu")
def _clipped_sum(x: Array, offset: Array) -> Array:
    return lax.clamp(np.zeros((), x.dtype), x + offset, np.ones((), x.dtype))


def _attention(
    step: AttentionPass, operands: Operands, *arrays: Tree, method: Method, **options: Any
) -> Tree:
    """Multiplies half precision as it is."""
    if (dtype := operands.inputs.query.dtype).itemsize == 2:
        method = method._replace(dtype=dtype)
    return step.in_tiles(operands, *arrays, method=method, **options)


def _attention_on_gpu(step: AttentionPass, *arrays: Tree, method: Method, **options: Any) -> Tree:
    if method.cudnn is None:
        return _attention(step, *arrays, method=method, **options)
    logger.debug("%s runs on cuDNN.", step.plain.__name__)
    return step.on_cudnn(*arrays, method=method, **options)


for _step in (attention_forward, attention_backward):
    _step.variant("tpu")(functools.partial(_attention, _step))
    _step.variant("gpu")(functools.partial(_attention_on_gpu, _step))


@to_be_overwritten.variant("gpu")
def _to_be_overwritten(x: Array) -> Array:
    return lax.empty(x.shape, x.dtype)
