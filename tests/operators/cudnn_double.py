"""Stands for `jax.nn.dot_product_attention` on cuDNN, with the kernel's known limits and faults."""

import jax
import jax.numpy as jnp

HIDDEN = {"bfloat16": -(2.0**41), "float16": -(2.0**15)}


def double(
    query,
    key,
    value,
    bias,
    mask,
    *,
    scale,
    is_causal,
    query_seq_lengths,
    key_value_seq_lengths,
    local_window_size,
    implementation,
):
    """It saves its result and a float32 logsumexp. What the kernel leaves open is NaN."""
    (batch, queries, heads, _), keys = query.shape, key.shape[1]
    assert implementation == "cudnn"
    assert queries % 2 == keys % 2 == 0
    assert bias is None or (mask is None and bias.dtype == query.dtype)
    assert local_window_size is None or (is_causal and local_window_size[1] == 0)
    if mask is not None:
        bias = jnp.where(mask, 0, HIDDEN[query.dtype.name]).astype(query.dtype)
    if bias is not None:
        assert bias.shape in [(b, n, queries, keys) for b in (1, batch) for n in (1, heads)]
    i, j = jnp.arange(queries)[:, None], jnp.arange(keys)
    lengths = query_seq_lengths, key_value_seq_lengths

    def repeated(x):
        return jnp.repeat(jnp.float32(x), heads // x.shape[2], 2)

    def scores(q, k, bias, lengths):
        z = scale * jnp.einsum("btnh,bsnh->bnts", jnp.float32(q), repeated(k))
        if bias is not None:
            z += jnp.where(jnp.float32(bias) < -(2.0**50), jnp.nan, jnp.float32(bias))
        visible = (j <= i) | (not is_causal)
        if local_window_size is not None:
            visible &= j >= i - local_window_size[0]
        if lengths[0] is not None:
            its_queries, its_keys = (n[:, None, None, None] for n in lengths)
            z = jnp.where(its_queries * its_keys == 0, jnp.nan, z)
            visible &= ((i < its_queries) & (j < its_keys)) | (its_queries * its_keys == 0)
        return jnp.where(visible, z, -jnp.inf)

    def mix(p, v):
        return jnp.einsum("bnts,bsnh->btnh", p, repeated(v))

    def spoiled_beyond(x, length):
        if length is None:
            return x
        return jnp.where((jnp.arange(x.shape[1]) < length[:, None])[..., None, None], x, jnp.nan)

    def forward(q, k, v, bias, lengths):
        logsumexp = jax.nn.logsumexp(z := scores(q, k, bias, lengths), -1)
        y = mix(jnp.exp(z - logsumexp[..., None]), v).astype(q.dtype)
        return y, (q, k, v, bias, lengths, logsumexp, y)

    def backward(saved, g):
        q, k, v, bias, lengths, logsumexp, y = saved
        z, pull_scores = jax.vjp(lambda q, k, bias: scores(q, k, bias, lengths), q, k, bias)
        p, g = jnp.exp(z - logsumexp[..., None]), jnp.float32(g)
        d_p, d_v = jax.vjp(mix, p, v)[1](g)
        d_q, d_k, d_bias = pull_scores(p * (d_p - jnp.einsum("btnh,btnh->bnt", g, y)[..., None]))
        if keys % 128 == 64:  # The rest of the block is keys of 0, whose weights may overflow.
            d_q += 0 * jnp.exp(-logsumexp).mT[..., None].astype(q.dtype)
        return *map(spoiled_beyond, (d_q, d_k, d_v), (*lengths, lengths[1])), d_bias, None

    attend = jax.custom_vjp(lambda *operands: forward(*operands)[0])
    attend.defvjp(forward, backward)
    return attend(query, key, value, bias, lengths)
