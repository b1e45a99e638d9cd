"""`exp`, `expm1` and `log1p` as short polynomials. tools/fit_polynomials.py prints them.

They are about twice as fast as XLA's own, and XLA recomputes them in the backward pass where it
would store the result of an `exp`.
"""

import math
from collections.abc import Callable

import numpy as np
from jax import Array, lax

from jaxops._core.arrays import at_least, bits_of, polynomial
from jaxops._core.dispatch import Dispatched
from jaxops._core.types import Function
from jaxops._math.special import exp_nonpositive, expm1_nonpositive, log1p_unit_interval

_EXPM1 = (0.0013882518, 0.008366538, 0.0416672, 0.16666543, 0.49999997)
_LOG1P = (
    *(0.0053648227, -0.030065786, 0.07920452, -0.13753802),
    *(0.19153655, -0.24857163, 0.33321324, -0.49999648),
)
_ROUNDER = np.float32(1.5 * 2**23 + 127)  # Adding it leaves a biased exponent in the low bits.


def float32_variant(function: Dispatched) -> Callable[[Function], Function]:
    """Registers a CPU's formula that is only accurate enough for float32."""

    def register(formula: Function) -> Function:
        @function.variant("cpu")
        def by_dtype(x: Array, **options: float) -> Array:
            return (formula if x.dtype == np.float32 else function.plain)(x, **options)

        return formula

    return register


def nearest_power_of_two(exponent: Array) -> tuple[Array, Array]:
    """The integer `n` nearest to a float32 from -127 to 127, and `2**n`, which is 0 at -127."""
    bits = bits_of(exponent + _ROUNDER)
    # In integers, because XLA would cancel a float subtraction against the addition above.
    n = (bits - _ROUNDER.view(np.int32)).astype(np.float32)
    return n, lax.bitcast_convert_type(bits << 23, np.float32)


def _split_exp(x: Array) -> tuple[Array, Array]:
    """`2**n` and `expm1(r)` for `x = n * log(2) + r <= 0`."""
    x = at_least(x, -88.0)
    n, power = nearest_power_of_two(x * (1 / math.log(2)))
    r = x - n * math.log(2)  # Its error grows with `x`, but no faster than exp's condition number.
    return power, r + r * r * polynomial(r, _EXPM1)


@float32_variant(exp_nonpositive)
def exp(x: Array) -> Array:
    power, rest = _split_exp(x)
    return power * rest + power


@float32_variant(expm1_nonpositive)
def _expm1(x: Array) -> Array:
    power, rest = _split_exp(x)
    return power * rest + (power - 1)


@float32_variant(log1p_unit_interval)
def _log1p(x: Array) -> Array:
    return x + x * x * polynomial(x, _LOG1P)
