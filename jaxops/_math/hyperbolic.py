"""The hyperbolic tangent and its relatives. XLA's own `tanh` is up to 7 ulp off.

tools/fit_polynomials.py prints the coefficients.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._base.arrays import at_most, polynomial
from jaxops._base.plain import is_plain
from jaxops._base.slopes import with_slope
from jaxops._math.logistic import Logistic

_TANH_RISING = (0.0031617742, 0.0028321524, 0.13198228, 0.027921334)
_TANH_FALLING = (-1.5543153e-05, 0.00063963456, -0.0110407295, 0.10058109, -0.4860394, 1.0)


@with_slope(lambda x: tanh_slope(x))
def tanh(x: Array) -> Array:
    if is_plain():  # `copysign` reads bits, which an exporter cannot, and has a slope of -1 at -0.
        return jnp.where(x == 0, x, jnp.sign(x) * _tanh_of_size(x))
    return jnp.copysign(_tanh_of_size(x), x)


def _tanh_of_size(x: Array) -> Array:
    if x.dtype != np.float32:
        m = jnp.expm1(-2 * jnp.abs(x))
        return -m / (2 + m)
    # Near 1, the rounding errors of `rising` cancel, as those of a plain ratio would not.
    a = at_most(jnp.abs(x), 9.1)
    rising, falling = a * a * polynomial(a, _TANH_RISING) + a, polynomial(a, _TANH_FALLING)
    return rising / (falling * falling + rising)


@with_slope(lambda x: -2 * tanh(x) * tanh_slope(x))
def tanh_slope(x: Array) -> Array:
    return 4 * Logistic.of(2 * x).slope


@with_slope(lambda x: jnp.square(tanh(x)))
def tanh_shrink(x: Array) -> Array:
    # Near 0 the difference cancels. There, Lambert's continued fraction gives
    # tanh(x) = x / (1 + c) with c = x**2 / (3 + x**2 / (5 + ...)), here `top / bottom`.
    square = at_most(x * x, 4.0)
    last = 13 if x.dtype == np.float32 else 23
    top, bottom = square, jnp.full_like(square, last)
    for odd in range(last - 2, 1, -2):
        top, bottom = square * bottom, odd * bottom + top
    return jnp.where(jnp.abs(x) < 1.5, x * (top / (top + bottom)), x - tanh(x))
