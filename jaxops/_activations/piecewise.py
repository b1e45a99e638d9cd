"""The hard sigmoid, and the other piecewise polynomial activations.

They select with `where`, never `clip`, whose own slope at a kink is 1/2.
"""

import jax.numpy as jnp
from jax import Array

from jaxops._base.arrays import at_least, at_most
from jaxops._base.checks import FINITE, NONNEGATIVE, NUMBER
from jaxops._base.declarations import Declared, Step
from jaxops._base.elementwise import elementwise
from jaxops._base.types import Parameter
from jaxops._math.special import clipped_sum, zero_absorbs_inf


@elementwise(alpha=FINITE, beta=FINITE)
def hard_sigmoid(x: Array, alpha: Parameter = 0.2, beta: Parameter = 0.5) -> Declared:
    r"""Hard sigmoid with ONNX's defaults; `alpha=1/6` gives that of `jax.nn` and PyTorch.

    $$y = \min(\max(\alpha x + \beta, 0), 1)$$

    The slope is `alpha` strictly between the kinks and 0 elsewhere, at the kinks too. NaN gives
    NaN. With constant parameters the backward pass keeps only where the slope is `alpha`.

    Args:
        x: The input, of any shape.
        alpha: The slope: finite, and may be negative. It gets a gradient.
        beta: The offset: finite. It gets a gradient.

    Returns:
        An array with the dtype of `x`, in the shape to which `x` and the parameters broadcast.

    Example:
        >>> print(jaxops.hard_sigmoid(jnp.array([-3.0, 1.0, 3.0])))
        [0.  0.7 1. ]
    """
    # Comparing the product, not the sum, keeps a fused multiply-add from moving the kinks.
    product = zero_absorbs_inf(alpha, x)
    between = (product > -beta) & (product < 1 - beta)
    value = clipped_sum(product, beta)
    return value, (Step(between, alpha), jnp.where(between, x, 0), Step(between, 1))


@elementwise
def hard_swish(x: Array) -> Declared:
    r"""The piecewise quadratic stand-in for SiLU, also called `hard_silu`.

    $$y = x \, \frac{\min(\max(x + 3, 0), 6)}{6}$$

    The slope is 0 up to and at -3, `x / 3 + 1 / 2` in between, and 1 from 3 on. `-inf` gives 0.

    Returns:
        An array with the shape and dtype of `x`.

    References:
        Howard et al., arXiv:1905.02244.

    Example:
        >>> print(jaxops.hard_swish(jnp.array([-4.0, 1.0, 4.0])))
        [0.     0.6667 4.    ]
    """
    left, right = x <= -3, x >= 3
    kept = jnp.where(left, 0, x)
    value = kept * jnp.where(right, 1, (kept + 3) / 6)
    return value, (jnp.where(left, 0, jnp.where(right, 1, (x + 1.5) / 3)),)


@elementwise(min_val=NUMBER, max_val=NUMBER)
def hard_tanh(x: Array, *, min_val: Parameter = -1.0, max_val: Parameter = 1.0) -> Declared:
    r"""Clips to an interval: ONNX's Clip.

    $$y = \min(\text{max\_val}, \max(x, \text{min\_val}))$$

    The slope is 1 between the bounds and at both of them, and 0 outside. If the bounds cross, the
    result is `max_val`. NaN gives NaN.

    Args:
        x: The input, of any shape.
        min_val: The lower bound, which may be infinite. It gets a gradient.
        max_val: The upper bound, likewise.

    Returns:
        An array with the dtype of `x`, in the shape to which `x` and the parameters broadcast.

    Example:
        >>> print(jaxops.hard_tanh(jnp.array([-2.0, 0.5, 2.0])))
        [-1.   0.5  1. ]
    """
    raised = at_least(x, min_val)
    return at_most(raised, max_val), (
        Step((x >= min_val) & (x <= max_val), 1),
        Step((x < min_val) & (min_val <= max_val), 1),
        Step(raised > max_val, 1),
    )


@elementwise(lambd=NUMBER, bias=FINITE)
def shrink(x: Array, lambd: Parameter = 0.5, bias: Parameter = 0.0) -> Declared:
    r"""Zeroes small inputs and moves the rest toward 0: ONNX's Shrink.

    $$y = x - \text{bias} \cdot \text{sign}(x) \text{ if } |x| > \lambda \text{, else } 0$$

    The slope is 1 where `|x| > lambd` and 0 elsewhere, at the jumps too. NaN gives NaN.

    Args:
        x: The input, of any shape.
        lambd: The switch point. Its gradient is 0.
        bias: Finite. It gets a gradient.

    Returns:
        An array with the dtype of `x`, in the shape to which `x` and the parameters broadcast.

    Example:
        >>> print(jaxops.shrink(jnp.array([-2.0, 0.5, 2.0]), 1.0, 0.25))
        [-1.75  0.    1.75]
    """
    left, inner = x < -lambd, jnp.abs(x) <= lambd
    value = jnp.where(inner, 0, jnp.where(left, x + bias, x - bias))
    d_bias = jnp.where(inner, 0, jnp.where(left, 1, -jnp.ones_like(x)))
    return value, (Step(jnp.abs(x) > lambd, 1), None, d_bias)


@elementwise(lambd=NUMBER)
def hard_shrink(x: Array, lambd: Parameter = 0.5) -> Declared:
    r"""Zeroes small inputs.

    $$y = x \text{ if } |x| > \lambda \text{, else } 0$$

    The slope is 1 where `|x| > lambd` and 0 elsewhere, at the jumps too. NaN gives NaN.

    Args:
        x: The input, of any shape.
        lambd: The switch point. Its gradient is 0.

    Returns:
        An array with the dtype of `x`, in the shape to which `x` and the parameters broadcast.

    Example:
        >>> print(jaxops.hard_shrink(jnp.array([-2.0, 0.5, 2.0])))
        [-2.  0.  2.]
    """
    return jnp.where(jnp.abs(x) <= lambd, 0, x), (Step(jnp.abs(x) > lambd, 1), None)


@elementwise(lambd=NONNEGATIVE)
def soft_shrink(x: Array, lambd: Parameter = 0.5) -> Declared:
    r"""Soft thresholding, the proximal operator of the L1 norm.

    $$y = \text{sign}(x) \, \max(|x| - \lambda, 0)$$

    The slope is 1 where `|x| > lambd` and 0 elsewhere, at the kinks too. NaN gives NaN.

    Args:
        x: The input, of any shape.
        lambd: Finite and at least 0. It gets a gradient.

    Returns:
        An array with the dtype of `x`, in the shape to which `x` and the parameters broadcast.

    Example:
        >>> print(jaxops.soft_shrink(jnp.array([-2.0, 0.5, 2.0])))
        [-1.5  0.   1.5]
    """
    value, (slope, _, d_bias) = shrink.declaration(x, lambd, lambd)
    return value, (slope, d_bias)
