"""Leaky ReLU, ReLU and their relatives: linear on the right, flattened on the left."""

import math

import jax.numpy as jnp
from jax import Array

from jaxops._base.arrays import at_least, at_most, polynomial
from jaxops._base.checks import FINITE, NONZERO, NUMBER, POSITIVE, as_parameter
from jaxops._base.declarations import Declared, Step
from jaxops._base.elementwise import (
    Keep,
    elementwise,
    keeping,
)
from jaxops._base.types import Input, Parameter
from jaxops._math.special import (
    above_zero,
    below_zero,
    exp_nonpositive,
    expm1_nonpositive,
    underflow_absorbs_inf,
    zero_absorbs_inf,
)

# Compared by identity, to tell an omitted `alpha` from an explicit 0.01.
DEFAULT_SLOPE = 0.01
SELU_ALPHA = 1.6732632423543772
SELU_GAMMA = 1.0507009873554805
# With any other `alpha`, the result does not tell on which side of 0 the input was.
_TELLS_THE_SIDE = POSITIVE._replace(description='finite and above 0 for keep="output"')


@elementwise(alpha=FINITE)
def _leaky_relu(x: Array, alpha: Parameter = DEFAULT_SLOPE) -> Declared:
    """Returns the value and the partials. With a constant `alpha`, the residual is only `x < 0`."""
    left = below_zero(x)
    value = jnp.where(left, zero_absorbs_inf(alpha, x), x)
    slope = Step(left, inside=alpha, outside=1)
    return value, (slope, jnp.where(x >= 0, 0, x))


def choose_slope(alpha: Input, negative_slope: Input | None) -> Input:
    if negative_slope is None:
        return alpha
    if alpha is not DEFAULT_SLOPE:
        raise TypeError("`alpha` and `negative_slope` name the same slope. Give only one of them.")
    return negative_slope


def leaky_relu(
    x: Input, alpha: Input = DEFAULT_SLOPE, *, negative_slope: Input | None = None
) -> Array:
    r"""Leaky ReLU, or PReLU with an array for `alpha`.

    $$y = \max(x, 0) + \alpha \min(x, 0)$$

    The slope is `alpha` where `x < 0` and 1 elsewhere, at 0 too. NaN gives NaN, and `-inf` gives
    0 if `alpha` is 0. With a constant `alpha` the backward pass keeps only where `x < 0`.

    Args:
        x: The input, of any shape.
        alpha: Any finite slope: zero, negative or above 1. It gets a gradient.
        negative_slope: The name that `jax.nn` and PyTorch use for `alpha`. Give only one.

    Returns:
        An array with the dtype of `x`, in the shape to which `x` and the parameters broadcast.

    References:
        Maas et al., "Rectifier Nonlinearities Improve Neural Network Acoustic Models", 2013.

    Example:
        >>> print(jaxops.leaky_relu(jnp.array([-2.0, 0.0, 3.0]), 0.1))
        [-0.2  0.   3. ]
    """
    if negative_slope is not None:
        alpha = as_parameter("negative_slope", choose_slope(alpha, negative_slope), FINITE)
    return _leaky_relu(x, alpha)


@elementwise
def relu(x: Array) -> Declared:
    r"""The rectified linear unit.

    $$y = \max(x, 0)$$

    The slope is 1 where `x > 0` and 0 elsewhere, at 0 too. NaN gives NaN.

    Returns:
        An array with the shape and dtype of `x`.

    References:
        Nair and Hinton, "Rectified Linear Units Improve Restricted Boltzmann Machines", 2010.

    Example:
        >>> print(jaxops.relu(jnp.array([-1.0, 0.0, 2.0])))
        [0. 0. 2.]
    """
    return jnp.where(x <= 0, 0, x), (Step(above_zero(x), 1),)


@elementwise
def relu6(x: Array) -> Declared:
    r"""ReLU capped at 6.

    $$y = \min(\max(x, 0), 6)$$

    The slope is 1 strictly between 0 and 6, and 0 elsewhere, at both kinks too.

    Returns:
        An array with the shape and dtype of `x`.

    References:
        Krizhevsky, "Convolutional Deep Belief Networks on CIFAR-10", 2010.

    Example:
        >>> print(jaxops.relu6(jnp.array([-1.0, 2.0, 7.0])))
        [0. 2. 6.]
    """
    return jnp.where(x <= 0, 0, jnp.where(x >= 6, 6, x)), (Step(above_zero(x) & (x < 6), 1),)


@elementwise(alpha=FINITE)
def _elu(x: Array, alpha: Parameter = 1.0) -> Declared:
    right = above_zero(x)
    left = at_most(x, 0)
    curve = expm1_nonpositive(left)
    slope = jnp.where(right, 1, alpha * exp_nonpositive(left))
    return jnp.where(right, x, alpha * curve), (slope, curve)


def _elu_slope(y: Array, right: Array | float, depth: Array) -> Array:
    """Returns the slope where a unit gives `y`. Its left half is `depth * expm1(x)`."""
    return jnp.where(above_zero(y), right, at_least(y + depth, 0))


@_elu.keeping_output(alpha=_TELLS_THE_SIDE)
def _elu_from_output(y: Array, alpha: Array) -> Array:
    return _elu_slope(y, 1, alpha)


def elu(x: Input, alpha: Input = 1.0, *, keep: Keep = "input") -> Array:
    r"""The exponential linear unit.

    $$y = \max(x, 0) + \alpha \, (e^{\min(x, 0)} - 1)$$

    The slope is 1 where `x > 0` and `alpha * exp(x)` elsewhere, so `alpha` at 0.

    Args:
        x: The input, of any shape.
        alpha: Finite; the value at `-inf` is `-alpha`. It gets a gradient.
        keep: What the backward pass keeps. "output" frees `x` if the next layer keeps the result
            anyway, as a dense layer does. The slope then comes from the rounded result, and
            `alpha` must be above 0.

    Returns:
        An array with the dtype of `x`, in the shape to which `x` and the parameters broadcast.

    References:
        Clevert et al., arXiv:1511.07289.

    Example:
        >>> print(jaxops.elu(jnp.array([-jnp.inf, -1.0, 2.0])))
        [-1.     -0.6321  2.    ]
    """
    return keeping(keep, _elu, _elu_from_output)(x, alpha)


@elementwise(alpha=FINITE, gamma=FINITE)
def _selu(x: Array, alpha: Parameter = SELU_ALPHA, gamma: Parameter = SELU_GAMMA) -> Declared:
    value, (slope, d_alpha) = _elu.declaration(x, alpha)
    return zero_absorbs_inf(gamma, value), (gamma * slope, gamma * d_alpha, value)


@_selu.keeping_output(alpha=_TELLS_THE_SIDE)
def _selu_from_output(y: Array, alpha: Array, gamma: Array) -> Array:
    sign = jnp.sign(gamma)
    return sign * _elu_slope(sign * y, sign * gamma, sign * gamma * alpha)


def selu(
    x: Input, *, alpha: Input = SELU_ALPHA, gamma: Input = SELU_GAMMA, keep: Keep = "input"
) -> Array:
    r"""The scaled exponential linear unit of self-normalising networks.

    $$y = \gamma \max(x, 0) + \gamma \, \alpha \, (e^{\min(x, 0)} - 1)$$

    The slope is `gamma` where `x > 0` and `gamma * alpha * exp(x)` elsewhere, at 0 too.

    Args:
        x: The input, of any shape.
        alpha: Finite. It gets a gradient.
        gamma: Finite. It gets a gradient.
        keep: What the backward pass keeps. "output" frees `x` if the next layer keeps the result
            anyway, as a dense layer does. The slope then comes from the rounded result, and
            `alpha` must be above 0.

    Returns:
        An array with the dtype of `x`, in the shape to which `x` and the parameters broadcast.

    References:
        Klambauer et al., arXiv:1706.02515.

    Example:
        >>> print(jaxops.selu(jnp.array([-1.0, 1.0])))
        [-1.1113  1.0507]
    """
    return keeping(keep, _selu, _selu_from_output)(x, alpha, gamma)


# expm1(z) - z * exp(z) cancels near 0. This is its Taylor series, over z**2.
_CELU_SERIES = tuple((1 - k) / math.factorial(k) for k in range(20, 1, -1))


@elementwise(alpha=NONZERO)
def _celu(x: Array, alpha: Parameter = 1.0) -> Declared:
    right = x > 0
    z = at_most(x, 0) / alpha
    # A negative alpha makes z positive, and exp(z) may overflow where alpha * exp(z) does not.
    usual = alpha > 0
    falling, rising = jnp.where(usual, z, 0), jnp.where(usual, 0, z)
    curve = alpha * expm1_nonpositive(falling - rising)
    first = at_most(rising, 80.0)
    curve = jnp.where(usual, curve, -curve * jnp.exp(first) * jnp.exp(rising - first))
    slope = jnp.where(usual, exp_nonpositive(falling), jnp.exp(rising))
    near = jnp.abs(z) < 1
    small = jnp.where(near, z, 0)
    d_alpha = jnp.where(
        near,
        small * small * polynomial(small, _CELU_SERIES),
        underflow_absorbs_inf(slope, 1 - z) - 1,
    )
    return jnp.where(right, x, curve), (slope, d_alpha)


@_celu.keeping_output(alpha=_TELLS_THE_SIDE)
def _celu_from_output(y: Array, alpha: Array) -> Array:
    return jnp.where(y > 0, 1, at_least((y + alpha) / alpha, 0))


def celu(x: Input, alpha: Input = 1.0, *, keep: Keep = "input") -> Array:
    r"""The continuously differentiable exponential linear unit.

    $$y = \max(x, 0) + \alpha \, (e^{\min(x, 0) / \alpha} - 1) \qquad
    \frac{dy}{dx} = e^{\min(x, 0) / \alpha}$$

    For a positive `alpha` the value at `-inf` is `-alpha`.

    Args:
        x: The input, of any shape.
        alpha: Finite and not 0. It gets a gradient.
        keep: What the backward pass keeps. "output" frees `x` if the next layer keeps the result
            anyway, as a dense layer does. The slope then comes from the rounded result, and
            `alpha` must be above 0.

    Returns:
        An array with the dtype of `x`, in the shape to which `x` and the parameters broadcast.

    References:
        Barron, arXiv:1704.07483.

    Example:
        >>> print(jaxops.celu(jnp.array([-1.0, 2.0]), 2.0))
        [-0.7869  2.    ]
    """
    return keeping(keep, _celu, _celu_from_output)(x, alpha)


@elementwise(threshold=NUMBER, value=NUMBER)
def threshold(x: Array, threshold: Parameter = 1.0, value: Parameter = 0.0) -> Declared:
    r"""Replaces whatever is not above a threshold: ONNX's ThresholdedRelu.

    $$y = x \text{ if } x > \text{threshold, else value}$$

    The slope is 1 strictly above the threshold and 0 elsewhere. NaN gives NaN.

    Args:
        x: The input, of any shape.
        threshold: The switch point. Its gradient is 0.
        value: The replacement. It gets a gradient.

    Returns:
        An array with the dtype of `x`, in the shape to which `x` and the parameters broadcast.

    Example:
        >>> print(jaxops.threshold(jnp.array([0.5, 1.0, 1.5])))
        [0.  0.  1.5]
    """
    below = x <= threshold
    return jnp.where(below, value, x), (Step(x > threshold, 1), None, Step(below, 1))
