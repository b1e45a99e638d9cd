"""Steers XLA's fusion, with two functions that change no value."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._base import opaque
from jaxops._base.elementwise import nan_if_invalid


def in_one_loop(x: Array) -> Array:
    """Keeps what computes `x` out of the library kernel of a sum that follows.

    There, each operand would pass through memory. The library has no such rounding, so it stops.
    """
    info = jnp.finfo(x.dtype)
    return lax.reduce_precision(x, info.nexp, info.nmant)


def computed_once(x: Array) -> Array:
    """Stores `x`. It must have several uses: a lone sum would take this into its library kernel.

    XLA repeats what it takes for cheap at each use, even 20 rounds of Threefry, but never a
    division. LLVM then sees that the divisor is 1. `optimization_barrier` does this only in the
    newest XLA. Only speed may depend on it.
    """
    if x.dtype == bool:
        return computed_once(x.astype(np.uint8)) != 0
    bits = lax.bitcast_convert_type(x, f"uint{8 * x.dtype.itemsize}")
    return lax.div(x, ((bits & 1) | 1).astype(x.dtype))


@nan_if_invalid.variant("cpu")
def _nan_if_invalid(result: Array, validity: Array) -> Array:
    return in_one_loop(nan_if_invalid.reference(result, validity))


opaque.computed_once.variant("cpu")(computed_once)
opaque.kept_in_memory.variant("cpu")(computed_once)
opaque.before_a_sum.variant("cpu")(in_one_loop)
