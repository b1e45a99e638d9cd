"""Runs our attention in the place of that of `jax.nn` or Flax, with the same results."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._attention.arguments import Arguments, Statics, check_arguments
from jaxops._attention.function import attention
from jaxops._attention.operands import numbers_along
from jaxops._base.arrays import cast, with_rank, working_dtype
from jaxops._base.compiling import always_jit
from jaxops._base.settings import is_plain, likely_platform
from jaxops._base.sharding import also_split_as, explicit_names, visible_devices, with_auto_axes

_MOST_BYTES_OF_STOCKS_SCORES = 2**31  # On each device.
_HIDDEN_SCORE = -0.7 * float(np.finfo(np.float32).max)  # That of `jax.nn`.


def attention_or_none(*arrays: Any, **keywords: Any) -> tuple[Array, Array] | None:
    """Returns the result and a constant logsumexp, or None if stock's own code should run.

    A query whose keys are all masked weighs them equally, as it does there.
    """
    if is_plain():
        return None
    try:
        arguments, statics = check_arguments(*arrays, **keywords)
    except (TypeError, ValueError):
        return None
    statics = statics._replace(only_on_cudnn=_stock_beats_our_tiles(arguments))
    if (found := _like_stock(arguments, statics=statics)) is None:
        return None
    *batch, _, heads, width = explicit_names(arguments.value)
    return also_split_as(found[0], (*batch, None, heads, width)), found[1]


def _stock_beats_our_tiles(arguments: Arguments) -> bool:
    """Tells whether JAX's own attention is faster: on an accelerator, while its scores fit."""
    query, key = arguments.query, arguments.key
    size = math.prod(query.shape[:-1]) * key.shape[-3] * query.dtype.itemsize
    if likely_platform() == "cpu" or not isinstance(size, int):
        return False
    return size <= _MOST_BYTES_OF_STOCKS_SCORES * (visible_devices(query, key) or 1)


@always_jit("statics")
def _like_stock(arguments: Arguments, *, statics: Statics) -> tuple[Array, Array] | None:
    def run(arguments: Arguments) -> tuple[Array | None, Array | None]:
        if arguments.dropout is not None:
            return attention(*_unmask_empty_rows(arguments, statics))
        result, logsumexp = attention(arguments, statics)
        hiding = arguments.mask, arguments.key_value_seq_lengths, statics.left
        if result is not None and (jax.tree.leaves(hiding) or (statics.right or 0) < 0):
            result = _with_even_averages(result, logsumexp == -jnp.inf, arguments)
        return result, logsumexp

    axes = range(arguments.query.ndim - 1)
    result, logsumexp = with_auto_axes(run, arguments, result_axes=[axes, axes])
    if result is None:
        return None
    return result, lax.stop_gradient(jnp.where(logsumexp == -jnp.inf, _HIDDEN_SCORE, logsumexp))


def _with_even_averages(result: Array, is_empty: Array, arguments: Arguments) -> Array:
    """Gives the average of all values to each query that exists and sees no key."""
    if (lengths := arguments.query_seq_lengths) is not None:
        lengths = with_rank(lengths[..., None, None], is_empty.ndim)
        is_empty &= numbers_along(is_empty.shape, -2) < lengths
    value = arguments.value
    total = jnp.sum(value, -3, working_dtype(value.dtype), keepdims=True)
    mean = total / cast(jnp.asarray(jax.core.max_dim(value.shape[-3], 1)), total.dtype)
    mean = jnp.repeat(mean, result.shape[-2] // value.shape[-2], -2)
    return jnp.where(is_empty[..., None], cast(mean, result.dtype), result)


def _unmask_empty_rows(arguments: Arguments, statics: Statics) -> tuple[Arguments, Statics]:
    """Lets a query without a key see all keys with scores of 0, so that dropout acts on it too.

    Only Flax's attention has dropout, and its only rules are a mask and the causal flag.
    """
    query, key, _, bias, mask, *_ = arguments
    if mask is None:
        return arguments, statics
    mask = lax.expand_dims(mask, range(query.ndim - mask.ndim))
    if statics.right == 0:
        mask &= with_rank(jnp.tri(query.shape[-3], key.shape[-3], dtype=bool), mask.ndim)
    is_empty = ~jnp.any(mask, -1, keepdims=True)
    flattened = arguments._replace(
        query=jnp.where(jnp.swapaxes(is_empty, -2, -3), 0, query),
        bias=None if bias is None else jnp.where(is_empty, 0, with_rank(bias, mask.ndim)),
        mask=mask | is_empty,
    )
    return flattened, statics._replace(right=None)
