"""`tanh_shrink` without `exp`, whose long chain of dependent steps would set the pace.

tools/fit_polynomials.py prints the coefficients.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._backends.cpu.exponentials import float32_variant
from jaxops._base.arrays import at_least, at_most, polynomial
from jaxops._math.hyperbolic import tanh_shrink

_SHRINK_NUMERATOR = (8.1268416e-07, 0.000316055, 0.022538463, 0.33333334)
_SHRINK_DENOMINATOR = (8.272221e-07, 0.0003375553, 0.026089609, 0.46761534, 1.0)
_SHRINK_REMAINDER = np.subtract((*_SHRINK_NUMERATOR, 0), _SHRINK_DENOMINATOR).tolist()


@float32_variant(tanh_shrink)
def _tanh_shrink(x: Array) -> Array:
    # One ratio, with `x` split off where it dominates.
    bounded = at_most(at_least(x, -9.0), 9.0)
    t = bounded * bounded
    near = t < 9
    top = jnp.where(near, t * polynomial(t, _SHRINK_NUMERATOR), polynomial(t, _SHRINK_REMAINDER))
    return jnp.where(near, 0, x) + bounded * top / polynomial(t, _SHRINK_DENOMINATOR)
