"""A small GPT, whose attention and loss are written by hand, with a float32 head."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

import jaxops
from benchmarks.real_models.racing import race
from catalog import gpt, samples


class Sizes(NamedTuple):
    batch: int = 32
    length: int = 512
    width: int = 512
    heads: int = 8
    words: int = 32101
    layers: int = 2


ON_A_CPU = Sizes(batch=2)
TINY = Sizes(2, 6, 16, 2, 51, 1)


def _attention_as_written(q, k, v):
    scores = jnp.einsum("bqhd,bkhd->bhqk", q / q.shape[-1] ** 0.5, k).astype(jnp.float32)
    scores = jnp.where(jnp.tri(q.shape[1], dtype=bool), scores, jnp.finfo(jnp.float32).min)
    return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores).astype(v.dtype), v)


def work(sizes, dtype):
    config = gpt.Config(sizes.layers, sizes.width, sizes.heads, sizes.words, 0.0, use_bias=False)

    def build(nn, ported):
        ours = functools.partial(jaxops.dot_product_attention, is_causal=True)
        attend = ours if ported else _attention_as_written

        class GPT(nn.Module):
            @nn.compact
            def __call__(self, tokens, labels):
                embed = nn.Embed(sizes.words, sizes.width)
                x = embed(tokens) + nn.Embed(sizes.length, sizes.width)(jnp.arange(sizes.length))
                x = gpt.linen_blocks(nn, config, dtype, x, attend).astype(jnp.float32)
                if ported:
                    return jaxops.linear_cross_entropy(x, embed.embedding, labels, transposed=True)
                logits = embed.attend(x)
                return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

        return GPT()

    tokens = samples.labels((sizes.batch, sizes.length), sizes.words)
    return race("small GPT", build, [tokens, tokens._replace(seed=1)])
