"""The special functions of the two GELUs. tools/fit_polynomials.py prints the coefficients."""

import math

import jax.numpy as jnp
from jax import Array

from jaxops._backends.cpu.exponentials import exp, float32_variant, nearest_power_of_two
from jaxops._core.arrays import at_least, at_most, polynomial
from jaxops._math.gelus import PDF_AT_ZERO, cubic_decay, gelu, gelu_slope

_TAIL_NUMERATOR = (0.00404745, 0.040183753, 0.18192299, 0.43655673, 0.5)
_TAIL_DENOMINATOR = (0.0101453215, 0.10073268, 0.46600014, 1.197106, 1.6709983, 1.0)
_EXP2M1 = (0.0013264727, 0.009671513, 0.055507336, 0.24022242, 0.693147)


def _normal_tail(x: Array) -> tuple[Array, Array, Array, Array]:
    """`a = |x|`, `e = exp(-a**2 / 2)`, `p` and `q`, such that `Phi(-a) = e * p / q`."""
    a = at_most(jnp.abs(x), 14.0)
    return (
        a,
        exp(-0.5 * (a * a)),
        polynomial(a, _TAIL_NUMERATOR),
        polynomial(a, _TAIL_DENOMINATOR),
    )


@float32_variant(gelu)
def _gelu(x: Array) -> Array:
    a, e, _, q = _normal_tail(x)
    a_times_p = (a * a) * polynomial(a, _TAIL_NUMERATOR[:-1]) + 0.5 * a  # One rounding, not two.
    return at_least(x, 0.0) - e * a_times_p / q


@float32_variant(gelu_slope)
def _gelu_slope(x: Array) -> Array:
    a, e, p, q = _normal_tail(x)
    left = x < 0
    return (~left).astype(x.dtype) + jnp.where(left, e, -e) * (p - PDF_AT_ZERO * a * q) / q


@float32_variant(cubic_decay)
def _cubic_decay(a: Array, *, linear: float, cubic: float) -> Array:
    # In base 2 the integer part comes off the exponent before that is rounded.
    linear, cubic = linear / math.log(2), cubic / math.log(2)
    n, power = nearest_power_of_two(a * (-linear - cubic * (a * a)))
    r = (a * -linear - n) - (cubic * a) * (a * a)
    return (power * r) * polynomial(r, _EXP2M1) + power
