"""The special functions of the two GELUs. tools/fit_polynomials.py prints the coefficients."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._base.arrays import at_least, at_most, polynomial
from jaxops._base.opaque import with_slope
from jaxops._base.types import Function
from jaxops._math.logistic import Logistic, Swish
from jaxops._math.products import underflow_absorbs_inf
from jaxops._math.special import exp_nonpositive

_PDF_AT_ZERO = 1 / math.sqrt(2 * math.pi)
_TAIL_NUMERATOR = (0.00404745, 0.040183753, 0.18192299, 0.43655673, 0.5)
_TAIL_DENOMINATOR = (0.0101453215, 0.10073268, 0.46600014, 1.197106, 1.6709983, 1.0)

# The tanh form is x * sigmoid(_LINEAR * x + _CUBIC * x**3), which does not cancel in the tail.
_LINEAR = 2 * math.sqrt(2 / math.pi)
_CUBIC = 0.044715 * _LINEAR


def _cdf_series_at_minus_one() -> list[float]:
    """Taylor's coefficients, highest power first. The derivatives are Hermite polynomials."""
    derivatives = [0.15865525393145705, 0.24197072451914334]
    for order in range(31):
        derivatives.append(derivatives[-1] - order * derivatives[-2])
    return [d / math.factorial(order) for order, d in enumerate(derivatives)][::-1]


def _normal_cdf(x: Array) -> Array:
    """Computes `Phi` in float64. In the middle, XLA's `erfc` is up to 7 ulp off."""
    cdf = 0.5 * lax.erfc(x * -math.sqrt(0.5))
    tail = polynomial(1 - jnp.abs(x), _cdf_series_at_minus_one())
    return jnp.where(jnp.abs(x) < 1.5, jnp.where(x < 0, tail, 1 - tail), cdf)


def _normal_tail(x: Array) -> tuple[Array, Array, Array, Array]:
    """Returns `a = |x|`, `e = exp(-a**2 / 2)`, `p` and `q`. In float32, `Phi(-a) = e * p / q`."""
    a = at_most(jnp.abs(x), 14.0)
    e = exp_nonpositive(-0.5 * (a * a))
    return a, e, polynomial(a, _TAIL_NUMERATOR), polynomial(a, _TAIL_DENOMINATOR)


def _times_normal_pdf(factor: Function, x: Array) -> Array:
    x = at_least(at_most(x, 40.0), -40.0)  # The density is 0 beyond, in float64 too.
    return _PDF_AT_ZERO * factor(x) * exp_nonpositive(-0.5 * (x * x))


@with_slope(lambda x: gelu_slope(x))
def gelu(x: Array) -> Array:
    if x.dtype != np.float32:
        return underflow_absorbs_inf(_normal_cdf(x), x)
    a, e, _, q = _normal_tail(x)
    a_times_p = (a * a) * polynomial(a, _TAIL_NUMERATOR[:-1]) + 0.5 * a  # One rounding, not two.
    return at_least(x, 0.0) - e * a_times_p / q


@with_slope(lambda x: _times_normal_pdf(lambda x: 2 - x * x, x))
def gelu_slope(x: Array) -> Array:
    if x.dtype != np.float32:
        return _normal_cdf(x) + _times_normal_pdf(lambda x: x, x)
    a, e, p, q = _normal_tail(x)
    left = x < 0
    return (~left).astype(x.dtype) + jnp.where(left, e, -e) * (p - _PDF_AT_ZERO * a * q) / q


def _end_of_tail(dtype: np.dtype) -> float:
    """Returns where the tanh form's exponential underflows. In float32 it is 2**-127 there."""
    return 10.03 if dtype == np.float32 else 40.0


def _steepness(a: Array) -> Array:
    return _LINEAR + 3 * _CUBIC * (a * a)


@with_slope(lambda a, **constants: -_steepness(a) * cubic_decay(a, **constants))
def cubic_decay(a: Array, *, linear: float, cubic: float) -> Array:
    """Returns `exp(-linear * a - cubic * a**3)`."""
    head = float(np.float32(linear))  # `exp` magnifies the constant's rounding, so split it.
    e = jnp.exp(-head * a - a * (linear - head + cubic * (a * a)))
    return jnp.where(a >= _end_of_tail(a.dtype), 0, e)


def tanh_gelu(x: Array) -> Swish:
    end = _end_of_tail(x.dtype)
    bounded = at_least(at_most(x, end), -end)
    e = cubic_decay(jnp.abs(bounded), linear=_LINEAR, cubic=_CUBIC)
    return Swish(jnp.where(x == -jnp.inf, 0, x), Logistic(x >= 0, e), bounded * _steepness(bounded))
