"""Activations and dropout: formulas that XLA fuses into one loop.

tools/fit_polynomials.py prints the coefficients.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxops._backends.cpu.fusion import computed_once
from jaxops._backends.polynomials import float32_variant
from jaxops._base.arrays import at_least, at_most, polynomial
from jaxops._base.types import Shape
from jaxops._math.random import (
    draws_in_parts,
    flat_indices,
    successes,
    threefry_uniform,
    uniform_draws,
)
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


@uniform_draws.variant("cpu")
def _uniform_draws(words: Array, *, impl: object, shape: Shape, dtype: DTypeLike) -> Array:
    """Draws the same numbers in one pass. JAX's loop passes through memory in every round."""
    if draws_in_parts(impl, shape):
        return threefry_uniform(words, *flat_indices(shape), np.dtype(dtype))
    return uniform_draws.reference(words, impl=impl, shape=shape, dtype=dtype)


@successes.variant("cpu")
def _successes(draws: Array, p: Array) -> Array:
    return computed_once(successes.reference(draws, p))
