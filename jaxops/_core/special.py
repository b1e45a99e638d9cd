"""Special functions that run as short polynomials in float32 on a CPU, and natively elsewhere.

The polynomials are about twice as fast as XLA's own, and XLA recomputes them in the backward pass
where it would store the result of an `exp`. Each has the true function's derivative.
tools/fit_polynomials.py prints the coefficients.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._core.primitives import Unary, unary_primitive

_EXPM1 = (0.0013882518, 0.008366538, 0.0416672, 0.16666543, 0.49999997)
_LOG1P = (
    *(0.0053648227, -0.030065786, 0.07920452, -0.13753802),
    *(0.19153655, -0.24857163, 0.33321324, -0.49999648),
)
_ROUNDER = np.float32(1.5 * 2**23 + 127)  # Adding it leaves a biased exponent in the low bits.


def special_function(name: str, *, native: Unary, cpu_float32: Unary, derivative: Unary) -> Unary:
    def cpu(x: Array) -> Array:
        return cpu_float32(x) if x.dtype == np.float32 else native(x)

    return unary_primitive(name, native=native, cpu=cpu, derivative=derivative)


def polynomial(x: Array, coefficients: Sequence[float]) -> Array:
    """Horner's rule, highest power first."""
    result = x * coefficients[0] + coefficients[1]
    for coefficient in coefficients[2:]:
        result = result * x + coefficient
    return result


def at_most(x: Array, bound: Any) -> Array:
    """`minimum` that keeps a NaN in `x`, in one instruction, with slope 1 at the bound."""
    return jnp.where(x > bound, bound, x)


def at_least(x: Array, bound: Any) -> Array:
    return jnp.where(x < bound, bound, x)


def above_zero(x: Array) -> Array:
    """`x > 0`, also for a subnormal number, which XLA would compare as 0."""
    return (_bits(x) > 0) & (x >= 0)


def below_zero(x: Array) -> Array:
    return above_zero(-x)


def _bits(x: Array) -> Array:
    return lax.bitcast_convert_type(x, f"int{8 * x.dtype.itemsize}")


def nearest_power_of_two(exponent: Array) -> tuple[Array, Array]:
    """The integer `n` nearest to a float32 from -127 to 127, and `2**n`, which is 0 at -127."""
    bits = _bits(exponent + _ROUNDER)
    # In integers, because XLA would cancel a float subtraction against the addition above.
    n = (bits - _ROUNDER.view(np.int32)).astype(np.float32)
    return n, lax.bitcast_convert_type(bits << 23, np.float32)


def _split_exp(x: Array) -> tuple[Array, Array]:
    """`2**n` and `expm1(r)` for `x = n * log(2) + r <= 0`."""
    x = at_least(x, -88.0)
    n, power = nearest_power_of_two(x * (1 / math.log(2)))
    r = x - n * math.log(2)  # Its error grows with `x`, but no faster than exp's condition number.
    return power, r + r * r * polynomial(r, _EXPM1)


def _exp(x: Array) -> Array:
    power, rest = _split_exp(x)
    return power * rest + power


def _expm1(x: Array) -> Array:
    power, rest = _split_exp(x)
    return power * rest + (power - 1)


def decay(x: Array) -> Array:
    """`exp(-|x|)`. At 0 its derivatives are those from the right, so pair it with `x >= 0`."""
    return exp_nonpositive(-jnp.abs(x))


def faded(e: Array, x: Array) -> Array:
    """`e * x` for an `e` that decays faster than `x` grows: 0 once `e` is."""
    return e * jnp.where(e == 0, 0, x)


def sigmoid_slope(x: Array) -> Array:
    e = decay(x)
    return e / ((1 + e) * (1 + e))


exp_nonpositive: Unary = special_function(
    "exp", native=jnp.exp, cpu_float32=_exp, derivative=lambda x: exp_nonpositive(x)
)
expm1_nonpositive = special_function(
    "expm1", native=jnp.expm1, cpu_float32=_expm1, derivative=exp_nonpositive
)
log1p_unit_interval = special_function(
    "log1p",
    native=jnp.log1p,
    cpu_float32=lambda x: x + x * x * polynomial(x, _LOG1P),
    derivative=lambda x: 1 / (1 + x),
)
