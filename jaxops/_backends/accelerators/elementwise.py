"""Activations: hints that tell XLA what to store and what to fuse."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._base.bits import PACKING_PLATFORMS
from jaxops._base.opaque import kept_in_memory, stays_rounded
from jaxops._math.sigmoids import silu_value
from jaxops._math.special import above_zero, clipped_sum, zero_absorbs_inf

PACKING_PLATFORMS.add("gpu")


@kept_in_memory.variant("gpu", "tpu")
def _kept_in_memory(x: Array) -> Array:
    """XLA would compute `x` again in the backward pass, and so keep its larger source."""
    return lax.optimization_barrier(x)


@stays_rounded.variant("gpu")
def _stays_rounded(x: Array) -> Array:
    """XLA drops a rounding that the next step widens again, unless a step lies between them."""
    return jnp.where(jnp.isnan(x), jnp.nan, x)


@silu_value.variant("gpu")
def _silu_value(x: Array, alpha: Array) -> Array:
    """XLA computes so short a formula again for each use, where it would store a longer one."""
    z = zero_absorbs_inf(alpha, x)
    return jnp.where(z == -jnp.inf, 0, x) / (1 + jnp.exp(-z))


# With these two short forms, XLA fuses an activation into a norm that follows it.
@above_zero.variant("gpu")
def _above_zero(x: Array) -> Array:
    """A GPU compares subnormal numbers as they are."""
    return x > 0


@clipped_sum.variant("gpu")
def _clipped_sum(x: Array, offset: Array) -> Array:
    return lax.clamp(np.zeros((), x.dtype), x + offset, np.ones((), x.dtype))
