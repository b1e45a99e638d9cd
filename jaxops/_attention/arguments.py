"""Checks attention's arguments, and brings them into the form of `operands.py`."""

import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.lax import PrecisionLike

from jaxops._attention.operands import AttentionInputs, Dropout, Operands, Rules, numbers_along
from jaxops._base.arrays import cast, working_dtype
from jaxops._base.checks import (
    FINITE,
    POSITIVE,
    UNIT_INTERVAL,
    Domain,
    as_array,
    as_bool,
    as_int,
    as_key,
    as_mask,
    as_precision,
    as_real,
    as_scalar,
    check_broadcasts_to,
    check_option,
    concrete,
    is_floating,
    nan_unless,
    shape_of,
)
from jaxops._base.types import Input, Shape
from jaxops._math.masks import Mask, needs_key
from jaxops._math.random import bernoulli, draws_in_parts, flat_indices

Implementation = Literal["xla", "cudnn"] | None
Window = int | Sequence[int | None] | None
_FAR = 2**30  # No sequence is this long, and twice it fits an int32.


class Arguments(NamedTuple):
    """The checked arrays of a call, in the shapes that the user gave."""

    query: Array
    key: Array
    value: Array
    bias: Array | None = None
    mask: Array | None = None
    scale: Array | None = None
    softcap: Array | None = None
    sinks: Array | None = None
    query_seq_lengths: Array | None = None
    key_value_seq_lengths: Array | None = None
    query_offset: Array | None = None
    segment_ids: tuple[Array, Array] | None = None
    dropout: Mask | None = None


class Statics(NamedTuple):
    """The static arguments of a call."""

    left: int | None  # How far a query sees to each side.
    right: int | None
    has_offset: bool
    broadcast_dropout: bool
    precision: PrecisionLike
    implementation: Implementation
    return_logsumexp: bool
    python_scale: float | None  # It is static only in half precision, where cuDNN needs that.
    only_on_cudnn: bool = False  # If it does not apply, the results are then None.


def check_arguments(
    query: Input,
    key: Input,
    value: Input,
    bias: Input | None = None,
    mask: Input | None = None,
    *,
    scale: Input | None = None,
    is_causal: bool = False,
    query_seq_lengths: Input | None = None,
    key_value_seq_lengths: Input | None = None,
    local_window_size: Window = None,
    query_offset: Input = 0,
    segment_ids: Input | tuple[Input, Input] | None = None,
    softcap: Input | None = None,
    sinks: Input | None = None,
    dropout_key: Input | None = None,
    dropout_rate: Input = 0.0,
    broadcast_dropout: bool = False,
    precision: PrecisionLike = None,
    implementation: Implementation = None,
    return_logsumexp: bool = False,
) -> tuple[Arguments, Statics]:
    q, k, v = as_real("query", query), as_real("key", key), as_real("value", value)
    *batch, heads, queries, keys = scores = _scores_shape(*map(shape_of, (q, k, v)))
    if bias is not None and as_array("bias", bias).dtype == bool:
        raise TypeError("`bias` must hold floats, got booleans. Pass those as `mask`.")
    if mask is not None and is_floating(as_array("mask", mask).dtype):
        raise TypeError(
            "`mask` must be boolean, got floats. Pass a mask of 0 and -inf as `bias`, and one of "
            "1 and 0 as `mask != 0`."
        )
    bias, mask = None if bias is None else as_real("bias", bias), as_mask("mask", mask)
    check_broadcasts_to("bias", bias, scores, "the scores")
    check_broadcasts_to("mask", mask, scores, "the scores")
    per_head = None if sinks is None else as_real("sinks", sinks)
    if per_head is not None and shape_of(per_head) != (heads,):
        raise ValueError(
            f"`sinks` must have shape ({heads},), one per head, got {shape_of(per_head)}."
        )
    if implementation is not None:
        check_option("implementation", implementation, ("xla", "cudnn"))
    if scale is None and isinstance(width := q.shape[-1], int):
        scale = 1 / math.sqrt(width or 1)
    scale = None if scale is None else as_scalar("scale", scale, FINITE)
    starts_at_0 = type(query_offset) is int and query_offset == 0
    arguments = Arguments(
        q,
        k,
        v,
        bias,
        mask,
        scale,
        None if softcap is None else as_scalar("softcap", softcap, POSITIVE),
        per_head,
        _check_lengths("query_seq_lengths", query_seq_lengths, tuple(batch)),
        _check_lengths("key_value_seq_lengths", key_value_seq_lengths, tuple(batch)),
        None if starts_at_0 else _integers("query_offset", query_offset, tuple(batch), "the batch"),
        _check_segments(segment_ids, (*batch, queries), (*batch, keys)),
        _check_dropout(dropout_key, dropout_rate),
    )
    statics = Statics(
        *_check_window(local_window_size, as_bool("is_causal", is_causal)),
        not starts_at_0,
        as_bool("broadcast_dropout", broadcast_dropout),
        as_precision(precision),
        implementation,
        as_bool("return_logsumexp", return_logsumexp),
        float(scale) if isinstance(scale, float) and q.dtype.itemsize == 2 else None,
    )
    return arguments, statics


def check_not_ambiguous(arguments: Arguments) -> None:
    """Refuses a mask or a bias that could be one per sequence as well as one per head."""
    *batch, _, heads, _ = arguments.query.shape
    for name, shape in (("mask", shape_of(arguments.mask)), ("bias", shape_of(arguments.bias))):
        if len(shape) == 3 and shape[0] == heads != 1 and heads in batch:
            raise ValueError(
                f"`{name}` has shape {shape}, and both the batch and the heads number {heads}. "
                f"Pass `{name}[:, None]` for one per sequence, or `{name}[None]` for one per head."
            )


def _scores_shape(query: Shape, key: Shape, value: Shape) -> Shape:
    if len(query) < 3:
        raise ValueError(f"`query` must have shape [..., length, heads, width], got {query}.")
    if len(key) != len(query) or (key[:-3], key[-1]) != (query[:-3], query[-1]):
        raise ValueError(
            f"`key` must have shape [..., length, heads, width], with the batch and the width of "
            f"`query`, {query}, got {key}."
        )
    if value[:-1] != key[:-1]:
        raise ValueError(
            f"`value` must have the shape of `key`, {key}, but for its width, got {value}."
        )
    if key[-2] == 0 or query[-2] % key[-2] != 0:
        raise ValueError(
            f"The heads of `key`, {key[-2]}, must divide those of `query`, {query[-2]}. The axes "
            "are [..., length, heads, width]: from PyTorch's layout, swap length and heads."
        )
    return *query[:-3], query[-2], query[-3], key[-3]


def _integers(name: str, value: Input, shape: Shape, target: str) -> Array:
    array = as_array(name, value)
    if not jnp.issubdtype(array.dtype, jnp.integer):
        raise TypeError(f"`{name}` must hold integers, got dtype {array.dtype}. Use astype(int).")
    check_broadcasts_to(name, array, shape, target)
    return array


def _check_lengths(name: str, lengths: Input | None, batch: Shape) -> Array | None:
    if lengths is None:
        return None
    array = _integers(name, lengths, batch, "the batch")
    if (known := concrete(array)) is not None and (known < 0).any():
        raise ValueError(f"`{name}` must be at least 0, got {known.min()}.")
    return array


def _check_segments(ids: Any, queries: Shape, keys: Shape) -> tuple[Array, Array] | None:
    if ids is None:
        return None
    if isinstance(ids, list) and all(isinstance(i, list) or not np.ndim(i) for i in ids):
        ids = jnp.asarray(ids)  # A list of numbers is no pair of arrays.
    if not isinstance(ids, tuple | list):
        if queries != keys:
            raise ValueError(
                f"There are {queries[-1]} queries and {keys[-1]} keys, so `segment_ids` must be a "
                "pair, with ids for each."
            )
        ids = ids, ids
    if len(ids) != 2:
        raise TypeError(
            f"`segment_ids` must be an array or a pair of arrays, got {len(ids)} items."
        )
    return _integers("segment_ids", ids[0], queries, "the queries"), _integers(
        "segment_ids", ids[1], keys, "the keys"
    )


def _check_window(window: Window, is_causal: bool) -> tuple[int | None, int | None]:
    sides = window if isinstance(window, Sequence) else (window, window)
    if len(sides) != 2:
        raise ValueError(
            f"`local_window_size` must be a number or a pair (left, right), got {window}."
        )
    left, right = (None if n is None else as_int("local_window_size", n) for n in sides)
    if left is not None and right is not None and left + right < 0:
        raise ValueError(
            f"`local_window_size` is {window}, which hides every key. For an open side, pass None."
        )
    left, right = (None if n is None else max(min(n, _FAR), -_FAR) for n in (left, right))
    return left, min(right or 0, 0) if is_causal else right


def _check_dropout(key: Input | None, dropout_rate: Input) -> Mask | None:
    rate, checked = as_scalar("dropout_rate", dropout_rate, UNIT_INTERVAL), None
    if key is not None or needs_key(False, rate):
        checked = as_key(key, "dropout_key", "dropout_rate=0")
    return None if concrete(rate) == 0 else Mask.of(checked, rate)


def as_operands(arguments: Arguments, statics: Statics) -> Operands:
    """Brings traced arguments into the rank and the dtypes that the passes take."""
    dtype = jnp.result_type(arguments.query, arguments.key, arguments.value)
    wide = working_dtype(dtype)
    *batch, queries, heads, width = arguments.query.shape
    keys, key_heads = arguments.key.shape[-3:-1]
    shape = (*batch, key_heads, heads // key_heads, queries, keys)

    def grouped(x: Array) -> Array:
        """Splits the axis of heads, in an array that broadcasts to `[..., N, T, S]`."""
        x = lax.expand_dims(x, range(len(shape) - 1 - x.ndim))
        return x.reshape(
            *x.shape[:-3], *((1, 1) if x.shape[-3] == 1 else shape[-4:-2]), *x.shape[-2:]
        )

    def valid(x: Array, domain: Domain) -> Array:
        return nan_unless(domain.contains(cast(x, wide)), wide)

    scale = (
        1 / jnp.sqrt(cast(jnp.asarray(width), wide))
        if arguments.scale is None
        else cast(arguments.scale, wide)
    )
    scale = grouped(scale * valid(scale, FINITE))
    softcap, sinks = jax.tree.map(lambda x: cast(x, wide), (arguments.softcap, arguments.sinks))
    if softcap is not None:
        softcap = grouped(softcap * valid(softcap, POSITIVE))
    inputs = AttentionInputs(
        cast(arguments.query, dtype).reshape(*batch, queries, *shape[-4:-2], width),
        cast(arguments.key, dtype)[..., None, :],
        cast(arguments.value, dtype)[..., None, :],
        scale,
        softcap,
        jax.tree.map(grouped, arguments.bias),
        None if sinks is None else grouped(sinks[:, None, None]),
    )
    rules = _rules(arguments, statics, (*batch, heads, queries, keys))
    dropout = arguments.dropout and _dropout(
        arguments.dropout,
        (queries, keys) if statics.broadcast_dropout else (*batch, heads, queries, keys),
        wide,
    )
    return Operands(inputs, *jax.tree.map(grouped, (rules, dropout)))


def _rules(arguments: Arguments, statics: Statics, shape: Shape) -> Rules:
    def per_sequence(x: Array) -> Array:
        return lax.expand_dims(cast(x, np.int32), [*range(len(shape) - 3 - x.ndim), -3, -2, -1])

    positions = queries = numbers_along(shape, -2)
    if arguments.query_offset is not None:
        positions += per_sequence(arguments.query_offset)
    left, right = statics.left, statics.right
    rules = Rules(
        None if left is None else positions - left,
        None if right is None else positions + right,
        arguments.mask,
    )
    if (lengths := arguments.query_seq_lengths) is not None:
        rules = rules._replace(query_exists=queries < per_sequence(lengths))
    if (lengths := arguments.key_value_seq_lengths) is not None:
        rules = rules._replace(key_exists=numbers_along(shape, -1) < per_sequence(lengths))
    if arguments.segment_ids is not None:
        ids = jax.tree.map(jnp.atleast_1d, arguments.segment_ids)
        rules = rules._replace(
            query_segments=ids[0][..., None, :, None], key_segments=ids[1][..., None, None, :]
        )
    return rules


def _dropout(mask: Mask, shape: Shape, wide: np.dtype) -> Dropout:
    key, (_, keep) = mask.key, mask.probabilities()
    gain = cast(mask.reciprocal(keep), wide)
    if key is None:
        return Dropout(keep, gain, kept=keep > 0)
    if not draws_in_parts(jax.random.key_impl(key), shape):
        return Dropout(keep, gain, kept=bernoulli(key, keep, shape, None, "jax"))
    return Dropout(
        keep, gain, tuple(jax.random.key_data(key)), flat_indices(shape, row_starts=True)
    )
