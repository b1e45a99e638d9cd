"""Attention's two passes on cuDNN: preparing the kernel's inputs, and correcting its results."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._attention.cudnn import kernel
from jaxops._attention.cudnn.kernel import SHRINK, KernelInputs
from jaxops._attention.operands import (
    Attended,
    AttentionInputs,
    CudnnCall,
    Method,
    Operands,
    Rules,
    like_query,
    numbers_along,
)
from jaxops._base.arrays import at_least, cast, only_where, resized, row_peak, slope_only
from jaxops._base.trees import all_present
from jaxops._base.types import Shape

_ABOVE_ANY_SCORE = 2.0**30
_LARGE_BIAS = 2.0**10
_ABSORBING_BIAS = 2.0**26  # In float32, a score of ordinary size adds nothing to it.


class Rows(NamedTuple):
    """What the kernel does not know about each query."""

    sees: Array | None  # None if all see a key.
    shift: Array | float  # It was subtracted from the bias.

    def absorbed(self, dtype: np.dtype) -> Array | None:
        """Marks the queries whose scores are lost in the bias, as under -1e9 on every key."""
        if not isinstance(self.shift, Array) or float(jnp.finfo(dtype).max) < _ABSORBING_BIAS:
            return None
        return like_query(jnp.abs(self.shift) > _ABSORBING_BIAS)


def rules_for_mask(operands: Operands, call: CudnnCall) -> Rules:
    """Returns the rules that the kernel does not apply by itself."""
    rules = operands.rules
    if operands.dropout is None:
        rules = rules._replace(query_exists=None, key_exists=None)
    first = rules.first if call.window is None else None
    return rules._replace(first=first, last=None if call.is_causal else rules.last)


def padded_lengths(queries: int, keys: int, is_causal: bool) -> tuple[int, int]:
    """Returns the lengths that the kernel gets. JAX refuses an odd one under a gradient.

    If the keys fill exactly half of their last block of 128, the backward kernel scores the other
    half as 0. A logsumexp under -88.7 then makes the query's gradient NaN (pytorch#196678).
    """
    keys += keys % 2
    keys += 64 * (keys % 128 == 64)
    return keys if is_causal else queries + queries % 2, keys


def _dense(x: Array, scores: Shape) -> Array:
    """Expands `x` as far as the kernel needs."""
    parts = (slice(None, -4), slice(-4, -2))
    lanes = (n for at in parts for n in (x.shape if math.prod(x.shape[at]) == 1 else scores)[at])
    return jnp.broadcast_to(x, (*lanes, *scores[-2:]))


def _hidden_bias(dtype: np.dtype) -> float:
    """Returns the bias with which JAX hides a key. The kernel fails on a much lower one."""
    return -(2.0**15) if dtype == np.float16 else -(2.0**41)


def _lengths(operands: Operands) -> tuple[Array, Array]:
    """Counts the queries and the keys that exist, in arrays of the scores' rank."""
    rules, shape = operands.rules, operands.inputs.scores_shape
    queries, keys = (
        jnp.full((1,) * len(shape), shape[axis], np.int32)
        if exists is None
        else jnp.sum(exists, axis, np.int32, keepdims=True)
        for exists, axis in ((rules.query_exists, -2), (rules.key_exists, -1))
    )
    return queries, keys


def _rows_and_bias(operands: Operands, has_mask: bool) -> tuple[Rows, Array | None]:
    """Finds which queries see a key. The bias takes in every rule, and is `-inf` where hidden."""
    rules, bias = operands.rules, operands.inputs.bias
    allowed = rules.allow(numbers_along(operands.inputs.scores_shape, -1))
    if bias is not None:
        bias = only_where(cast(bias, np.float32), allowed, -jnp.inf)
        peak = row_peak(bias, (-1,))
        sees = peak != -jnp.inf
        # The kernel keeps one logsumexp, from which a large peak would round the sum away.
        shift = jnp.where(sees & (jnp.abs(peak) > _LARGE_BIAS), peak, 0)
        return Rows(sees, shift), bias - shift
    if has_mask:
        return Rows(jnp.any(jnp.asarray(allowed), -1, keepdims=True), 0), None
    if rules.key_exists is None:
        return Rows(rules.query_exists, 0), None
    first = 0 if rules.first is None else jnp.maximum(rules.first, 0)
    return Rows(all_present(rules.query_exists, first < _lengths(operands)[1]), 0), None


def _with_dropout(inputs: KernelInputs, kept: Array, gain: Array) -> KernelInputs:
    """Gives every key twice: with its value where it is kept, and with 0 where it is dropped.

    Each key is then seen once, so the softmax is unchanged.
    """
    query, key, value, bias, mask, _ = inputs
    key = jnp.concatenate([key, key], -4)
    value = jnp.concatenate([value * gain, jnp.zeros_like(value * gain)], -4)
    if bias is not None:
        bias = jnp.concatenate([jnp.where(seen, bias, -jnp.inf) for seen in (kept, ~kept)], -1)
        return KernelInputs(query, key, value, bias)
    mask = jnp.concatenate([all_present(mask, seen) for seen in (kept, ~kept)], -1)
    return KernelInputs(query, key, value, mask=mask)


def arranged(operands: Operands, call: CudnnCall) -> tuple[KernelInputs, Rows]:
    """Returns the kernel's inputs, with the floats in float32. They are linear in the operands."""
    rules, dropout, shape = operands.rules, operands.dropout, operands.inputs.scores_shape
    keys = numbers_along(shape, -1)
    mask = rules_for_mask(operands, call).allow(keys)
    rows, bias = _rows_and_bias(operands, mask is not None)
    query, key, value = (cast(x, np.float32) for x in operands.without_padding().inputs[:3])
    if (absorbed := rows.absorbed(call.dtype)) is not None:  # The scores keep their gradient.
        query = jnp.where(absorbed, lax.stop_gradient(query) * SHRINK + slope_only(query), query)
    inputs = KernelInputs(query, key, value, bias, mask if bias is None else None)
    if dropout is not None:
        kept = dropout(keys)
        kept = jnp.broadcast_to(kept, (*kept.shape[:-2], *shape[-2:]))
        inputs, shape = _with_dropout(inputs, kept, dropout.gain), (*shape[:-1], 2 * shape[-1])

    rows_given, keys_given = padded_lengths(shape[-2], shape[-1], call.is_causal)

    def padded(x: Array | None, fill: float) -> Array | None:
        if x is None:
            return None
        return resized(resized(_dense(x, shape), rows_given, -2, fill), keys_given, -1, fill)

    hidden = _hidden_bias(call.dtype)
    bias = padded(None if inputs.bias is None else at_least(inputs.bias, hidden), hidden)
    mask, lengths = padded(inputs.mask, False), None
    shows_padding = keys_given > shape[-1] and bias is None and mask is None and not call.is_causal
    has_lengths = rules.query_exists is not None or rules.key_exists is not None
    if dropout is None and (has_lengths or shows_padding):
        each = [jnp.broadcast_to(n[..., 0, 0, 0, 0], shape[:-4]) for n in _lengths(operands)]
        lengths = jnp.maximum(jnp.stack(each, -1), 1)  # The kernel gives NaN for a length of 0.
    key, value = (resized(x, keys_given, -4) for x in (inputs.key, inputs.value))
    return KernelInputs(
        resized(inputs.query, rows_given, -4), key, value, bias, mask, lengths
    ), rows


def _narrowed(inputs: KernelInputs, dtype: np.dtype) -> KernelInputs:
    return jax.tree.map(lambda x: cast(x, dtype) if x.dtype == np.float32 else x, inputs)


def forward(operands: Operands, method: Method) -> Attended:
    call = method.cudnn
    assert call is not None
    inputs, (sees, shift) = arranged(operands, call)
    result, logsumexp = kernel.forward(call, _narrowed(inputs, call.dtype))
    queries = operands.inputs.scores_shape[-2]
    result, logsumexp = result[..., :queries, :, :, :], logsumexp[..., :queries, :]
    peak, total = logsumexp, jnp.ones_like(logsumexp)
    if inputs.bias is not None:
        # The total makes up for this sum's rounding, which XLA would skip for a constant shift.
        peak = lax.optimization_barrier(logsumexp + shift)
        total = jnp.exp(logsumexp - (peak - shift))
    result = only_where(result, jax.tree.map(like_query, sees), 0)
    return Attended(
        cast(result, np.float32), only_where(peak, sees, -jnp.inf), only_where(total, sees, 0)
    )


def backward(
    operands: Operands,
    attended: Attended,
    cotangents: tuple[Array, Array | None],
    wanted: AttentionInputs,
    method: Method,
) -> AttentionInputs:
    call, given = method.cudnn, operands.inputs
    assert call is not None
    names = ("query", "key", "value", "bias")[: 3 + bool(wanted.bias)]

    def arrange(*floats: Array) -> tuple[Array | None, ...]:
        inputs = given._replace(**dict(zip(names, floats, strict=True)))
        return arranged(operands._replace(inputs=inputs), call)[0][: len(names)]

    floats = (cast(getattr(given, name), np.float32) for name in names)
    _, pull = jax.vjp(arrange, *floats)
    inputs, rows = arranged(operands, call)
    sees = None if rows.sees is None else attended.total != 0
    g = only_where(cast(cotangents[0], call.dtype), jax.tree.map(like_query, sees), 0)
    logsumexp = (attended.peak - rows.shift) + jnp.log(attended.total)
    length, shrunk = inputs.query.shape[-4], rows.absorbed(call.dtype) if wanted.key else None
    shrunk = None if shrunk is None else jnp.broadcast_to(shrunk, (*given.query.shape[:-1], 1))
    gradients = kernel.backward(
        call,
        _narrowed(inputs, call.dtype),
        resized(cast(attended.result, call.dtype), length, -4),
        resized(only_where(logsumexp, sees, _ABOVE_ANY_SCORE), length, -2, _ABOVE_ANY_SCORE),
        resized(g, length, -4),
        jax.tree.map(lambda flags: resized(flags, length, -4), shrunk),
        len(names),
    )
    found = zip(names, pull(tuple(gradients)), strict=True)
    nothing = AttentionInputs(None, None, None, None)
    return nothing._replace(**{name: d for name, d in found if getattr(wanted, name)})
