"""Each element's position in its array, in 64 bits, from iotas that any sharding can split."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._base.types import Shape


def fits_iotas(shape: Shape) -> bool:
    return not any(isinstance(size, int) and size >= 2**32 for size in shape)


def flat_indices(shape: Shape, row_starts: bool = False) -> tuple[Array, Array]:
    """Returns the high and low words of each element's row-major index.

    With `row_starts`, it returns only the first element's along the last axis.
    """
    size = math.prod(shape)
    may_carry = not isinstance(size, int) or size > 2**32
    shown = (*shape[:-1], 1) if row_starts else shape
    high = low = jnp.zeros(shown, np.uint32)
    for axis, length in enumerate(shape):
        factor = jnp.asarray(length, np.uint32)
        index = lax.broadcasted_iota(np.uint32, shown, axis)
        next_low = low * factor + index
        if may_carry and axis:
            high = (
                high * factor + _multiply_high(low, factor) + (next_low < index).astype(np.uint32)
            )
        low = next_low
    return high, low


def _multiply_high(a: Array, b: Array) -> Array:
    """Returns the high word of `a * b`, from 16-bit halves, since x64 may be off."""
    a_high, a_low, b_high, b_low = a >> 16, a & 0xFFFF, b >> 16, b & 0xFFFF
    first = a_high * b_low + ((a_low * b_low) >> 16)
    second = a_low * b_high + (first & 0xFFFF)
    return a_high * b_high + (first >> 16) + (second >> 16)
