"""Runs Flax's `Embed` on ours, for NNX and Linen alike."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxops._base.checks import is_floating
from jaxops._base.plain import is_plain
from jaxops._embedding import look_up


def look_up_like_flax(table: Array, ids: Array, dtype: DTypeLike | None) -> Array | None:
    """Returns the rows, or None if Flax's own code should run, as it must without floats or ids."""
    dtype = jax.dtypes.canonicalize_dtype(dtype or table.dtype)
    if is_plain() or not (
        is_floating(table.dtype) and is_floating(dtype) and jnp.issubdtype(ids.dtype, jnp.integer)
    ):
        return None
    # Flax gives a table's only row for any id.
    return look_up(jnp.zeros_like(ids) if table.shape[0] == 1 else ids, table, dtype, True)
