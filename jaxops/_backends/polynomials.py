"""Exponentials and a logarithm, as short polynomials that tools/fit_polynomials.py prints.

On a CPU they are about twice as fast as XLA's own, and XLA computes them again in the backward
pass, where it would store the result of its own `exp`. A TPU's own are up to 4,034 ulp off.
"""

import math
from collections.abc import Callable

import numpy as np
from jax import Array

from jaxops._base.arrays import polynomial
from jaxops._base.opaque import Dispatched, Platform
from jaxops._base.types import Function
from jaxops._math.sigmoids import cubic_decay
from jaxops._math.special import (
    exp_nonpositive,
    log1p_unit_interval,
    nearest_power_of_two,
    split_exp,
)

_EXP2M1 = (0.0013264727, 0.009671513, 0.055507336, 0.24022242, 0.693147)
_LOG1P = (
    *(0.0053648227, -0.030065786, 0.07920452, -0.13753802),
    *(0.19153655, -0.24857163, 0.33321324, -0.49999648),
)


def float32_variant(function: Dispatched, *platforms: Platform) -> Callable[[Function], Function]:
    """Registers a formula that is only accurate enough for float32."""

    def register(formula: Function) -> Function:
        @function.variant(*platforms)
        def by_dtype(x: Array, **options: float) -> Array:
            return (formula if x.dtype == np.float32 else function.reference)(x, **options)

        return formula

    return register


@float32_variant(exp_nonpositive, "cpu", "tpu")
def _exp(x: Array) -> Array:
    power, rest = split_exp(x)
    return power * rest + power


@float32_variant(log1p_unit_interval, "cpu", "tpu")
def _log1p(x: Array) -> Array:
    return x + x * x * polynomial(x, _LOG1P)


@float32_variant(cubic_decay, "cpu", "tpu")
def _cubic_decay(a: Array, *, linear: float, cubic: float) -> Array:
    # In base 2 the integer part comes off the exponent before that is rounded.
    linear, cubic = linear / math.log(2), cubic / math.log(2)
    n, power = nearest_power_of_two(a * (-linear - cubic * (a * a)))
    r = (a * -linear - n) - (cubic * a) * (a * a)
    return (power * r) * polynomial(r, _EXP2M1) + power
