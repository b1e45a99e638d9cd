"""Dropout. Its backward pass draws the mask again from the key."""

from collections.abc import Sequence
from typing import Any, Literal, TypedDict, Unpack, overload

import jax.numpy as jnp
from jax import Array

from jaxops._base.arrays import cast, working_dtype
from jaxops._base.autodiff import apply_rule
from jaxops._base.compiling import operator_scope
from jaxops._base.opaque import Opaque
from jaxops._base.types import Input
from jaxops._math.masks import Mask, check_mask, under_mask
from jaxops._math.random import Generator


def _dropout(x: Array, mask: Mask) -> Array:
    """Returns `x / (1 - rate)` where the mask keeps an element, else 0."""
    _, keep = mask.probabilities()
    with operator_scope("dropout"):
        return scale_or_drop(x, cast(mask.reciprocal(keep), working_dtype(x.dtype)), mask)


def scale_or_drop(x: Array, scale: Array, mask: Mask) -> Array:
    """Scales the kept elements and zeroes the rest. The backward rule does that to the cotangent.

    It saves the scale and the mask's key, and nothing of the size of `x`.
    """

    def forward(_: object, x: Array, scale: Array, mask: Mask) -> tuple[Array, tuple[Array, Mask]]:
        return _scaled_where(mask.draw(x), x, scale), (scale, mask)

    def backward(_: object, residuals: tuple[Array, Mask], g: Array) -> tuple[Array, None, None]:
        scale, mask = residuals
        return _scaled_where.reference(mask.draw(g), g, scale), None, None

    return apply_rule(forward, backward, x, scale, mask)


@Opaque
def _scaled_where(kept: Array, x: Array, scale: Array) -> Array:
    # A bad rate makes the scale NaN, and that must show at every element.
    return cast(jnp.where(kept | jnp.isnan(scale), cast(x, scale.dtype) * scale, 0), x.dtype)


class DropoutKeywords(TypedDict, total=False):
    deterministic: Input
    broadcast_dims: Sequence[int]
    generator: Generator


@overload
def dropout(
    x: Input,
    key: Input | None = None,
    rate: Input = 0.5,
    *,
    return_mask: Literal[False] = False,
    **keywords: Unpack[DropoutKeywords],
) -> Array: ...
@overload
def dropout(
    x: Input,
    key: Input | None = None,
    rate: Input = 0.5,
    *,
    return_mask: bool,
    **keywords: Unpack[DropoutKeywords],
) -> tuple[Array, Array] | Any: ...
def dropout(
    x: Input,
    key: Input | None = None,
    rate: Input = 0.5,
    *,
    deterministic: Input = False,
    broadcast_dims: Sequence[int] = (),
    return_mask: bool = False,
    generator: Generator = "jax",
) -> Array | tuple[Array, Array]:
    r"""Zeroes elements at random and scales up the rest.

    $$y = \frac{m \, x}{1 - \text{rate}}, \quad m \sim \text{Bernoulli}(1 - \text{rate}) \qquad
    \frac{dy}{dx} = \frac{m}{1 - \text{rate}}$$

    A dropped element and its gradient are exactly 0, even for an inf or a NaN. The backward pass
    draws the mask again, so nothing of the size of `x` is saved. Only where both passes are in one
    compiled program may the compiler share the mask between them, at a byte an element.

    Args:
        x: The input, of any shape.
        key: A PRNG key, typed or raw. It may be None if `deterministic` is the constant True or
            `rate` the constant 0 or 1.
        rate: The probability of dropping, a scalar in [0, 1]. It may be traced; its gradient is 0.
        deterministic: True gives the identity. It may be traced.
        broadcast_dims: The axes that share one draw.
        return_mask: Whether to return `(y, mask)`, with True where an element is kept.
        generator: "jax" draws the mask of `jax.random.bernoulli(key, 1.0 - rate, shape)`, as Flax
            does. "fast" is cheaper, and as deterministic and independent of sharding, but its
            masks are promised only within one version of jaxops.

    Returns:
        An array with the shape and dtype of `x`, or that and the mask.

    References:
        Hinton et al., arXiv:1207.0580.

    Example:
        >>> print(jaxops.dropout(jnp.ones(6), jax.random.key(0), 0.5))
        [0. 0. 2. 2. 0. 2.]
    """
    mask = check_mask(x, key, rate, deterministic, broadcast_dims, generator)
    return under_mask(_dropout, x, mask, return_mask)
