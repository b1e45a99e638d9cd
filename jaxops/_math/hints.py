"""The one hint that the mathematics gives to a back end."""

import jax.numpy as jnp
from jax import Array

from jaxops._base.slopes import with_slope


@with_slope(jnp.ones_like)
def stored(x: Array) -> Array:
    """Returns `x`, and says that storing it is cheaper than computing it again at each use."""
    return x
