"""The norms: reductions that share their passes over memory."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._base.arrays import at_least, cast, inverse_power_of_two, row_peak, row_sum
from jaxops._base.types import Axes, Function
from jaxops._math.moments import Span, Standardizer, measure_rows, two_sums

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
    return measure_rows.reference(x, epsilon, span=span, centre=centre)
