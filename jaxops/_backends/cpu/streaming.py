"""A softmax without a gradient, written for XLA's CPU library, which takes a few rows at a time.

It then stores nothing, not even the scores between attention's two matrix products. One `where`,
comparison or `clip` would split its kernel, and its `minimum` and `maximum` may drop a NaN. So the
edge cases are arithmetic, and a NaN reaches the result through a sum.
"""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._core import compat
from jaxops._core.arrays import cast, row_peak, row_sum
from jaxops._core.types import Axes

_LEAST_ROWS = 4096  # XLA keeps smaller arrays, here the rows' statistics, out of the library.
_LAST = (-1,)


def can_stream(x: Array, axes: Axes) -> bool:
    if not compat.CPU_LIBRARY_STREAMS_ROWS or x.dtype not in (np.float32, jnp.bfloat16):
        return False
    if axes != (x.ndim - 1,) or not isinstance(x.size, int) or x.size == 0:
        return False
    return math.prod(x.shape[:-1]) >= _LEAST_ROWS


def _finite(peak: Array) -> Array:
    largest = jnp.finfo(peak.dtype).max
    return -jnp.minimum(-jnp.minimum(peak, largest), largest)  # XLA does not see a `clip` in it.


def _is_infinite(peak: Array) -> Array:
    """Returns 1 at +inf and 0 elsewhere."""
    return jnp.minimum(jnp.abs(jnp.minimum(jnp.finfo(peak.dtype).max - peak, 0)), 1)


def inverse_exponentials(z: Array, peak: Array) -> Array:
    """Returns `exp(peak - z)`. In a row with +inf, it is 1 for those and inf for the rest."""
    infinite = _is_infinite(peak)
    # Elsewhere this subtracts 0, which rounds a product that feeds `z` as the peak was rounded.
    lowered = z - infinite * (jnp.finfo(z.dtype).max / 1024)
    return jnp.exp(_finite(peak) - lowered) + infinite


def bounded_depths(z: Array, peak: Array) -> Array:
    """Returns `z - peak`, but 0 at +inf, and finite where its exponential is 0."""
    zero = jnp.minimum(jnp.abs(_finite(peak)), 0)  # XLA would store a constant once per logit.
    return -jnp.minimum(-jnp.minimum(z - _finite(peak), zero), zero + 1000)


def softmax(x: Array) -> Array:
    z = cast(x, np.float32)
    peak = row_peak(z, _LAST)
    e = 1 / inverse_exponentials(z, peak)
    total = row_sum(e, _LAST) + _is_infinite(-peak)  # A masked row's sum is 0.
    return cast(e * (1 / total), x.dtype)
