"""Alpha dropout and the randomised ReLU. Their backward passes draw from the key again."""

from collections.abc import Sequence
from typing import Any, Literal, Unpack, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._activations.rectifiers import SELU_ALPHA, SELU_GAMMA, _leaky_relu
from jaxops._base.arrays import cast, with_rank, working_dtype
from jaxops._base.checks import FINITE, as_key, concrete, nan_unless
from jaxops._base.compiling import always_jit, operator_scope
from jaxops._base.declarations import Declared
from jaxops._base.elementwise import elementwise
from jaxops._base.sharding import explicit_sharding
from jaxops._base.types import Input, Real
from jaxops._dropout import DropoutKeywords, scale_or_drop
from jaxops._dropout import dropout as dropout  # Stored pickles look for it here.
from jaxops._math.masks import Mask, as_switch, check_mask, under_mask
from jaxops._math.random import Generator, uniform

_SELU_FLOOR = -SELU_ALPHA * SELU_GAMMA


def _alpha_dropout(x: Array, mask: Mask) -> Array:
    (rate, keep), wide = mask.probabilities(), working_dtype(x.dtype)
    scale = mask.reciprocal(jnp.sqrt(keep * (1 + _SELU_FLOOR**2 * rate)))
    if_kept, if_dropped = (cast(scale * _SELU_FLOOR * share, wide) for share in (-rate, keep))
    with operator_scope("alpha_dropout"):
        y = scale_or_drop(cast(x, wide), cast(scale, wide), mask)
        return cast(y + jnp.where(mask.draw(y), if_kept, if_dropped), x.dtype)


@overload
def alpha_dropout(
    x: Input,
    key: Input | None = None,
    rate: Input = 0.5,
    *,
    return_mask: Literal[False] = False,
    **keywords: Unpack[DropoutKeywords],
) -> Array: ...
@overload
def alpha_dropout(
    x: Input,
    key: Input | None = None,
    rate: Input = 0.5,
    *,
    return_mask: bool,
    **keywords: Unpack[DropoutKeywords],
) -> tuple[Array, Array] | Any: ...
def alpha_dropout(
    x: Input,
    key: Input | None = None,
    rate: Input = 0.5,
    *,
    deterministic: Input = False,
    broadcast_dims: Sequence[int] = (),
    return_mask: bool = False,
    generator: Generator = "jax",
) -> Array | tuple[Array, Array]:
    r"""Dropout for SELU networks, which preserves a mean of 0 and a variance of 1.

    $$y = a \, (m \, x + (1 - m) \, c - p \, c), \quad a = \frac{1}{\sqrt{(1 - p)(1 + p c^2)}}
    \qquad \frac{dy}{dx} = a \, m$$

    Here `p` is the rate, `m` the mask and `c = -1.7581` the value of `selu` at `-inf`. A dropped
    element's gradient is exactly 0, and a rate of 1 gives zeros. The arguments and the masks are
    those of `dropout`; masks of the generator "fast" are promised only within one jaxops version.

    Returns:
        An array with the shape and dtype of `x`, or that and the mask.

    References:
        Klambauer et al., arXiv:1706.02515.

    Example:
        >>> print(jaxops.alpha_dropout(jnp.ones(4), jax.random.key(0), 0.5))
        [-0.7792 -0.7792  1.6656  1.6656]
    """
    mask = check_mask(x, key, rate, deterministic, broadcast_dims, generator)
    return under_mask(_alpha_dropout, x, mask, return_mask)


@elementwise(lower=FINITE, upper=FINITE)
def _rrelu(x: Array, lower: Array, upper: Array, deterministic: Array, key: Array) -> Declared:
    draw = uniform(key, x.shape, jnp.result_type(float), explicit_sharding(x, range(x.ndim)))
    share = jnp.where(deterministic, 0.5, cast(draw, x.dtype))
    value, (slope, d_slope) = _leaky_relu.declaration(x, lower * (1 - share) + upper * share)
    return value, (slope, d_slope * (1 - share), d_slope * share, None, None)


@always_jit()
def _randomized_relu(
    x: Array, lower: Array, upper: Array, key: Array | None, deterministic: Array
) -> Array:
    wide = working_dtype(jnp.result_type(x))
    rank = len(_rrelu.broadcast_shape(x, lower, upper))
    lower, upper = (with_rank(cast(bound, wide), rank) for bound in (lower, upper))
    lower = lower * nan_unless(lower <= upper, wide)
    with operator_scope("rrelu"):
        if key is None:
            return _leaky_relu.trace(x, lower / 2 + upper / 2)
        typed = jax.random.wrap_key_data(key) if key.ndim else key  # A raw key would broadcast.
        return _rrelu.trace(x, lower, upper, deterministic, typed)


def check_rrelu(x: Input, lower: Input, upper: Input) -> list[Real]:
    _rrelu.broadcast_shape(*(checked := _rrelu.check(x, lower, upper)))
    low, high = map(concrete, checked[1:])
    if low is not None and high is not None and np.any(low > high):
        raise ValueError(f"`lower` must not exceed `upper`, got {low} and {high}. Swap them.")
    return checked


def rrelu(
    x: Input,
    key: Input | None = None,
    lower: Input = 1 / 8,
    upper: Input = 1 / 3,
    *,
    deterministic: Input = False,
) -> Array:
    r"""Leaky ReLU with a random slope for each element of `x`.

    $$y = \max(x, 0) + \alpha \min(x, 0), \quad \alpha \sim U(\text{lower}, \text{upper})$$

    The slope is `alpha` where `x < 0` and 1 elsewhere, at 0 too. With constant bounds the backward
    pass keeps only where `x < 0`, and draws the slopes again.

    Args:
        x: The input, of any shape.
        key: A PRNG key, typed or raw. It may be None if `deterministic` is the constant True.
        lower: The least slope, finite. It gets a gradient.
        upper: The greatest slope, finite and at least `lower`. It gets a gradient.
        deterministic: True takes the mean of the bounds for every slope. It may be traced.

    Returns:
        An array with the dtype of `x`, in the shape to which `x` and the parameters broadcast.

    References:
        Xu et al., arXiv:1505.00853.

    Example:
        >>> print(jaxops.rrelu(jnp.array([-1.0, 2.0]), None, 0.1, 0.3, deterministic=True))
        [-0.2  2. ]
    """
    x, lower, upper = check_rrelu(x, lower, upper)
    deterministic = as_switch(deterministic)
    key = None if deterministic is True else as_key(key)
    return _randomized_relu(x, lower, upper, key, deterministic)
