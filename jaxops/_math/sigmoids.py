"""The logistic function, `tanh` and the normal distribution function, and the units built on them.

The forms here neither overflow nor cancel. XLA's own `tanh` is up to 7 ulp off.
tools/fit_polynomials.py prints the coefficients.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._base.arrays import at_least, at_most, polynomial
from jaxops._base.opaque import Dispatched, with_slope
from jaxops._base.settings import is_plain
from jaxops._base.types import Function
from jaxops._math.special import (
    exp_minus_abs,
    exp_nonpositive,
    underflow_absorbs_inf,
    zero_absorbs_inf,
)

_TANH_RISING = (0.0031617742, 0.0028321524, 0.13198228, 0.027921334)
_TANH_FALLING = (-1.5543153e-05, 0.00063963456, -0.0110407295, 0.10058109, -0.4860394, 1.0)
_PDF_AT_ZERO = 1 / math.sqrt(2 * math.pi)
_TAIL_NUMERATOR = (0.00404745, 0.040183753, 0.18192299, 0.43655673, 0.5)
_TAIL_DENOMINATOR = (0.0101453215, 0.10073268, 0.46600014, 1.197106, 1.6709983, 1.0)

# The tanh form is x * sigmoid(_LINEAR * x + _CUBIC * x**3), which does not cancel in the tail.
_LINEAR = 2 * math.sqrt(2 / math.pi)
_CUBIC = 0.044715 * _LINEAR


class Logistic(NamedTuple):
    """The sigmoid of `z`, held as `z >= 0` and `e = exp(-|z|)`."""

    right: Array
    e: Array

    @classmethod
    def of(cls, z: Array) -> "Logistic":
        return cls(z >= 0, exp_minus_abs(z))

    def blend(self, high: Array | float, low: Array | float) -> Array:
        """Returns `high * sigmoid(z) + low * sigmoid(-z)`."""
        return jnp.where(self.right, high + low * self.e, high * self.e + low) / (1 + self.e)

    @property
    def value(self) -> Array:
        return self._numerator / (1 + self.e)

    @property
    def slope(self) -> Array:
        return self.e / ((1 + self.e) * (1 + self.e))

    @property
    def reflected(self) -> "Logistic":
        """Returns `sigmoid(-z)`."""
        return Logistic(~self.right, self.e)

    @property
    def _numerator(self) -> Array:
        return jnp.where(self.right, 1, self.e)


class Swish(NamedTuple):
    """The product `x * sigmoid(z)` for some `z(x)`, with `growth = x * dz/dx`.

    Where the logistic function has saturated, `growth` and a vanishing `x` must be finite.
    """

    x: Array
    logistic: Logistic
    growth: Array

    @classmethod
    def linear(cls, x: Array, alpha: Array) -> "Swish":
        """Builds SiLU, with `z = alpha * x`."""
        z = zero_absorbs_inf(alpha, x)
        growth = jnp.where(jnp.isinf(z), 0, z)
        return cls(jnp.where(z == -jnp.inf, 0, x), Logistic.of(z), growth)

    @property
    def value(self) -> Array:
        return self.x * self.logistic._numerator / (1 + self.logistic.e)

    @property
    def slope(self) -> Array:
        e = self.logistic.e
        return (self.logistic._numerator * (1 + e) + e * self.growth) / ((1 + e) * (1 + e))

    @property
    def sharpening(self) -> Array:
        """The derivative of SiLU in its `alpha`."""
        bounded = jnp.where(self.logistic.e == 0, 0, self.x)
        return self.logistic.slope * bounded * bounded


@Dispatched
def silu_value(x: Array, alpha: Array) -> Array:
    return Swish.linear(x, alpha).value


@Dispatched
def logistic_gate(logistic: Logistic) -> tuple[Array, Array]:
    """Returns value and slope together, for a gated unit's backward pass."""
    return logistic.value, logistic.slope


@Dispatched
def swish_gate(swish: Swish) -> tuple[Array, Array]:
    """Returns value and slope together, for a gated unit's backward pass."""
    return swish.value, swish.slope


@with_slope(lambda x: tanh_slope(x))
def accurate_tanh(x: Array) -> Array:
    if is_plain():  # `copysign` reads bits, which an exporter cannot, and has a slope of -1 at -0.
        return jnp.where(x == 0, x, jnp.sign(x) * _tanh_of_size(x))
    return jnp.copysign(_tanh_of_size(x), x)


def _tanh_of_size(x: Array) -> Array:
    if x.dtype != np.float32:
        m = jnp.expm1(-2 * jnp.abs(x))
        return -m / (2 + m)
    # Near 1, the rounding errors of `rising` cancel, as those of a plain ratio would not.
    a = at_most(jnp.abs(x), 9.1)
    rising, falling = a * a * polynomial(a, _TANH_RISING) + a, polynomial(a, _TANH_FALLING)
    return rising / (falling * falling + rising)


@with_slope(lambda x: -2 * accurate_tanh(x) * tanh_slope(x))
def tanh_slope(x: Array) -> Array:
    return 4 * Logistic.of(2 * x).slope


@with_slope(lambda x: jnp.square(accurate_tanh(x)))
def x_minus_tanh(x: Array) -> Array:
    # Near 0 the difference cancels. There, Lambert's continued fraction gives
    # tanh(x) = x / (1 + c) with c = x**2 / (3 + x**2 / (5 + ...)), here `top / bottom`.
    square = at_most(x * x, 4.0)
    last = 13 if x.dtype == np.float32 else 23
    top, bottom = square, jnp.full_like(square, last)
    for odd in range(last - 2, 1, -2):
        top, bottom = square * bottom, odd * bottom + top
    return jnp.where(jnp.abs(x) < 1.5, x * (top / (top + bottom)), x - accurate_tanh(x))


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
