"""The logistic function and `tanh`, in forms that neither overflow nor cancel.

XLA's own `tanh` is up to 7 ulp off. tools/fit_polynomials.py prints the coefficients.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._base.arrays import at_most, polynomial
from jaxops._base.opaque import Dispatched, with_slope
from jaxops._base.settings import is_plain
from jaxops._math.products import zero_absorbs_inf
from jaxops._math.special import exp_minus_abs

_TANH_RISING = (0.0031617742, 0.0028321524, 0.13198228, 0.027921334)
_TANH_FALLING = (-1.5543153e-05, 0.00063963456, -0.0110407295, 0.10058109, -0.4860394, 1.0)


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
