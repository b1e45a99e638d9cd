"""Two identities that steer the fusion of XLA's CPU compiler. Elsewhere they lower to nothing."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._core.primitives import unary_primitive


def _round_to_own_precision(x: Array) -> Array:
    info = jnp.finfo(x.dtype)
    return lax.reduce_precision(x, info.nexp, info.nmant)


def _divide_by_one(x: Array) -> Array:
    if x.dtype == bool:
        return _divide_by_one(x.astype(np.uint8)) != 0
    bits = lax.bitcast_convert_type(x, f"uint{8 * x.dtype.itemsize}")
    return lax.div(x, ((bits & 1) | 1).astype(x.dtype))


# A sum that follows would pull the formula's last steps into a library kernel, and each of their
# operands would pass through memory. The library has no such rounding, so it stops here.
in_one_loop = unary_primitive(
    "in_one_loop", native=lambda x: x, cpu=_round_to_own_precision, derivative=jnp.ones_like
)

# XLA repeats what it takes for cheap at each use, even 20 rounds of Threefry, but never a division.
# LLVM then sees that the divisor is 1. `optimization_barrier` does this only in the newest XLA.
# The result must have several uses: a lone sum would take the division into its library kernel.
computed_once = unary_primitive(
    "computed_once", native=lambda x: x, cpu=_divide_by_one, derivative=jnp.ones_like
)
