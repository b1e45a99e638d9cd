"""Formulas for `tanh_shrink` and the gates. tools/fit_polynomials.py prints the coefficients."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._backends.polynomials import float32_variant
from jaxops._base.arrays import at_least, at_most, polynomial
from jaxops._math.sigmoids import Logistic, Swish, logistic_gate, swish_gate, x_minus_tanh

_SHRINK_NUMERATOR = (8.1268416e-07, 0.000316055, 0.022538463, 0.33333334)
_SHRINK_DENOMINATOR = (8.272221e-07, 0.0003375553, 0.026089609, 0.46761534, 1.0)
_SHRINK_REMAINDER = np.subtract((*_SHRINK_NUMERATOR, 0), _SHRINK_DENOMINATOR).tolist()


@float32_variant(x_minus_tanh, "cpu")
def _x_minus_tanh(x: Array) -> Array:
    # One ratio, with `x` split off where it dominates. The long chain of `exp` would set the pace.
    bounded = at_most(at_least(x, -9.0), 9.0)
    t = bounded * bounded
    near = t < 9
    top = jnp.where(near, t * polynomial(t, _SHRINK_NUMERATOR), polynomial(t, _SHRINK_REMAINDER))
    return jnp.where(near, 0, x) + bounded * top / polynomial(t, _SHRINK_DENOMINATOR)


@logistic_gate.variant("cpu")
def _logistic_gate(logistic: Logistic) -> tuple[Array, Array]:
    # XLA stores a quotient that has several uses. A gated unit's three results share this one.
    lesser = logistic.e / (1 + logistic.e)
    return jnp.abs(logistic.right.astype(lesser.dtype) - lesser), lesser * (1 - lesser)


@swish_gate.variant("cpu")
def _swish_gate(swish: Swish) -> tuple[Array, Array]:
    value, slope = _logistic_gate(swish.logistic)
    return value * swish.x, value + slope * swish.growth
