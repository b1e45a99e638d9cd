"""Exponentials, logarithms, signs and products that stay right at the edges of their range.

tools/fit_polynomials.py prints the coefficients.
"""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._base.arrays import at_least, bits_of, polynomial
from jaxops._base.opaque import Dispatched, with_slope
from jaxops._base.settings import is_plain

_EXPM1 = (0.0013882518, 0.008366538, 0.0416672, 0.16666543, 0.49999997)
_ROUNDER = np.float32(1.5 * 2**23 + 127)  # Adding it leaves a biased exponent in the low bits.


def nearest_power_of_two(exponent: Array) -> tuple[Array, Array]:
    """Rounds a float32 from -127 to 127. Returns that `n`, and `2**n`, which is 0 at -127."""
    bits = bits_of(exponent + _ROUNDER)
    # In integers, because XLA would cancel a float subtraction against the addition above.
    n = (bits - _ROUNDER.view(np.int32)).astype(np.float32)
    return n, lax.bitcast_convert_type(bits << 23, np.float32)


def _expm1_near_zero(x: Array) -> Array:
    return x + x * x * polynomial(x, _EXPM1)


def split_exp(x: Array) -> tuple[Array, Array]:
    """Returns `2**n` and `expm1(r)` for a float32 `x = n * log(2) + r <= 0`."""
    x = at_least(x, -88.0)
    n, power = nearest_power_of_two(x * (1 / math.log(2)))
    r = x - n * math.log(2)  # Its error grows with `x`, but no faster than exp's condition number.
    return power, _expm1_near_zero(r)


@with_slope(lambda x: exp_nonpositive(x))
def exp_nonpositive(x: Array) -> Array:
    return jnp.exp(x)


@with_slope(exp_nonpositive)
def expm1_nonpositive(x: Array) -> Array:
    if x.dtype != np.float32:
        return jnp.expm1(x)
    # XLA's own is up to 5 ulp off.
    if is_plain():  # An exporter cannot read bits.
        near = at_least(x, -math.log(2) / 2)
        return jnp.where(x == near, _expm1_near_zero(near), jnp.exp(x) - 1)
    power, rest = split_exp(x)
    return power * rest + (power - 1)


@with_slope(lambda x: 1 / (1 + x))
def log1p_unit_interval(x: Array) -> Array:
    return jnp.log1p(x)


def exp_minus_abs(x: Array) -> Array:
    """Returns `exp(-|x|)`. At 0 it has the derivatives from the right, so pair it with `x >= 0`."""
    return exp_nonpositive(-jnp.abs(x))


@Dispatched
def above_zero(x: Array) -> Array:
    """Returns `x > 0`, also for a subnormal number, which XLA would compare as 0."""
    return x > 0 if is_plain() else (bits_of(x) > 0) & (x >= 0)


def below_zero(x: Array) -> Array:
    """Returns `x < 0`. One comparison could do, but a CPU would then keep `x`, and not this."""
    return above_zero(-x)


@Dispatched
def clipped_sum(x: Array, offset: Array) -> Array:
    """Returns `clip(x + offset, 0, 1)`, with a slope of 0 at the kinks."""
    return jnp.where(x >= 1 - offset, 1, jnp.where(x <= -offset, -offset, x) + offset)


def power_and_log(base: Array, exponent: Array) -> tuple[Array, Array]:
    """Returns `base**exponent` and `log(base)`. At 0, the logarithm and every slope are 0."""
    log = jnp.log(jnp.where(base == 0, 1, base))
    return jnp.where((base == 0) & (exponent != 0), 0, jnp.exp(exponent * log)), log


def zero_absorbs_inf(factor: Array | float, x: Array) -> Array:
    """Returns `factor * x`, where 0 times an infinity is 0. A NaN stays."""
    return factor * jnp.where((factor == 0) & jnp.isinf(x), 0, x)


def zero_absorbs_nan(weight: Array | float, x: Array) -> Array:
    """Returns `weight * x`. A weight of 0 hides even a NaN, yet has a gradient if `x` is finite."""
    return weight * cleared(x, jnp.equal(weight, 0), ~jnp.isfinite(x))


def underflow_absorbs_inf(e: Array, x: Array) -> Array:
    """Returns `e * x` for an `e` that decays faster than `x` grows: 0 once `e` is."""
    return e * jnp.where(e == 0, 0, x)


def cleared(x: Array, masked: Array, bad: Array, fill: float = 0) -> Array:
    """Returns `x`, with `fill` in the place of what is both masked and bad.

    A weight of 0 would not hide a NaN. A masked entry that is not bad stays, because it is the
    gradient of that weight.
    """
    return jnp.where(masked & bad, fill, x)
