"""The hyperbolic tangent and its relatives. XLA's own `tanh` is up to 7 ulp off."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._core.slopes import with_slope
from jaxops._math.logistic import Logistic


@with_slope(lambda x: tanh_slope(x))
def tanh(x: Array) -> Array:
    m = jnp.expm1(-2 * jnp.abs(x))
    return jnp.copysign(m / (2 + m), x)


@with_slope(lambda x: -2 * tanh(x) * tanh_slope(x))
def tanh_slope(x: Array) -> Array:
    return 4 * Logistic.of(2 * x).slope


@with_slope(lambda x: jnp.square(tanh(x)))
def tanh_shrink(x: Array) -> Array:
    # Near 0 the difference cancels. There, Lambert's continued fraction gives
    # tanh(x) = x / (1 + c) with c = x**2 / (3 + x**2 / (5 + ...)), here `top / bottom`.
    square = x * x
    last = 13 if x.dtype == np.float32 else 23
    top, bottom = square, jnp.full_like(square, last)
    for odd in range(last - 2, 1, -2):
        top, bottom = square * bottom, odd * bottom + top
    return jnp.where(jnp.abs(x) < 1.5, x * (top / (top + bottom)), x - tanh(x))
