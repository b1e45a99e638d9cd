"""The special functions of the two GELUs. tools/fit_polynomials.py prints the coefficients."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._core.primitives import Unary
from jaxops._core.special import (
    at_least,
    at_most,
    exp_nonpositive,
    faded,
    nearest_power_of_two,
    polynomial,
    special_function,
)

_TAIL_NUMERATOR = (0.00404745, 0.040183753, 0.18192299, 0.43655673, 0.5)
_TAIL_DENOMINATOR = (0.0101453215, 0.10073268, 0.46600014, 1.197106, 1.6709983, 1.0)
_PDF_AT_ZERO = 1 / math.sqrt(2 * math.pi)

# The tanh form is x * sigmoid(_LINEAR * x + _CUBIC * x**3), which does not cancel in the tail.
_LINEAR = 2 * math.sqrt(2 / math.pi)
_CUBIC = 0.044715 * _LINEAR
_EXP2M1 = (0.0013264727, 0.009671513, 0.055507336, 0.24022242, 0.693147)


def _normal_tail(x: Array) -> tuple[Array, Array, Array, Array]:
    """`a = |x|`, `e = exp(-a**2 / 2)`, `p` and `q`, such that `Phi(-a) = e * p / q`."""
    a = at_most(jnp.abs(x), 14.0)
    return (
        a,
        exp_nonpositive(-0.5 * (a * a)),
        polynomial(a, _TAIL_NUMERATOR),
        polynomial(a, _TAIL_DENOMINATOR),
    )


def _gelu(x: Array) -> Array:
    a, e, _, q = _normal_tail(x)
    a_times_p = (a * a) * polynomial(a, _TAIL_NUMERATOR[:-1]) + 0.5 * a  # One rounding, not two.
    return at_least(x, 0.0) - e * a_times_p / q


def _gelu_slope(x: Array) -> Array:
    a, e, p, q = _normal_tail(x)
    left = x < 0
    return (~left).astype(x.dtype) + jnp.where(left, e, -e) * (p - _PDF_AT_ZERO * a * q) / q


def _cdf_series_at_minus_one() -> list[float]:
    """Taylor's coefficients, highest power first. The derivatives are Hermite polynomials."""
    derivatives = [0.15865525393145705, 0.24197072451914334]
    for order in range(31):
        derivatives.append(derivatives[-1] - order * derivatives[-2])
    return [d / math.factorial(order) for order, d in enumerate(derivatives)][::-1]


def _normal_cdf(x: Array) -> Array:
    cdf = 0.5 * lax.erfc(x * -math.sqrt(0.5))
    if x.dtype != np.float64:
        return cdf
    # In the middle, XLA's float64 `erfc` is up to 7 ulp off.
    tail = polynomial(1 - jnp.abs(x), _cdf_series_at_minus_one())
    return jnp.where(jnp.abs(x) < 1.5, jnp.where(x < 0, tail, 1 - tail), cdf)


def _times_normal_pdf(factor: Unary, x: Array) -> Array:
    x = at_least(at_most(x, 40.0), -40.0)  # The density is 0 beyond, in float64 too.
    return _PDF_AT_ZERO * factor(x) * exp_nonpositive(-0.5 * (x * x))


def _end_of_tail(dtype: np.dtype) -> float:
    """Where the tanh form's exponential underflows. In float32 it is 2**-127 there."""
    return 10.03 if dtype == np.float32 else 40.0


def _cubic_decay(a: Array) -> Array:
    head = float(np.float32(_LINEAR))  # `exp` magnifies the constant's rounding, so split it.
    e = jnp.exp(-head * a - a * (_LINEAR - head + _CUBIC * (a * a)))
    return jnp.where(a >= _end_of_tail(a.dtype), 0, e)


def _cubic_decay_float32(a: Array) -> Array:
    # In base 2 the integer part comes off the exponent before that is rounded.
    linear, cubic = _LINEAR / math.log(2), _CUBIC / math.log(2)
    n, power = nearest_power_of_two(a * (-linear - cubic * (a * a)))
    r = (a * -linear - n) - (cubic * a) * (a * a)
    return (power * r) * polynomial(r, _EXP2M1) + power


def _steepness(a: Array) -> Array:
    return _LINEAR + 3 * _CUBIC * (a * a)


def tanh_gelu_parts(x: Array) -> tuple[Array, Array, Array]:
    """A bounded `a = |x|`, `exp(-z)` and `a * dz/da`, where the GELU of `a` is `a * sigmoid(z)`."""
    a = at_most(jnp.abs(x), _end_of_tail(x.dtype))
    return a, cubic_decay(a), a * _steepness(a)


cubic_decay: Unary = special_function(
    "cubic_decay",
    native=_cubic_decay,
    cpu_float32=_cubic_decay_float32,
    derivative=lambda a: -_steepness(a) * cubic_decay(a),
)
gelu = special_function(
    "gelu",
    native=lambda x: faded(_normal_cdf(x), x),
    cpu_float32=_gelu,
    derivative=lambda x: gelu_slope(x),
)
gelu_slope: Unary = special_function(
    "gelu_slope",
    native=lambda x: _normal_cdf(x) + _times_normal_pdf(lambda x: x, x),
    cpu_float32=_gelu_slope,
    derivative=lambda x: _times_normal_pdf(lambda x: 2 - x * x, x),
)
