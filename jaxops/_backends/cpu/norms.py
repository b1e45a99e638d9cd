"""The norms. Each sum is a pass of its own here, and most would store their operand first."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._base.arrays import cast, leveller
from jaxops._base.types import Axes
from jaxops._math.moments import Span, Standardizer, measure_rows, standardized_sum, weighted_sum
from jaxops._math.partial_moments import measure_part


@measure_rows.variant("cpu")
def _measure_rows(x: Array, epsilon: Array, *, span: Span, centre: bool) -> Standardizer:
    """Tries the mean of the squares less the square of the mean. A branch costs a CPU nothing."""
    careful = functools.partial(measure_rows.plain, x, epsilon, span=span, centre=centre)
    if epsilon.dtype != np.float32:
        return careful()
    z = cast(x, np.float32)
    squares = span.mean(z * z)
    mean = span.mean(z) if centre else jnp.zeros_like(squares)
    variance = squares - mean * mean
    in_range = (squares < 2.0**80) & (variance + epsilon > 2.0**-80)
    # The mean's own rounding must be small beside the spread, however large `epsilon` is.
    is_safe = in_range & ((mean == 0) | ((squares > 2.0**-80) & (squares < 4 * variance)))

    gain = lax.rsqrt(variance + epsilon)
    unit = 1 / leveller(gain)
    pivot, drift = (mean * unit, jnp.zeros_like(mean)) if centre else (None, None)
    quick = Standardizer(unit, pivot, drift, gain / unit)

    def mended() -> Standardizer:  # Row by row, so that no row's rounding depends on the others.
        return jax.tree.map(functools.partial(jnp.where, is_safe), quick, careful())

    return lax.cond(jnp.all(is_safe), lambda: quick, mended)


measure_part.variant("cpu")(functools.partial(measure_part.plain, measure=_measure_rows))


@weighted_sum.variant("cpu")
def _weighted_sum(x: Array, weights: Array | None, *, axes: Axes) -> Array:
    """Computes the sum as a matrix times a vector, where it is one."""
    along = tuple(size if axis in axes else 1 for axis, size in enumerate(x.shape))
    if weights is None or weights.shape != along:
        return weighted_sum.plain(x, weights, axes=axes)
    vector = lax.squeeze(weights, [axis for axis in range(x.ndim) if axis not in axes])
    pairs = (tuple(range(len(axes))), tuple(sorted(axes)))
    return lax.expand_dims(lax.dot_general(vector, x, (pairs, ((), ())), "highest"), axes)


@standardized_sum.variant("cpu")
def _standardized_sum(products: Array, g: Array, rows: Standardizer, *, axes: Axes) -> Array:
    total = weighted_sum(products, rows.gain, axes=axes)
    if rows.drift is None:
        return total
    return total - weighted_sum(g, rows.gain * rows.drift, axes=axes)
