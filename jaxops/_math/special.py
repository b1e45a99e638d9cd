"""Exponentials, logarithms and signs, each on the range that the operators need."""

import jax.numpy as jnp
from jax import Array

from jaxops._core.arrays import bits_of
from jaxops._core.slopes import with_slope


@with_slope(lambda x: exp_nonpositive(x))
def exp_nonpositive(x: Array) -> Array:
    return jnp.exp(x)


@with_slope(exp_nonpositive)
def expm1_nonpositive(x: Array) -> Array:
    return jnp.expm1(x)


@with_slope(lambda x: 1 / (1 + x))
def log1p_unit_interval(x: Array) -> Array:
    return jnp.log1p(x)


def decay(x: Array) -> Array:
    """`exp(-|x|)`. At 0 its derivatives are those from the right, so pair it with `x >= 0`."""
    return exp_nonpositive(-jnp.abs(x))


def above_zero(x: Array) -> Array:
    """`x > 0`, also for a subnormal number, which XLA would compare as 0."""
    return (bits_of(x) > 0) & (x >= 0)


def below_zero(x: Array) -> Array:
    return above_zero(-x)


def power_and_log(base: Array, exponent: Array) -> tuple[Array, Array]:
    """`base**exponent` and `log(base)`. At a base of 0, the logarithm and every slope are 0."""
    log = jnp.log(jnp.where(base == 0, 1, base))
    return jnp.where((base == 0) & (exponent != 0), 0, jnp.exp(exponent * log)), log
