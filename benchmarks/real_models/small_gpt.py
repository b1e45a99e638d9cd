"""A small GPT, whose attention and loss are written by hand, with a float32 head."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

import jaxops
from benchmarks.real_models.racing import race
from catalog import samples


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
    def build(nn, ported):
        def attention(x):
            heads = sizes.heads, sizes.width // sizes.heads
            q, k, v = (nn.DenseGeneral(heads, use_bias=False, dtype=dtype)(x) for _ in range(3))
            if ported:
                attended = jaxops.dot_product_attention(q, k, v, is_causal=True)
            else:
                attended = _attention_as_written(q, k, v)
            return nn.DenseGeneral(sizes.width, (-2, -1), use_bias=False, dtype=dtype)(attended)

        def mlp(x):
            h = nn.gelu(nn.Dense(4 * sizes.width, use_bias=False, dtype=dtype)(x))
            return nn.Dense(sizes.width, use_bias=False, dtype=dtype)(h)

        class GPT(nn.Module):
            @nn.compact
            def __call__(self, tokens, labels):
                embed = nn.Embed(sizes.words, sizes.width)
                x = embed(tokens) + nn.Embed(sizes.length, sizes.width)(jnp.arange(sizes.length))
                for _ in range(sizes.layers):
                    x += attention(nn.LayerNorm(use_bias=False, dtype=dtype)(x))
                    x += mlp(nn.LayerNorm(use_bias=False, dtype=dtype)(x))
                x = nn.LayerNorm(use_bias=False, dtype=dtype)(x).astype(jnp.float32)
                if ported:
                    return jaxops.linear_cross_entropy(x, embed.embedding, labels, transposed=True)
                logits = embed.attend(x)
                return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

        return GPT()

    tokens = samples.labels((sizes.batch, sizes.length), sizes.words)
    return race("small GPT", build, [tokens, tokens._replace(seed=1)])
