"""The exponential in GELU's tanh form. tools/fit_polynomials.py prints the coefficients."""

import math

from jax import Array

from jaxops._backends.cpu.exponentials import float32_variant
from jaxops._base.arrays import polynomial
from jaxops._math.gelus import cubic_decay
from jaxops._math.special import nearest_power_of_two

_EXP2M1 = (0.0013264727, 0.009671513, 0.055507336, 0.24022242, 0.693147)


@float32_variant(cubic_decay)
def _cubic_decay(a: Array, *, linear: float, cubic: float) -> Array:
    # In base 2 the integer part comes off the exponent before that is rounded.
    linear, cubic = linear / math.log(2), cubic / math.log(2)
    n, power = nearest_power_of_two(a * (-linear - cubic * (a * a)))
    r = (a * -linear - n) - (cubic * a) * (a * a)
    return (power * r) * polynomial(r, _EXP2M1) + power
