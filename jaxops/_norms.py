"""RMS, layer and group normalisation. The backward pass keeps `x` and a few numbers per row."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._base.arrays import cast, keep_weak, only_where, row_sum, with_rank, working_dtype
from jaxops._base.autodiff import apply_rule
from jaxops._base.checks import (
    FINITE,
    NONNEGATIVE,
    as_axes,
    as_int,
    as_real,
    as_scalar,
    nan_unless,
    shape_of,
)
from jaxops._base.compiling import always_jit, operator_scope
from jaxops._base.opaque import Dims, batched_by
from jaxops._base.sharding import with_auto_axes
from jaxops._base.types import Axes, Input, Real, Shape, Tree
from jaxops._math.moments import Span, Standardizer, measure_rows, norm_sums


class Layout(NamedTuple):
    """Which entries a norm takes together, and whether it subtracts their mean."""

    span: Span
    centre: bool

    @property
    def name(self) -> str:
        return "group_norm" if self.span.groups else "layer_norm" if self.centre else "rms_norm"


def scaled_and_shifted(u: Array, scale: Array | None, bias: Array | None) -> Array:
    y = u if scale is None else u * scale
    return y if bias is None else y + bias


def constant_axes(x: Array, *parameters: Array | None) -> Axes:
    """Returns the axes of `x` along which no parameter changes."""
    return tuple(i for i in range(x.ndim) if all(p is None or p.shape[i] == 1 for p in parameters))


def pull_norm(
    z: Array,
    g: Array,
    scale: Array | None,
    rows: Standardizer,
    span: Span,
    constant: Axes,
    counted: Array | None = None,
) -> tuple[Array, ...]:
    """Returns the cotangents of a norm's input `z`, its scale, its bias and its epsilon.

    With `u` the standardised row, `s` its spread, `n` its size and `h = scale * g`:

        dz = (h - sum(h) / n - u * sum(h * u) / n) / s

    RMS has no `sum(h)`. If the statistics come only from the `counted` entries, the others have
    only `h / s`.
    """
    size = span.size(z) if counted is None else span.reduce(row_sum, cast(counted, z.dtype))
    standardize = span.spread(rows, z)

    def share_of(total: Array) -> Array:
        return only_where(span.spread(total / size, z), counted, 0)

    level, alignment, d_scale, d_bias = norm_sums(z, g, scale, rows, span=span, constant=constant)
    h = g if scale is None else g * scale
    h = h if level is None else h - share_of(level)
    d_z = standardize.over_spread(h - standardize(z) * share_of(alignment))
    d_epsilon = rows.over_spread(rows.over_spread(-0.5 * alignment))
    return d_z, d_scale, d_bias, d_epsilon


def _batch(
    dims: Dims, x: Array, *parameters: Array | None, layout: Layout, dtype: np.dtype
) -> Array | None:
    """Makes a mapped axis more rows, so that shared parameters get one gradient."""
    if dims[0] is None or jax.tree.leaves(dims[1:]):
        return None
    span = layout.span._replace(axes=tuple(axis + 1 for axis in layout.span.axes))
    parameters = jax.tree.map(lambda p: with_rank(p, x.ndim), parameters)
    return _normalize_rows(
        jnp.moveaxis(x, dims[0], 0), *parameters, layout=layout._replace(span=span), dtype=dtype
    )


@batched_by(_batch)
def _normalize_rows(
    x: Array,
    scale: Array | None,
    bias: Array | None,
    epsilon: Array,
    *,
    layout: Layout,
    dtype: np.dtype,
) -> Array:
    (span, centre), wide = layout, epsilon.dtype
    constant = constant_axes(x, scale, bias)

    def forward(
        _: object, x: Array, scale: Array | None, bias: Array | None, epsilon: Array
    ) -> tuple[Array, tuple[Array, Array | None, Standardizer]]:
        rows = measure_rows(x, epsilon, span=span, centre=centre)
        y = scaled_and_shifted(span.spread(rows, x)(cast(x, wide)), scale, bias)
        return cast(y, dtype), (x, scale, rows)

    def backward(_: object, residuals: Tree, cotangent: Array) -> tuple[Array, ...]:
        x, scale, rows = residuals
        return pull_norm(cast(x, wide), cast(cotangent, wide), scale, rows, span, constant)

    return apply_rule(forward, backward, x, scale, bias, epsilon)


def wide_parameters(
    wide: np.dtype, *given: Real | None
) -> tuple[Array | None, Array | None, Array]:
    """Turns scale, bias, epsilon and offset into the first three. A bad number becomes NaN."""
    scale, bias, epsilon, offset = jax.tree.map(lambda a: cast(a, wide), given)
    if scale is not None and offset is not None:
        scale = (scale + offset) * nan_unless(FINITE.contains(offset), wide)
    return scale, bias, epsilon * nan_unless(NONNEGATIVE.contains(epsilon), wide)


@always_jit("layout", "dtype")
def normalize(
    x: Array,
    scale: Array | None,
    bias: Array | None,
    epsilon: Real,
    offset: Array | None,
    layout: Layout,
    dtype: np.dtype | None = None,
) -> Array:
    """Applies a norm to checked arguments. `scale` and `bias` have the rank of `x`."""

    def run(x: Array, *given: Real | None) -> Array:
        parameters = wide_parameters(working_dtype(x.dtype, dtype or x.dtype), *given)
        return _normalize_rows(x, *parameters, layout=layout, dtype=dtype or x.dtype)

    x = jnp.asarray(x)
    with operator_scope(layout.name):
        y = with_auto_axes(run, x, scale, bias, epsilon, offset, result_axes=range(x.ndim))
    return keep_weak(y, x) if dtype is None else y


def check_epsilon(epsilon: Input) -> Real:
    return as_scalar("epsilon", epsilon, NONNEGATIVE)


def check_offset(scale_offset: Input) -> Real | None:
    offset = as_scalar("scale_offset", scale_offset, FINITE)
    return None if type(offset) is float and offset == 0 else offset


def group_layout(shape: Shape, num_groups: int, axes: Sequence[int]) -> Layout:
    """Checks the groups of a group norm. `axes` are those to reduce besides the last."""
    groups = as_int("num_groups", num_groups)
    if groups < 1 or shape[-1] % groups:
        raise ValueError(
            f"`num_groups` must divide the {shape[-1]} channels on the last axis of `x`, got "
            f"{groups}."
        )
    return Layout(Span(tuple(axes), groups), centre=True)


def _along(name: str, parameter: Input | None, shape: Shape, axes: Axes) -> Array | None:
    """Checks that a parameter has the shape of `axes`, and gives it the rank of `x`."""
    if parameter is None:
        return None
    parameter, expected = as_real(name, parameter), tuple(shape[axis] for axis in axes)
    if shape_of(parameter) != expected:
        raise ValueError(
            f"`{name}` must have the shape of the normalised axes, {expected}, got "
            f"{shape_of(parameter)}."
        )
    in_order = jnp.transpose(parameter, np.argsort(axes).tolist())
    return lax.expand_dims(in_order, [axis for axis in range(len(shape)) if axis not in axes])


def _check(
    x: Input, axis: int | Sequence[int], **parameters: Input | None
) -> tuple[Real, Axes, list[Array | None]]:
    x = as_real("x", x)
    axes = as_axes("axis", axis, len(shape_of(x)))
    return x, axes, [_along(name, value, shape_of(x), axes) for name, value in parameters.items()]


def rms_norm(
    x: Input,
    scale: Input | None = None,
    *,
    epsilon: Input = 1e-6,
    scale_offset: Input = 0.0,
    axis: int | Sequence[int] = -1,
) -> Array:
    r"""Divides by the root of the mean square.

    $$y = \frac{x}{\sqrt{\text{mean}(x^2) + \epsilon}} \, (\text{offset} + \text{scale})$$

    The result has the dtype of `x`. It is computed in at least float32 and rounded once, and no
    finite input overflows.

    Args:
        x: The input.
        scale: In the shape of the normalised axes. None means no scaling, whatever the offset.
        epsilon: At least 0. It gets a gradient.
        scale_offset: Added to `scale` in float32. Gemma's is 1.
        axis: An axis, or a tuple of axes.

    Returns:
        An array with the shape and dtype of `x`.

    References:
        Zhang and Sennrich, arXiv:1910.07467.

    Example:
        >>> print(jaxops.rms_norm(jnp.array([3e25, -4e25])))
        [ 0.8485 -1.1314]
    """
    x, axes, (scale,) = _check(x, axis, scale=scale)
    layout = Layout(Span(axes), centre=False)
    return normalize(x, scale, None, check_epsilon(epsilon), check_offset(scale_offset), layout)


def layer_norm(
    x: Input,
    scale: Input | None = None,
    bias: Input | None = None,
    *,
    epsilon: Input = 1e-6,
    axis: int | Sequence[int] = -1,
) -> Array:
    r"""Subtracts the mean and divides by the standard deviation.

    $$y = \frac{x - \text{mean}(x)}{\sqrt{\text{var}(x) + \epsilon}} \, \text{scale}
    + \text{bias}$$

    A mean far larger than the spread costs no accuracy. The dtypes and the other arguments are
    those of `rms_norm`.

    Args:
        bias: In the shape of the normalised axes, or None.

    Returns:
        An array with the shape and dtype of `x`.

    References:
        Ba et al., arXiv:1607.06450.

    Example:
        >>> print(jaxops.layer_norm(jnp.array([30000.0, 30001.0, 30003.0]), epsilon=1e-5))
        [-1.069  -0.2673  1.3363]
    """
    x, axes, (scale, bias) = _check(x, axis, scale=scale, bias=bias)
    return normalize(x, scale, bias, check_epsilon(epsilon), None, Layout(Span(axes), centre=True))


def group_norm(
    x: Input,
    num_groups: int,
    scale: Input | None = None,
    bias: Input | None = None,
    *,
    epsilon: Input = 1e-6,
) -> Array:
    r"""Standardises each group of channels, over all axes but the first.

    $$y = \frac{x - \text{mean}_g(x)}{\sqrt{\text{var}_g(x) + \epsilon}} \, \text{scale}
    + \text{bias}$$

    Args:
        x: Of shape `[batch, ..., channels]`. The channels come last, as in Flax.
        num_groups: It must divide the channels.
        scale: One per channel, or None.
        bias: One per channel, or None.
        epsilon: At least 0. It gets a gradient.

    Returns:
        An array with the shape and dtype of `x`.

    References:
        Wu and He, arXiv:1803.08494.

    Example:
        >>> print(jaxops.group_norm(jnp.array([[1.0, 3.0, 10.0, 30.0]]), 2))
        [[-1.  1. -1.  1.]]
    """
    shape = shape_of(as_real("x", x))
    if len(shape) < 2:
        raise ValueError(f"`x` must have shape [batch, ..., channels], got {shape}. Pass x[None].")
    x, _, (scale, bias) = _check(x, -1, scale=scale, bias=bias)
    layout = group_layout(shape, num_groups, range(1, len(shape) - 1))
    return normalize(x, scale, bias, check_epsilon(epsilon), None, layout)
