"""Softmaxes, losses and norms. Each sum over a row is a pass through memory on a CPU."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._activations.softmax import keeps_result, softmax_backward, softmax_forward
from jaxops._backends.cpu.fusion import computed_once, in_one_loop
from jaxops._base.arrays import cast, inverse_power_of_two, row_sum
from jaxops._base.types import Axes
from jaxops._math.denominators import (
    Denominator,
    cotangent_sum,
    exponentials,
    rival_sum,
    softmax_vjp,
)
from jaxops._math.moments import (
    NormSums,
    Span,
    Standardizer,
    measure_part,
    measure_rows,
    norm_sums,
    presummed,
    weighted_sum,
)


@exponentials.variant("cpu")
def _exponentials(*arrays: Array) -> Array:
    return computed_once(exponentials.reference(*arrays))


@cotangent_sum.variant("cpu")
def _cotangent_sum(cotangent: Array, *, axes: Axes) -> Array:
    return in_one_loop(cotangent_sum.reference(cotangent, axes=axes))


@softmax_vjp.variant("cpu")
def _softmax_vjp(p: Array, cotangent: Array, *, axes: Axes) -> Array:
    # Subtracting the mean twice needs no `where`, which would cost a pass through memory.
    centre = row_sum(p * cotangent, axes)
    error = row_sum((cotangent - centre) * p, axes)
    return p * ((cotangent - in_one_loop(centre)) - in_one_loop(error))


# The backward pass reads the probabilities several times, so whichever pass makes them stores them.
@softmax_forward.variant("cpu")
def _softmax_forward(x: Array, where: Array | None, *, axes: Axes) -> tuple[Array, Denominator]:
    p, denominator = softmax_forward.reference(x, where, axes=axes)
    return computed_once(p) if keeps_result(x) else p, denominator


@softmax_backward.variant("cpu")
def _softmax_backward(
    kept: Array, where: Array | None, denominator: Denominator, cotangent: Array, *, axes: Axes
) -> Array:
    p = kept if keeps_result(kept) else computed_once(denominator.probabilities(kept, where))
    return softmax_backward.reference(p, where, denominator, cotangent, axes=axes)


@rival_sum.variant("cpu")
def _rival_sum(rivals: Array, *, axes: Axes) -> Array:
    # `computed_once` needs a second use, or a head's logits are stored twice. So add a zero.
    first = lax.slice_in_dim(rivals, 0, 1, axis=axes[0] % rivals.ndim)
    return row_sum(rivals, axes) + jnp.minimum(first, 0)


@measure_rows.variant("cpu")
def _measure_rows(x: Array, epsilon: Array, *, span: Span, centre: bool) -> Standardizer:
    """Takes the variance in one pass, and falls back to the reference form if that may cancel."""
    careful = functools.partial(measure_rows.reference, x, epsilon, span=span, centre=centre)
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
    unit = 1 / inverse_power_of_two(gain)
    pivot, drift = (mean * unit, jnp.zeros_like(mean)) if centre else (None, None)
    quick = Standardizer(unit, pivot, drift, gain / unit)

    def mended() -> Standardizer:  # Row by row, so that no row's rounding depends on the others.
        return jax.tree.map(functools.partial(jnp.where, is_safe), quick, careful())

    return lax.cond(jnp.all(is_safe), lambda: quick, mended)


measure_part.variant("cpu")(functools.partial(measure_part.reference, measure=_measure_rows))


@weighted_sum.variant("cpu")
def _weighted_sum(x: Array, weights: Array | None, *, axes: Axes) -> Array:
    """Computes the sum as a matrix times a vector, where it is one."""
    along = tuple(size if axis in axes else 1 for axis, size in enumerate(x.shape))
    if weights is None or weights.shape != along:
        return weighted_sum.reference(x, weights, axes=axes)
    vector = lax.squeeze(weights, [axis for axis in range(x.ndim) if axis not in axes])
    pairs = (tuple(range(len(axes))), tuple(sorted(axes)))
    return lax.expand_dims(lax.dot_general(vector, x, (pairs, ((), ())), "highest"), axes)


@norm_sums.variant("cpu")
def _norm_sums(
    z: Array, g: Array, scale: Array | None, rows: Standardizer, *, span: Span, constant: Axes
) -> NormSums:
    """Standardises first. That spares two weighted sums, each of which XLA compiles anew."""
    g, products = presummed(g, g * span.spread(rows, z)(z), span, constant)
    level = None if rows.drift is None else span.sum(g, scale)
    return NormSums(
        level, span.sum(products, scale), *(row_sum(x, constant) for x in (products, g))
    )
