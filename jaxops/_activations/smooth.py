"""Softplus and the other smooth activations. Most are rational in `e = exp(-|x|)`."""

import jax.numpy as jnp
from jax import Array

from jaxops._base.arrays import at_least, at_most
from jaxops._base.checks import FINITE, NONZERO, NUMBER, Domain, as_bool
from jaxops._base.declarations import Declared
from jaxops._base.elementwise import (
    Elementwise,
    Keep,
    elementwise,
    elementwise_with_options,
    keeping,
)
from jaxops._base.types import Input, Parameter
from jaxops._math import sigmoids
from jaxops._math.sigmoids import (
    Logistic,
    Swish,
    accurate_tanh,
    silu_value,
    tanh_slope,
    x_minus_tanh,
)
from jaxops._math.special import (
    exp_minus_abs,
    expm1_nonpositive,
    log1p_unit_interval,
    underflow_absorbs_inf,
)


@elementwise(beta=NONZERO, threshold=NUMBER)
def _softplus(x: Array, beta: Parameter = 1.0, threshold: Parameter = 20.0) -> Declared:
    """Returns the value and the partial derivatives, from which `elementwise` builds the VJP."""
    z = beta * x
    e = exp_minus_abs(z)
    log_term = log1p_unit_interval(e)
    # (max(z, 0) + log1p(exp(-|z|))) / beta. The first part is taken from `x`, as `z` may overflow.
    stable = jnp.where(z >= 0, x, 0) + log_term / beta
    value = jnp.where(z > threshold, x, stable)
    slope = jnp.where(z > threshold, 1, Logistic(z >= 0, e).value)  # sigmoid(z)
    bend = underflow_absorbs_inf(e, jnp.abs(z)) / (1 + e) + log_term
    d_beta = jnp.where(z > threshold, 0, -bend / beta / beta)
    return value, (slope, d_beta, None)


# Below 17, a result near the threshold may come from either side of it, with different slopes.
@_softplus.keeping_output(threshold=Domain('at least 17 for keep="output"', lambda v: v >= 17))
def _softplus_from_output(y: Array, beta: Array, threshold: Array) -> Array:
    """Returns the slope, `sigmoid(beta * x)`, which is `1 - exp(-beta * y)`."""
    z = beta * y
    return jnp.where(z > threshold, 1, -expm1_nonpositive(-z))


def softplus_keeping(keep: Keep) -> Elementwise:
    return keeping(keep, _softplus, _softplus_from_output)


def softplus(
    x: Input, beta: Input = 1.0, threshold: Input = 20.0, *, keep: Keep = "input"
) -> Array:
    r"""Softplus, a smooth rectifier, with PyTorch's `beta` and `threshold`.

    $$y = \frac{\log(1 + e^{\beta x})}{\beta} \qquad \frac{dy}{dx} = \sigma(\beta x)$$

    Where `beta * x > threshold` the value is `x` and the slope 1. No input overflows, NaN gives
    NaN, and the infinities give the limits.

    Args:
        x: The input, of any shape.
        beta: The sharpness: finite and not 0, and may be negative. It gets a gradient.
        threshold: Where the function turns linear; `inf` for never. Its gradient is 0.
        keep: What the backward pass keeps. "output" frees `x` if the next layer keeps the result
            anyway, as a dense layer does. The slope then comes from the rounded result, and
            `threshold` must be at least 17.

    Returns:
        An array with the dtype of `x`, in the shape to which `x` and the parameters broadcast.

    References:
        Dugas et al., "Incorporating Second-Order Functional Knowledge for Better Option Pricing",
        2000.

    Example:
        >>> print(jaxops.softplus(jnp.array([-1.0, 0.0, 30.0])))
        [ 0.3133  0.6931 30.    ]
    """
    return softplus_keeping(keep)(x, beta, threshold)


@elementwise
def sigmoid(x: Array) -> Declared:
    r"""The logistic function.

    $$\sigma(x) = \frac{1}{1 + e^{-x}} \qquad \sigma'(x) = \sigma(x) \, \sigma(-x)$$

    The slope comes from `x`, not from the rounded result, so it is accurate in both tails.

    Returns:
        An array with the shape and dtype of `x`.

    Example:
        >>> print(f"{jax.grad(jaxops.sigmoid)(20.0):.4e}")
        2.0612e-09
    """
    logistic = Logistic.of(x)
    return logistic.value, (logistic.slope,)


@elementwise
def log_sigmoid(x: Array) -> Declared:
    r"""The logarithm of the logistic function.

    $$y = -\log(1 + e^{-x}) \qquad \frac{dy}{dx} = \sigma(-x)$$

    It tends to `x` on the left and to 0 on the right, with full relative accuracy.

    Returns:
        An array with the shape and dtype of `x`.

    Example:
        >>> print(jaxops.log_sigmoid(jnp.array([-200.0, 0.0])))
        [-200.       -0.6931]
    """
    logistic = Logistic.of(x)
    value = jnp.where(logistic.right, 0, x) - log1p_unit_interval(logistic.e)
    return value, (logistic.reflected.value,)


@elementwise
def tanh(x: Array) -> Declared:
    r"""The hyperbolic tangent.

    $$y = \tanh x \qquad \frac{dy}{dx} = \frac{1}{\cosh^2 x}$$

    The slope stays accurate where the value has rounded to 1 or -1.

    Returns:
        An array with the shape and dtype of `x`.

    Example:
        >>> print(f"{jax.grad(jaxops.tanh)(10.0):.4e}")
        8.2446e-09
    """
    return accurate_tanh(x), (tanh_slope(x),)


@elementwise(alpha=FINITE)
def silu(x: Array, *, alpha: Parameter = 1.0) -> Declared:
    r"""The sigmoid linear unit, also called `swish`.

    $$y = x \, \sigma(\alpha x) \qquad
    \frac{dy}{dx} = \sigma(\alpha x) \, (1 + \alpha x \, \sigma(-\alpha x))$$

    For a positive `alpha`, value and slope at `-inf` are 0.

    Args:
        x: The input, of any shape.
        alpha: Any finite number. It gets a gradient.

    Returns:
        An array with the dtype of `x`, in the shape to which `x` and the parameters broadcast.

    References:
        Elfwing et al., arXiv:1702.03118.

    Example:
        >>> print(jaxops.silu(jnp.array([-jnp.inf, -1.0, 1.0])))
        [ 0.     -0.2689  0.7311]
    """
    swish = Swish.linear(x, alpha)
    return silu_value(x, alpha), (swish.slope, swish.sharpening)


@elementwise
def _gelu(x: Array) -> Declared:
    return sigmoids.gelu(x), (sigmoids.gelu_slope(x),)


@elementwise_with_options(name="gelu")
def _tanh_gelu(x: Array) -> Declared:
    swish = sigmoids.tanh_gelu(x)
    return swish.value, (swish.slope,)


def choose_gelu(approximate: bool, tanh_form: Elementwise, exact: Elementwise) -> Elementwise:
    hint = ' PyTorch\'s "none" is approximate=False, and its "tanh" is approximate=True.'
    return tanh_form if as_bool("approximate", approximate, hint) else exact


def gelu(x: Input, approximate: bool = True) -> Array:
    r"""The Gaussian error linear unit.

    $$y = x \, \Phi(x) \qquad \frac{dy}{dx} = \Phi(x) + x \, \Phi'(x)$$

    The negative tail keeps its relative accuracy, and value and slope at `-inf` are 0.

    Args:
        x: The input, of any shape.
        approximate: False takes the normal distribution function for `Phi`. True, the default as
            in `jax.nn`, takes `(1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x**3))) / 2`.

    Returns:
        An array with the shape and dtype of `x`.

    References:
        Hendrycks and Gimpel, arXiv:1606.08415.

    Example:
        >>> print(f"{jaxops.gelu(-5.5, approximate=False):.4e}")
        -1.0444e-07
    """
    return choose_gelu(approximate, _tanh_gelu, _gelu)(x)


@elementwise
def mish(x: Array) -> Declared:
    r"""Mish, a smooth rectifier with a shallow negative dip.

    $$y = x \, t, \quad t = \tanh(\log(1 + e^x)) \qquad
    \frac{dy}{dx} = t + x \, (1 - t^2) \, \sigma(x)$$

    Value and slope at `-inf` are 0.

    Returns:
        An array with the shape and dtype of `x`.

    References:
        Misra, arXiv:1908.08681.

    Example:
        >>> print(jaxops.mish(jnp.array([-1.0, 0.0, 1.0])))
        [-0.3034  0.      0.8651]
    """
    # With exp(x) = a / b, tanh(softplus(x)) = top / (top + gap).
    e = exp_minus_abs(x)
    right = x >= 0
    a, b = jnp.where(right, 1, e), jnp.where(right, e, 1)
    top, gap = a * a + 2 * e, 2 * (b * b)
    bottom = top + gap
    bend = jnp.where(right, -gap, top) * bottom + 4 * underflow_absorbs_inf(e, x) * b * (1 + e)
    return underflow_absorbs_inf(top, x) / bottom, (
        right.astype(x.dtype) + bend / (bottom * bottom),
    )


@elementwise
def soft_sign(x: Array) -> Declared:
    r"""Softsign, which saturates polynomially.

    $$y = \frac{x}{1 + |x|} \qquad \frac{dy}{dx} = \frac{1}{(1 + |x|)^2}$$

    The infinities give 1 and -1, with slope 0.

    Returns:
        An array with the shape and dtype of `x`.

    Example:
        >>> print(jaxops.soft_sign(jnp.array([-jnp.inf, 1.0, 3.0])))
        [-1.    0.5   0.75]
    """
    bounded = at_least(at_most(x, 1e18), -1e18)  # Beyond, the value rounds to 1 or -1.
    reciprocal = 1 / (1 + jnp.abs(x))
    return bounded / (1 + jnp.abs(bounded)), (reciprocal * reciprocal,)


@elementwise
def tanh_shrink(x: Array) -> Declared:
    r"""The input minus its hyperbolic tangent.

    $$y = x - \tanh x \qquad \frac{dy}{dx} = \tanh^2 x$$

    Near 0, where the difference cancels, the result keeps its relative accuracy.

    Returns:
        An array with the shape and dtype of `x`.

    Example:
        >>> print(f"{jaxops.tanh_shrink(1e-3):.4e}")
        3.3333e-10
    """
    return x_minus_tanh(x), (jnp.square(accurate_tanh(x)),)
