"""The gated units."""

import jax.numpy as jnp
from jax import Array

from jaxops._math.logistic import Logistic, Swish, logistic_gate, swish_gate


@logistic_gate.variant("cpu")
def _logistic_gate(logistic: Logistic) -> tuple[Array, Array]:
    # XLA stores a quotient that has several uses. A gated unit's three results share this one.
    lesser = logistic.e / (1 + logistic.e)
    return jnp.abs(logistic.right.astype(lesser.dtype) - lesser), lesser * (1 - lesser)


@swish_gate.variant("cpu")
def _swish_gate(swish: Swish) -> tuple[Array, Array]:
    value, slope = _logistic_gate(swish.logistic)
    return value * swish.x, value + slope * swish.growth
