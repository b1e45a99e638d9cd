"""Products in which a zero wins where IEEE arithmetic would give NaN."""

import jax.numpy as jnp
from jax import Array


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

    A weight of 0 would not hide a NaN. What is masked and sound stays, because it is the gradient
    of that weight.
    """
    return jnp.where(masked & bad, fill, x)
