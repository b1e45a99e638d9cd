"""Dropout and its kin. Their backward passes draw the random numbers again from the key."""

from collections.abc import Collection, Sequence
from typing import Literal, TypedDict, Unpack, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._activations.rectifiers import SELU_ALPHA, SELU_GAMMA, _leaky_relu
from jaxops._base.arrays import cast, keep_weak, with_rank, working_dtype
from jaxops._base.autodiff import apply_rule
from jaxops._base.checks import (
    ANYTHING,
    FINITE,
    UNIT_INTERVAL,
    as_array,
    as_axis,
    as_bool,
    as_key,
    as_real,
    as_scalar,
    check_option,
    concrete,
    nan_unless,
    shape_of,
)
from jaxops._base.compiling import always_jit, operator_scope
from jaxops._base.elementwise import Declared, elementwise
from jaxops._base.opaque import Opaque
from jaxops._base.sharding import explicit_sharding
from jaxops._base.types import Axes, Input, Tree
from jaxops._math.random import GENERATORS, Generator, bernoulli, uniform

_SELU_FLOOR = -SELU_ALPHA * SELU_GAMMA


def as_switch(deterministic: Input) -> bool | Array:
    """Checks `deterministic`. It becomes a Python bool if concrete, else a boolean scalar."""
    if type(deterministic) is bool:
        return deterministic
    switch = as_array("deterministic", deterministic)
    if switch.shape or not (switch.dtype == bool or jnp.issubdtype(switch.dtype, jnp.integer)):
        raise TypeError(
            "`deterministic` must be True, False or a boolean scalar, got dtype "
            f"{switch.dtype} and shape {switch.shape}."
        )
    known = concrete(switch)
    return switch.astype(bool) if known is None else bool(known)


def needs_key(deterministic: Input, rate: Input) -> bool:
    if as_switch(deterministic) is True:
        return False
    known = rate if type(rate) is float else concrete(as_real("rate", rate))
    return known is None or bool(np.any((known != 0) & (known != 1)))


def python_keep(rate: Input) -> float | None:
    """Returns `1 - rate` for a Python rate. Only before `jit` rounds it is that Flax's number."""
    return 1.0 - float(rate) if isinstance(rate, float) else None


def rate_and_keep(rate: Array, keep: Array | None) -> tuple[Array, Array]:
    """Returns the probabilities of dropping and of keeping, as constants of the default dtype."""
    rate = lax.stop_gradient(cast(rate, jnp.result_type(float)))
    return rate, 1 - rate if keep is None else cast(keep, rate.dtype)


@Opaque
def _kept_or_filled(
    x: Array, mask: Array, scale: Array, shift: Array, fill: Array, *, shifts: bool
) -> Array:
    kept = cast(x, scale.dtype) * scale
    return cast(jnp.where(mask, kept + shift if shifts else kept, fill), x.dtype)


@always_jit("shared", "generator", "normalizing", "return_mask")
def _drop(
    x: Array,
    key: Array | None,
    rate: Array,
    keep: Array | None,
    deterministic: Array | None,
    shared: Axes,
    generator: Generator,
    normalizing: bool,
    return_mask: bool,
) -> Array | tuple[Array, Array]:
    x = jnp.asarray(x)
    wide = working_dtype(x.dtype)
    rate, keep = rate_and_keep(rate, keep)
    if deterministic is not None:
        rate, keep = jnp.where(deterministic, 0, rate), jnp.where(deterministic, 1, keep)

    # A kept element becomes `scale * x + shift`, and a dropped one `fill`.
    variance = keep * (1 + _SELU_FLOOR**2 * rate)
    divisor = jnp.where(keep > 0, jnp.sqrt(variance) if normalizing else keep, jnp.inf)
    validity = nan_unless(UNIT_INTERVAL.contains(rate), rate.dtype)
    scale = validity / divisor
    shift, fill = -scale * _SELU_FLOOR * rate, scale * _SELU_FLOOR * keep
    affine = [cast(number, wide) for number in (scale, shift, fill if normalizing else 0 * scale)]

    def draw(like: Array, key: Array | None, keep: Array) -> Array:
        if key is None:
            return jnp.full_like(like, keep > 0, bool)
        axes = [None if axis in shared else axis for axis in range(like.ndim)]
        shape = tuple(1 if axis is None else like.shape[axis] for axis in axes)
        return bernoulli(key, keep, shape, explicit_sharding(like, axes), generator)

    def forward(
        _: Tree, x: Array, key: Array | None, keep: Array, affine: Tree
    ) -> tuple[Array, Tree]:
        y = _kept_or_filled(x, draw(x, key, keep), *affine, shifts=normalizing)
        return y, (key, keep, affine[0])

    def backward(_: Tree, saved: Tree, cotangent: Array) -> Tree:
        key, keep, scale = saved
        passes = draw(cotangent, key, keep) | jnp.isnan(scale)
        return jnp.where(passes, cast(cotangent, wide) * scale, 0), None, None, [None] * 3

    with operator_scope("alpha_dropout" if normalizing else "dropout"):
        y = keep_weak(apply_rule(forward, backward, x, key, keep, affine), x)
    return (y, draw(x, key, keep) | jnp.zeros_like(x, bool)) if return_mask else y


def _dropout(
    x: Input,
    key: Input | None,
    rate: Input,
    deterministic: Input,
    broadcast_dims: Sequence[int],
    return_mask: bool,
    generator: Generator,
    normalizing: bool,
) -> Array | tuple[Array, Array]:
    x = as_real("x", x)
    rate = as_scalar("rate", rate, UNIT_INTERVAL)
    deterministic = as_switch(deterministic)
    return_mask = as_bool("return_mask", return_mask)
    check_option("generator", generator, GENERATORS)
    if not isinstance(broadcast_dims, Collection):
        raise TypeError(f"`broadcast_dims` must be a tuple of axes, got {broadcast_dims!r}.")
    shared = tuple(as_axis("broadcast_dims", axis, len(shape_of(x))) for axis in broadcast_dims)
    if key is not None or needs_key(deterministic, rate):
        key = as_key(key)
    if deterministic is True or (type(rate) is float and rate == 0):
        x = jnp.asarray(x)
        return (x, jnp.ones_like(x, bool)) if return_mask else x
    switch = None if deterministic is False else deterministic
    return _drop(
        x, key, rate, python_keep(rate), switch, shared, generator, normalizing, return_mask
    )


class _Keywords(TypedDict, total=False):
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
    **keywords: Unpack[_Keywords],
) -> Array: ...
@overload
def dropout(
    x: Input,
    key: Input | None = None,
    rate: Input = 0.5,
    *,
    return_mask: Literal[True],
    **keywords: Unpack[_Keywords],
) -> tuple[Array, Array]: ...
@overload
def dropout(
    x: Input,
    key: Input | None = None,
    rate: Input = 0.5,
    *,
    return_mask: bool,
    **keywords: Unpack[_Keywords],
) -> Array | tuple[Array, Array]: ...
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
    return _dropout(x, key, rate, deterministic, broadcast_dims, return_mask, generator, False)


@overload
def alpha_dropout(
    x: Input,
    key: Input | None = None,
    rate: Input = 0.5,
    *,
    return_mask: Literal[False] = False,
    **keywords: Unpack[_Keywords],
) -> Array: ...
@overload
def alpha_dropout(
    x: Input,
    key: Input | None = None,
    rate: Input = 0.5,
    *,
    return_mask: Literal[True],
    **keywords: Unpack[_Keywords],
) -> tuple[Array, Array]: ...
@overload
def alpha_dropout(
    x: Input,
    key: Input | None = None,
    rate: Input = 0.5,
    *,
    return_mask: bool,
    **keywords: Unpack[_Keywords],
) -> Array | tuple[Array, Array]: ...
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
    return _dropout(x, key, rate, deterministic, broadcast_dims, return_mask, generator, True)


@elementwise(lower=FINITE, upper=FINITE, deterministic=ANYTHING, key=ANYTHING)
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
    pass keeps one byte per element and draws the slopes again.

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
    x, lower, upper = _rrelu.check(x, lower, upper)
    _rrelu.broadcast_shape(x, lower, upper)
    low, high = concrete(lower), concrete(upper)
    if low is not None and high is not None and np.any(low > high):
        raise ValueError(f"`lower` must not exceed `upper`, got {low} and {high}. Swap them.")
    deterministic = as_switch(deterministic)
    key = None if deterministic is True else as_key(key)
    return _randomized_relu(x, lower, upper, key, deterministic)
