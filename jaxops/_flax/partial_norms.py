"""A norm whose statistics leave out masked entries, or run across the devices of `axis_name`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._base.arrays import cast, row_sum, working_dtype
from jaxops._base.autodiff import apply_rule
from jaxops._base.compiling import always_jit, operator_scope
from jaxops._base.opaque import in_one_step
from jaxops._base.sharding import with_auto_axes
from jaxops._base.types import Real, Tree
from jaxops._math.moments import Devices, Standardizer, measure_part
from jaxops._norms import Layout, constant_axes, pull_norm, scaled_and_shifted, wide_parameters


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
    measure = measure_part if devices.axis_name is None else measure_part.plain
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
        y, found = in_one_step(x, scale, *others, f=_normalized, layout=layout, devices=Devices())
        return cast(y, dtype), (x, scale, others[-1], *found)

    def backward(_: object, saved: Tree, cotangent: Array) -> tuple[Array | None, ...]:
        x, scale, mask, rows, is_empty = saved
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
    """Works like `normalize`. A row that is masked entirely gives NaN, as in Flax.

    What is masked and not finite gets no gradient, so that it cannot spoil the others.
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
