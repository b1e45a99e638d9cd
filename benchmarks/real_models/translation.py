"""An encoder and a decoder with dropout everywhere, label smoothing and a float32 head."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

import jaxops
from benchmarks.real_models.racing import race
from catalog import samples

RATE, SMOOTHING = 0.1, 0.1


class Sizes(NamedTuple):
    batch: int = 32
    length: int = 256
    width: int = 1024
    heads: int = 16
    words: int = 32000
    layers: int = 2


ON_A_CPU = Sizes(batch=4, width=256, heads=4)
TINY = Sizes(2, 6, 16, 2, 50, 1)


def _loss_as_written(logits, targets):
    """It spreads the smoothing over the other classes."""
    words, weights = logits.shape[-1], jnp.where(targets > 0, 1.0, 0.0)
    soft = jnp.where(jax.nn.one_hot(targets, words), 1 - SMOOTHING, SMOOTHING / (words - 1))
    return -(weights * jnp.sum(soft * jax.nn.log_softmax(logits), -1)).sum() / weights.sum()


def work(sizes, dtype):
    def build(nn, ported):
        def dropped(x):
            return nn.Dropout(RATE, deterministic=False)(x)

        def attended(x, mask, memory=None):
            attention = nn.MultiHeadDotProductAttention(
                sizes.heads, dtype=dtype, use_bias=False, dropout_rate=RATE, deterministic=False
            )
            return x + dropped(attention(nn.LayerNorm(dtype=dtype)(x), memory, mask=mask))

        def mixed(x):
            h = nn.relu(nn.Dense(4 * sizes.width, dtype=dtype)(nn.LayerNorm(dtype=dtype)(x)))
            return x + dropped(nn.Dense(sizes.width, dtype=dtype)(dropped(h)))

        class Transformer(nn.Module):
            @nn.compact
            def __call__(self, sources, targets):
                embed = nn.Embed(sizes.words, sizes.width)
                shifted = jnp.pad(targets, [(0, 0), (1, 0)])[:, :-1]
                memory, x = (dropped(embed(ids)).astype(dtype) for ids in (sources, shifted))
                among_sources = nn.make_attention_mask(sources > 0, sources > 0)
                across = nn.make_attention_mask(targets > 0, sources > 0)
                among_targets = nn.make_attention_mask(targets > 0, targets > 0)
                among_targets = nn.combine_masks(among_targets, nn.make_causal_mask(targets))
                for _ in range(sizes.layers):
                    memory = mixed(attended(memory, among_sources))
                memory = nn.LayerNorm(dtype=dtype)(memory)
                for _ in range(sizes.layers):
                    x = mixed(attended(attended(x, among_targets), across, memory))
                x = nn.LayerNorm(dtype=dtype)(x).astype(jnp.float32)
                if not ported:
                    return _loss_as_written(embed.attend(x) / sizes.width**0.5, targets)
                return jaxops.linear_cross_entropy(
                    x / sizes.width**0.5,
                    embed.embedding,
                    targets,
                    transposed=True,
                    ignore_index=0,
                    label_smoothing=SMOOTHING * sizes.words / (sizes.words - 1),
                )

        return Transformer()

    tokens = samples.labels((sizes.batch, sizes.length), sizes.words)
    return race("translation", build, [tokens, tokens._replace(seed=1)])
