"""Looks up rows of a table, with a gradient that is summed in at least float32."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxops._base.arrays import cast, working_dtype
from jaxops._base.autodiff import apply_rule
from jaxops._base.checks import as_array, as_dtype, as_real, concrete, shape_of
from jaxops._base.compiling import always_jit, operator_scope
from jaxops._base.opaque import Dims, batched_by
from jaxops._base.sharding import explicit_names, joint_spec, vary_like, with_auto_axes
from jaxops._base.types import Aval, Input


def _summed_by_row(ids: Array, cotangent: Array, table: Aval) -> Array:
    """Adds each id's cotangent to its row. An id beyond the last row adds nothing."""
    rows, row_shape, wide = table.shape[0], table.shape[1:], working_dtype(table.dtype)
    cotangent = cast(cotangent, working_dtype(table.dtype, cotangent.dtype))

    def added(count: int, places: Array, parts: Array) -> Array:
        zeros = vary_like(jnp.zeros((count, *row_shape), parts.dtype), parts)
        return zeros.at[places].add(parts, mode="drop")

    if table.dtype == wide or (isinstance(ids.size - rows, int) and rows <= ids.size):
        return added(rows, ids, cotangent)
    # Equal ids are summed in the slot of the last of them. The other slots stay 0, so the narrow
    # sum that follows is exact.
    slots = jnp.arange(ids.size, dtype=np.int32).reshape(ids.shape)
    last = vary_like(jnp.zeros(rows, np.int32), ids).at[ids].max(slots, mode="drop")
    sums = added(ids.size, last.at[ids].get(mode="fill", fill_value=2**31 - 1), cotangent)
    return added(rows, ids, cast(sums, table.dtype).reshape(cotangent.shape))


def _batch(dims: Dims, table: Array, ids: Array, *, dtype: np.dtype) -> Array | None:
    """Makes a mapped axis one more axis of ids, so that a shared table gets one gradient."""
    if dims[0] is not None or dims[1] is None:
        return None
    return _rows_at(table, jnp.moveaxis(ids, dims[1], 0), dtype=dtype)


@batched_by(_batch)
def _rows_at(table: Array, ids: Array, *, dtype: np.dtype) -> Array:
    aval = jax.typeof(table)

    def forward(_: object, table: Array, ids: Array) -> tuple[Array, Array]:
        return cast(table.at[ids].get(mode="fill", fill_value=np.nan), dtype), ids

    def backward(_: object, ids: Array, cotangent: Array) -> tuple[Array, None]:
        return _summed_by_row(ids, cotangent, aval), None

    return apply_rule(forward, backward, table, ids)


@always_jit("dtype", "like_flax")
def look_up(ids: Array, table: Array, dtype: np.dtype | None, like_flax: bool) -> Array:
    """Looks up checked ids.

    With `like_flax`, a negative id counts from the end, and the rows stay split as the table's are.
    """

    def run(ids: Array, table: Array) -> Array:
        rows, is_signed = table.shape[0], jnp.issubdtype(ids.dtype, jnp.signedinteger)
        ids = cast(ids, np.int64 if ids.dtype.itemsize == 8 else np.int32)
        ids = jnp.where(ids < 0, ids + rows, ids) if like_flax and is_signed else ids
        ids = cast(jnp.where((ids >= 0) & (ids < rows), ids, rows), np.int32)
        return _rows_at(table, ids, dtype=dtype or table.dtype)

    of_ids = *explicit_names(ids), *[None] * (table.ndim - 1)
    of_table = *[None] * ids.ndim, *explicit_names(table)[1:]
    spec = joint_spec(of_ids, of_table) if like_flax else joint_spec(of_ids)
    with operator_scope("embed"):
        return with_auto_axes(run, ids, table, result_axes=spec)


def embed(table: Input, ids: Input, *, dtype: DTypeLike | None = None) -> Array:
    r"""Looks up a row of `table` for each id.

    $$y_i = \text{table}[\text{ids}_i] \qquad
    \frac{d\ell}{d\,\text{table}[r]} = \sum_{i : \text{ids}_i = r} \frac{d\ell}{dy_i}$$

    That sum is taken in at least float32 and rounded once, where a sum in bfloat16 stalls at 256.
    It takes memory for the rows that were looked up, and never for a float32 copy of a large table.

    Args:
        table: Of shape `[rows, ...]`.
        ids: Integers of any shape, in `[0, rows)`. Any other id raises. Where it is traced, it
            gives NaN, and no row takes its gradient.
        dtype: The result's floating dtype. The default is the table's.

    Returns:
        An array of shape `[*ids.shape, ...]`. On an explicit mesh it is split as `ids` is.

    Example:
        >>> print(jaxops.embed(jnp.array([[0.0, 1.0], [2.0, 3.0]]), jnp.array([1, 1])))
        [[2. 3.]
         [2. 3.]]
    """
    rows, numbers = as_real("table", table), as_array("ids", ids)
    if not (shape := shape_of(rows)) or shape[0] == 0:
        raise ValueError(f"`table` must have shape [rows, ...] and at least one row, got {shape}.")
    if not jnp.issubdtype(numbers.dtype, jnp.integer):
        raise TypeError(f"`ids` must hold integers, got dtype {numbers.dtype}. Use astype(int).")
    known = concrete(numbers) if isinstance(shape[0], int) else None
    if known is not None and (bad := known[(known < 0) | (known >= shape[0])]).size:
        raise ValueError(
            f"`ids` must be in [0, {shape[0]}), got {bad[0]}. Give padding a valid id."
        )
    return look_up(numbers, rows, as_dtype("dtype", dtype), False)
