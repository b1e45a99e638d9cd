"""Attention's definition, on all scores at once. With `xp=jax.numpy`, JAX can differentiate it."""

import jax
import numpy as np


def visible(
    shape,
    mask=None,
    is_causal=False,
    query_seq_lengths=None,
    key_value_seq_lengths=None,
    local_window_size=None,
    query_offset=0,
    segment_ids=None,
):
    def per_sequence(x):
        return np.asarray(x)[..., None, None, None]

    i, j = np.arange(shape[-2])[:, None], np.arange(shape[-1])
    p, seen = i + per_sequence(query_offset), np.ones(shape, bool)
    window = local_window_size
    left, right = window if isinstance(window, tuple) else (window, window)
    seen &= True if mask is None else mask
    seen &= j <= p if is_causal else True
    seen &= True if left is None else p - left <= j
    seen &= True if right is None else j <= p + right
    seen &= True if query_seq_lengths is None else i < per_sequence(query_seq_lengths)
    seen &= True if key_value_seq_lengths is None else j < per_sequence(key_value_seq_lengths)
    if segment_ids is not None:
        a, b = segment_ids if isinstance(segment_ids, tuple) else (segment_ids,) * 2
        seen &= a[..., None, :, None] == b[..., None, None, :]
    return seen


def dot_product_attention(
    query,
    key,
    value,
    bias=0.0,
    scale=None,
    softcap=None,
    sinks=None,
    dropout_key=None,
    dropout_rate=0.0,
    broadcast_dropout=False,
    return_logsumexp=False,
    kept=None,
    xp=np,
    **rules,
):
    """`kept` is dropout's mask, if it was drawn under other settings than are now in force."""
    key, value = (xp.repeat(x, query.shape[-2] // x.shape[-2], -2) for x in (key, value))
    z = xp.einsum("...tnh,...snh->...nts", query, key) * (
        query.shape[-1] ** -0.5 if scale is None else scale
    )
    z = (z if softcap is None else softcap * xp.tanh(z / softcap)) + bias
    z = xp.where(visible(z.shape, **rules), z, -np.inf)
    sink = xp.broadcast_to(-np.inf if sinks is None else sinks[:, None, None], (*z.shape[:-1], 1))
    peak = xp.maximum(z.max(-1, keepdims=True), sink)
    is_blind = peak == -np.inf
    peak = xp.where(is_blind, 0, peak)
    peak = peak if xp is np else jax.lax.stop_gradient(peak)  # Its slope needs an exact match.
    total = xp.exp(z - peak).sum(-1, keepdims=True) + xp.exp(sink - peak) + is_blind
    p = xp.exp(z - peak) / total
    if dropout_key is not None:
        kept = (
            dropout_mask(dropout_key, dropout_rate, z.shape, broadcast_dropout)
            if kept is None
            else kept
        )
        p = p * kept / (1 - dropout_rate)
    result = xp.einsum("...nts,...snv->...tnv", p, value)
    logsumexp = xp.where(is_blind, -np.inf, peak + xp.log(total))[..., 0].swapaxes(-1, -2)
    return (result, logsumexp) if return_logsumexp else result


def dropout_mask(key, rate, shape, broadcast):
    return np.asarray(jax.random.bernoulli(key, 1.0 - rate, shape[-2:] if broadcast else shape))
