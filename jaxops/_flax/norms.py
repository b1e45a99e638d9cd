"""Runs the fields of Flax's norms on jaxops, for NNX and Linen alike."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen
from flax.linen.dtypes import canonicalize_dtype
from flax.typing import Dtype
from jax import Array, lax

from jaxops._base.arrays import cast, row_sum, working_dtype
from jaxops._base.autodiff import apply_rule
from jaxops._base.checks import as_axis, as_real, check_broadcasts_to, is_floating
from jaxops._base.compiling import always_jit, operator_scope
from jaxops._base.opaque import as_one_primitive
from jaxops._base.sharding import also_split_as, explicit_names, with_auto_axes
from jaxops._base.types import Axes, Real, Shape, Tree
from jaxops._flax.shared import fields
from jaxops._math.moments import Devices, Span, Standardizer, measure_part
from jaxops._norms import (
    Layout,
    check_epsilon,
    check_offset,
    constant_axes,
    group_layout,
    normalize,
    pull_norm,
    scaled_and_shifted,
    wide_parameters,
)


def neutral_scale(
    key: Array, shape: Sequence[int], dtype: Dtype = jnp.float32, offset: Real = 0.0
) -> Array:
    """The default `scale_init` of `RMSNorm`: the scale that, with its offset, changes nothing."""
    return jnp.full(shape, 1 - offset, dtype)


def _sorted_axes(name: str, axes: Any, ndim: int) -> Axes:
    listed = axes if isinstance(axes, Iterable) else [axes]
    return tuple(sorted({as_axis(name, axis, ndim) for axis in listed}))


def _hashable(value: Any) -> Any:
    return tuple(map(_hashable, value)) if isinstance(value, list | tuple | np.ndarray) else value


def feature_shape(module: Any, x: Any) -> Shape:
    """Returns the shape of a norm's parameters for the input `x`."""
    return tuple(x.shape[axis] for axis in _feature_axes(module, x))


def _feature_axes(module: Any, x: Any) -> Axes:
    return _sorted_axes("feature_axes", getattr(module, "feature_axes", -1), x.ndim)


def _run(
    original: type[linen.Module],
    module: Any,
    x: Any,
    scale: Any,
    bias: Any,
    mask: Array | None,
    layout: Layout,
    **own: Any,
) -> Array:
    """Applies a norm module. `own` holds the fields of `original` that the other norms lack."""
    parameters = {name: a for name, a in (("scale", scale), ("bias", bias)) if a is not None}
    dtype: Any = canonicalize_dtype(x, *parameters.values(), dtype=module.dtype)
    offset = check_offset(getattr(module, "scale_offset", 0.0))
    if is_floating(dtype):
        kept = _feature_axes(module, x)
        shape = [size if axis in kept else 1 for axis, size in enumerate(x.shape)]
        scale, bias = jax.tree.map(lambda a: jnp.reshape(a, shape), (scale, bias))
        operands = as_real("x", x), scale, bias, check_epsilon(module.epsilon)
        if mask is None and module.axis_name is None:
            y = normalize(*operands, offset, layout, dtype)
        else:
            mask = jnp.asarray(True if mask is None else mask, bool)
            check_broadcasts_to("mask", mask, x.shape, "`x`")
            devices = Devices(*map(_hashable, (module.axis_name, module.axis_index_groups)))
            y = normalize_partly(
                *operands, offset, mask=mask, layout=layout, dtype=dtype, devices=devices
            )
        return also_split_as(y, *map(explicit_names, jax.tree.leaves((scale, bias))))

    # Complex numbers, or a result of integers, stay Flax's.
    if scale is not None and offset is not None:
        parameters["scale"] = cast(scale, working_dtype(scale.dtype)) + offset
    parameters = {name: jnp.reshape(a, feature_shape(module, x)) for name, a in parameters.items()}
    shared = (
        "epsilon",
        "use_scale",
        "reduction_axes",
        "axis_name",
        "axis_index_groups",
        "use_fast_variance",
    )
    functional = original(**fields(module, shared), **own, dtype=dtype, parent=None)
    return functional.apply({"params": parameters}, x, mask=mask)  # type: ignore[return-value]


def rms_norm(module: Any, x: Any, scale: Any, mask: Array | None) -> Array:
    layout = Layout(
        Span(_sorted_axes("reduction_axes", module.reduction_axes, x.ndim)), centre=False
    )
    return _run(
        linen.RMSNorm, module, x, scale, None, mask, layout, feature_axes=module.feature_axes
    )


def layer_norm(module: Any, x: Any, scale: Any, bias: Any, mask: Array | None) -> Array:
    layout = Layout(
        Span(_sorted_axes("reduction_axes", module.reduction_axes, x.ndim)), centre=True
    )
    own = fields(module, ("feature_axes", "use_bias"))
    return _run(linen.LayerNorm, module, x, scale, bias, mask, layout, **own)


def group_norm(
    module: Any, x: Any, scale: Any, bias: Any, mask: Array | None, groups: int
) -> Array:
    axes = [*range(1, x.ndim - 1), -1] if module.reduction_axes is None else module.reduction_axes
    *others, last = _sorted_axes("reduction_axes", axes, x.ndim)
    if last != x.ndim - 1:
        raise ValueError(f"`reduction_axes` must include the channels' axis, -1, got {axes}.")
    layout = group_layout(x.shape, groups, others)
    own = {"num_groups": groups, "use_bias": module.use_bias}
    return _run(linen.GroupNorm, module, x, scale, bias, mask, layout, **own)


def _lacks_result(z: Array, counts: Array, standardize: Standardizer, in_empty_row: Array) -> Array:
    """Marks what has no finite result through no fault of the entries that count."""
    return in_empty_row | (~counts & ~jnp.isfinite(standardize(z)))


def _normalized(
    x: Array,
    scale: Array | None,
    bias: Array | None,
    epsilon: Array,
    mask: Array,
    *,
    layout: Layout,
    devices: Devices,
) -> tuple[Array, tuple[Standardizer, Array]]:
    """Returns the unrounded result, each row's statistics, and which rows are masked entirely."""
    span, z, counts = layout.span, cast(x, epsilon.dtype), jnp.broadcast_to(mask, x.shape)
    is_empty = devices.across(lax.pmin, span.reduce(row_sum, cast(counts, np.int32))) == 0
    in_empty_row = span.spread(is_empty, z)
    # Collectives must stay where their `vmap` can see them, and outside any branch.
    measure = measure_part if devices.axis_name is None else measure_part.reference
    operands = z, jnp.where(is_empty, 1, epsilon), counts, in_empty_row
    rows = measure(*operands, span=span, centre=layout.centre, devices=devices)
    standardize = span.spread(rows, z)
    unguarded = lax.stop_gradient(scaled_and_shifted(standardize(z), scale, bias))
    lacks_result = _lacks_result(z, counts, standardize, in_empty_row)
    y = scaled_and_shifted(standardize(jnp.where(lacks_result, 0, z)), scale, bias)
    return jnp.where(lacks_result, jnp.where(in_empty_row, jnp.nan, unguarded), y), (rows, is_empty)


def _normalize_masked(x: Array, *others: Array | None, layout: Layout, dtype: np.dtype) -> Array:
    span, constant = layout.span, constant_axes(x, *others[:2])

    def forward(_: object, x: Array, scale: Array | None, *others: Array) -> tuple[Array, Tree]:
        y, found = as_one_primitive(
            x, scale, *others, f=_normalized, layout=layout, devices=Devices()
        )
        return cast(y, dtype), (x, scale, others[-1], *found)

    def backward(_: object, residuals: Tree, cotangent: Array) -> tuple[Array | None, ...]:
        x, scale, mask, rows, is_empty = residuals
        z, g = (cast(a, rows.gain.dtype) for a in (x, cotangent))
        counts, in_empty_row = jnp.broadcast_to(mask, x.shape), span.spread(is_empty, z)
        lacks_result = _lacks_result(z, counts, span.spread(rows, z), in_empty_row)
        z, g = (jnp.where(lacks_result, 0, a) for a in (z, g))
        d_z, *others = pull_norm(z, g, scale, rows, span, constant, counts | in_empty_row)
        return jnp.where(lacks_result, 0, d_z), *others, None

    return apply_rule(forward, backward, x, *others)


@always_jit("layout", "dtype", "devices")
def normalize_partly(
    x: Array,
    *parameters: Real | None,
    mask: Array,
    layout: Layout,
    dtype: np.dtype,
    devices: Devices,
) -> Array:
    """Works like `normalize`, with statistics that leave out masked entries or span `devices`.

    A row that is masked entirely gives NaN, as in Flax. What is masked and not finite gets no
    gradient, so that it cannot spoil the others.
    """

    def run(x: Array, mask: Array, *given: Real | None) -> Array:
        operands = *wide_parameters(working_dtype(x.dtype, dtype), *given), mask
        if devices.axis_name is None:
            return _normalize_masked(x, *operands, layout=layout, dtype=dtype)
        # A backward rule runs outside the `vmap` that may bind this name, so JAX derives it.
        together = functools.partial(_normalized, layout=layout, devices=devices)
        return cast(jax.checkpoint(together)(x, *operands)[0], dtype)

    with operator_scope(layout.name):
        return with_auto_axes(run, x, mask, *parameters, result_axes=range(x.ndim))
