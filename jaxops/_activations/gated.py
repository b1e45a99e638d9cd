"""Gated units: an activation of one array times another. The backward pass keeps just the two."""

import jax.numpy as jnp
from jax import Array

from jaxops._activations.smooth import _gelu, choose_gelu
from jaxops._base.checks import FINITE, as_axis, as_real, shape_of
from jaxops._base.compiling import always_jit, operator_scope
from jaxops._base.declarations import Declared
from jaxops._base.elementwise import elementwise_with_options
from jaxops._base.types import Input, Parameter
from jaxops._math import sigmoids
from jaxops._math.sigmoids import Logistic, Swish, logistic_gate, swish_gate


def _gated(up: Array, value: Array, slope: Array, *others: Array) -> Declared:
    return value * up, (slope * up, value, *(partial * up for partial in others))


@elementwise_with_options(inputs=2)
def _sigmoid_gate(gate: Array, up: Array) -> Declared:
    return _gated(up, *logistic_gate(Logistic.of(gate)))


@always_jit("axis")
def _glu(x: Array, axis: int) -> Array:
    with operator_scope("glu"):
        up, gate = jnp.split(x, 2, axis)
        return _sigmoid_gate.trace(gate, up)


def glu(x: Input, axis: int = -1) -> Array:
    r"""The gated linear unit: the first half of an axis, gated by the second.

    $$y = a \, \sigma(b) \qquad \frac{dy}{da} = \sigma(b) \qquad
    \frac{dy}{db} = a \, \sigma(b) \, \sigma(-b)$$

    A gate of `-inf` gives 0 for a finite `a`.

    Args:
        x: The halves `a` and `b`, joined along `axis`.
        axis: The axis to halve. Its size must be even.

    Returns:
        An array with the dtype and shape of `x`, but half as long along `axis`.

    References:
        Dauphin et al., arXiv:1612.08083.

    Example:
        >>> print(jaxops.glu(jnp.array([2.0, 4.0, 0.0, 1.0])))
        [1.     2.9242]
    """
    x = as_real("x", x)
    shape = shape_of(x)
    axis = as_axis("axis", axis, len(shape))
    if shape[axis] % 2:
        raise ValueError(f"`x` must have an even size along `axis`, got {shape[axis]} in {shape}.")
    return _glu(x, axis)


@elementwise_with_options(inputs=2, alpha=FINITE)
def swiglu(gate: Array, up: Array, *, alpha: Parameter = 1.0) -> Declared:
    r"""The SiLU-gated unit of many transformers.

    $$y = \text{silu}(g) \, u \qquad \frac{dy}{dg} = \text{silu}'(g) \, u \qquad
    \frac{dy}{du} = \text{silu}(g)$$

    The result has the promoted dtype of the two inputs, and the edges of `silu`.

    Args:
        gate: The input of the activation.
        up: The linear input. It broadcasts against `gate`.
        alpha: As in `silu`.

    Returns:
        An array in the shape to which the arguments broadcast.

    References:
        Shazeer, arXiv:2002.05202.

    Example:
        >>> print(jaxops.swiglu(jnp.array([0.0, 1.0]), jnp.array([5.0, 2.0])))
        [0.     1.4621]
    """
    swish = Swish.linear(gate, alpha)
    return _gated(up, *swish_gate(swish), swish.sharpening)


@elementwise_with_options(inputs=2)
def _geglu(gate: Array, up: Array) -> Declared:
    value, (slope,) = _gelu.declaration(gate)
    return _gated(up, value, slope)


@elementwise_with_options(name="geglu", inputs=2)
def _tanh_geglu(gate: Array, up: Array) -> Declared:
    return _gated(up, *swish_gate(sigmoids.tanh_gelu(gate)))


def geglu(gate: Input, up: Input, *, approximate: bool = True) -> Array:
    r"""The GELU-gated unit.

    $$y = \text{gelu}(g) \, u \qquad \frac{dy}{dg} = \text{gelu}'(g) \, u \qquad
    \frac{dy}{du} = \text{gelu}(g)$$

    The result has the promoted dtype of the two inputs, and the edges of `gelu`.

    Args:
        gate: The input of the activation.
        up: The linear input. It broadcasts against `gate`.
        approximate: As in `gelu`.

    Returns:
        An array in the shape to which the arguments broadcast.

    References:
        Shazeer, arXiv:2002.05202.

    Example:
        >>> print(jaxops.geglu(jnp.array([0.0, 1.0]), jnp.array([5.0, 2.0])))
        [0.     1.6824]
    """
    return choose_gelu(approximate, _tanh_geglu, _geglu)(gate, up)
