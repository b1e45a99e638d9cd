"""Runs attention in the place of stock code, whose results it keeps."""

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
from jaxops._base.settings import is_plain
from jaxops._base.sharding import also_split_as, explicit_names, vary_like, with_auto_axes

# Up to here, stock's rounded scores are faster on an accelerator than our tiles.
_MOST_KEYS_FOR_STOCK = 2048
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
    keys = arguments.key.shape[-3]
    is_short = isinstance(keys, int) and keys <= _MOST_KEYS_FOR_STOCK
    statics = statics._replace(only_on_cudnn=is_short and arguments.query.dtype.itemsize <= 2)
    if (found := _like_stock(arguments, statics=statics)) is None:
        return None
    *batch, _, heads, width = explicit_names(arguments.value)
    return also_split_as(found[0], (*batch, None, heads, width)), found[1]


@always_jit("statics")
def _like_stock(arguments: Arguments, *, statics: Statics) -> tuple[Array, Array] | None:
    result, logsumexp = attention(arguments, statics)
    if result is None:
        return None
    residual = lax.stop_gradient(jnp.where(logsumexp == -jnp.inf, _HIDDEN_SCORE, logsumexp))
    hiding = arguments.mask, arguments.key_value_seq_lengths, statics.left
    if not jax.tree.leaves(hiding) and (statics.right or 0) >= 0:
        return result, residual

    def evened(result: Array, logsumexp: Array, arguments: Arguments) -> Array:
        is_blind = logsumexp == -jnp.inf
        if (lengths := arguments.query_seq_lengths) is not None:
            exists = numbers_along(is_blind.shape, -2) < with_rank(
                lengths[..., None, None], is_blind.ndim
            )
            is_blind &= exists
        return jnp.where(
            is_blind[..., None],
            cast(_even_average(arguments, statics, is_blind), result.dtype),
            result,
        )

    return with_auto_axes(
        evened, result, logsumexp, arguments, result_axes=range(result.ndim)
    ), residual


def _even_average(arguments: Arguments, statics: Statics, is_blind: Array) -> Array:
    """Averages all values, under dropout's mask if there is one."""
    query, value = arguments.query, arguments.value
    if arguments.dropout is None:
        total = jnp.sum(value, -3, working_dtype(value.dtype), keepdims=True)
        mean = total / cast(jnp.asarray(jax.core.max_dim(value.shape[-3], 1)), total.dtype)
        return jnp.repeat(mean, query.shape[-2] // value.shape[-2], -2)

    def dropped() -> Array:
        q, k = (jnp.zeros_like(x[..., :1]) for x in (query, arguments.key))
        flat = Arguments(q, k, value, mask=is_blind.mT[..., None], dropout=arguments.dropout)
        return attention(flat, statics._replace(left=None, right=None, only_on_cudnn=False))[0]

    nothing = jnp.zeros(
        (*query.shape[:-1], value.shape[-1]), jnp.result_type(query, arguments.key, value)
    )
    return lax.cond(jnp.any(is_blind), dropped, lambda: vary_like(nothing, is_blind))
