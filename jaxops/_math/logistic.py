"""The logistic function and what is built on it, in forms that neither overflow nor cancel."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxops._base.dispatch import Dispatched
from jaxops._math.products import zero_absorbs_inf
from jaxops._math.special import decay


class Logistic(NamedTuple):
    """The sigmoid of `z`, held as `z >= 0` and `e = exp(-|z|)`."""

    right: Array
    e: Array

    @classmethod
    def of(cls, z: Array) -> "Logistic":
        return cls(z >= 0, decay(z))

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
