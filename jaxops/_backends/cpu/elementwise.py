"""The activations' special functions, as short polynomials that tools/fit_polynomials.py prints.

`exp` and `log1p` are about twice as fast as XLA's own, and XLA computes them again in the backward
pass, where it would store the result of its own `exp`.
"""

import math
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._base.arrays import at_least, at_most, polynomial
from jaxops._base.opaque import Dispatched
from jaxops._base.types import Function
from jaxops._math.gelus import cubic_decay
from jaxops._math.logistic import Logistic, Swish, logistic_gate, swish_gate, x_minus_tanh
from jaxops._math.special import (
    exp_nonpositive,
    log1p_unit_interval,
    nearest_power_of_two,
    split_exp,
)

_EXP2M1 = (0.0013264727, 0.009671513, 0.055507336, 0.24022242, 0.693147)
_SHRINK_NUMERATOR = (8.1268416e-07, 0.000316055, 0.022538463, 0.33333334)
_SHRINK_DENOMINATOR = (8.272221e-07, 0.0003375553, 0.026089609, 0.46761534, 1.0)
_SHRINK_REMAINDER = np.subtract((*_SHRINK_NUMERATOR, 0), _SHRINK_DENOMINATOR).tolist()
_LOG1P = (
    *(0.0053648227, -0.030065786, 0.07920452, -0.13753802),
    *(0.19153655, -0.24857163, 0.33321324, -0.49999648),
)


def _float32_variant(function: Dispatched) -> Callable[[Function], Function]:
    """Registers a CPU's formula that is only accurate enough for float32."""

    def register(formula: Function) -> Function:
        @function.variant("cpu")
        def by_dtype(x: Array, **options: float) -> Array:
            return (formula if x.dtype == np.float32 else function.plain)(x, **options)

        return formula

    return register


@_float32_variant(exp_nonpositive)
def _exp(x: Array) -> Array:
    power, rest = split_exp(x)
    return power * rest + power


@_float32_variant(log1p_unit_interval)
def _log1p(x: Array) -> Array:
    return x + x * x * polynomial(x, _LOG1P)


@_float32_variant(cubic_decay)
def _cubic_decay(a: Array, *, linear: float, cubic: float) -> Array:
    # In base 2 the integer part comes off the exponent before that is rounded.
    linear, cubic = linear / math.log(2), cubic / math.log(2)
    n, power = nearest_power_of_two(a * (-linear - cubic * (a * a)))
    r = (a * -linear - n) - (cubic * a) * (a * a)
    return (power * r) * polynomial(r, _EXP2M1) + power


@_float32_variant(x_minus_tanh)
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
