"""The inverse and the logarithm of softplus, for models that take a scale from it."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._base.arrays import bits_of, cast, polynomial
from jaxops._base.checks import NONZERO, concrete, nan_unless
from jaxops._base.declarations import Declared
from jaxops._base.elementwise import elementwise
from jaxops._base.settings import is_plain
from jaxops._base.types import Input
from jaxops._math.special import (
    below_zero,
    exp_minus_abs,
    exp_nonpositive,
    expm1_nonpositive,
    log1p_unit_interval,
    underflow_absorbs_inf,
)

_SHIFT = 64  # Below 2**-_SHIFT, `1 - exp(-z)` rounds to `z`.
_LOG1P_OVER_X = tuple((-1) ** k / (k + 1) for k in range(8, -1, -1))  # Its Taylor series.
_ROOT = 0.5413248538970947, 7.158233824158563e-10  # Their sum is log(e - 1), where softplus is 1.
# tools/fit_polynomials.py prints these.
_AROUND_ROOT_32 = (
    *(-2.4729462e-07, -1.3738529e-06, 5.9219465e-06, 2.1505259e-05, -0.00011794669),
    *(-0.00019980792, 0.002428683, 0.0004539395, -0.08351614, 0.63212055),
)
_AROUND_ROOT_64 = (
    *(-7.0562177855568945e-15, -1.0644921296246875e-15, 1.716789928326776e-13),
    *(-7.219245274612774e-14, -2.3892180000956854e-12, 3.0046785482809826e-12),
    *(2.580930314060814e-11, -6.375403383198869e-11, -2.3166249936192174e-10),
    *(1.033475982238161e-09, 1.5446343475135795e-09, -1.4486417515408159e-08),
    *(-1.294382866593442e-09, 1.8417935422812057e-07, -2.1571660632199775e-07),
    *(-2.15523081297841e-06, 5.7551211508337015e-06, 2.288672612384374e-05),
    *(-0.00011767634395471797, -0.0002008584865971466, 0.002428527907752522),
    *(0.000454226376619978, -0.0835161214794492, 0.6321205588285577),
)


def _shifted_size(y: Array) -> Array:
    """Returns `|y| * 2**_SHIFT`, also for a subnormal number, which arithmetic may take for 0."""
    info, size = jnp.finfo(y.dtype), jnp.abs(y)
    if is_plain():  # An exporter cannot read bits.
        return size * 2.0**_SHIFT
    unit = 2.0 ** (info.minexp - info.nmant + _SHIFT)
    mantissa = cast(bits_of(y) & (2**info.nmant - 1), y.dtype)
    return jnp.where(size < info.tiny, mantissa * unit, size * 2.0**_SHIFT)


@elementwise(beta=NONZERO)
def _inverse_softplus(y: Array, beta: Array) -> Declared:
    z = jnp.abs(beta * y)
    is_tiny, is_large = z < 2.0**-_SHIFT, z > 1
    e = exp_nonpositive(-z)
    # `gap` is `1 - exp(-z)`. Where that may underflow, it is scaled up by `scale`.
    shifted = jnp.abs(beta) * _shifted_size(jnp.where(is_tiny, y, 1))
    gap = jnp.where(is_tiny, shifted, -expm1_nonpositive(-z))
    scale = jnp.where(is_tiny, 2.0**_SHIFT, jnp.ones_like(z))
    log_gap = jnp.log(gap) - jnp.where(is_tiny, _SHIFT * math.log(2), jnp.zeros_like(z))
    log_gap = jnp.where(is_large, jnp.log1p(-jnp.where(is_large, e, 0)), log_gap)
    bend = jnp.where(is_tiny, 1, underflow_absorbs_inf(e, z) / jnp.where(is_tiny, 1, gap))
    validity = nan_unless(~below_zero(jnp.where(beta > 0, y, -y)), y.dtype)
    partials = validity * scale / gap, validity * (bend - log_gap) / beta / beta
    return validity * (y + log_gap / beta), partials


def inverse_softplus(y: Input, beta: Input = 1.0) -> Array:
    r"""The inverse of softplus without a threshold. Use it to initialise a parameter to a scale.

    $$x = \frac{\log(e^{\beta y} - 1)}{\beta} \qquad \frac{dx}{dy} = \frac{1}{1 - e^{-\beta y}}$$

    No input overflows, and 0 gives `-inf / beta`.

    Args:
        y: The input, of any shape. It must be 0 or have the sign of `beta`.
        beta: The sharpness of the softplus: finite and not 0. It gets a gradient.

    Returns:
        An array with the dtype of `y`, in the shape to which `y` and `beta` broadcast.

    Example:
        >>> print(jaxops.inverse_softplus(jnp.array([0.0, 1.0, 100.0])))
        [    -inf   0.5413 100.    ]
    """
    x = _inverse_softplus(y, beta)
    given, sign = map(concrete, _inverse_softplus.check(y, beta))
    if given is not None and sign is not None:
        given, sign = np.broadcast_arrays(given.astype(np.float64), np.sign(sign))
        if (wrong := given[given * sign < 0]).size:
            raise ValueError(f"`y` must be 0 or have the sign of `beta`, got {wrong[0]}.")
    return x


def _log_softplus_near_root(x: Array) -> Array:
    """Serves `x` from -1 to 2, where the logarithm would magnify the rounding of softplus."""
    distance = x - _ROOT[0] - _ROOT[1]
    fit = _AROUND_ROOT_32 if x.dtype == np.float32 else _AROUND_ROOT_64
    return distance * polynomial(distance, fit)


@elementwise
def log_softplus(x: Array) -> Declared:
    r"""The logarithm of softplus without a threshold, as in the density of a Gaussian.

    $$y = \log \log(1 + e^x) \qquad \frac{dy}{dx} = \frac{\sigma(x)}{\log(1 + e^x)}$$

    Far to the left, where softplus underflows, the value is `x` and the slope 1.

    Returns:
        An array with the shape and dtype of `x`.

    Example:
        >>> print(jaxops.log_softplus(jnp.array([-200.0, 0.0])))
        [-200.       -0.3665]
    """
    right, e = x >= 0, exp_minus_abs(x)
    log_term, is_small = log1p_unit_interval(e), e < 2.0**-6
    ratio = jnp.where(is_small, polynomial(e, _LOG1P_OVER_X), log_term / jnp.where(is_small, 1, e))
    # This is softplus(x) on the right, and softplus(x) / exp(x) on the left.
    rest = jnp.where(right, x + log_term, ratio)
    is_near = (x > -1) & (x < 2)
    near = _log_softplus_near_root(jnp.where(is_near, x, 0))
    return jnp.where(is_near, near, jnp.where(right, 0, x) + jnp.log(rest)), 1 / (1 + e) / rest
