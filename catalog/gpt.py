"""The GPT of the tests and the benchmarks, in Linen and in NNX.

Each function takes the namespace that a user would import: Flax's or ours.
"""

import functools
from typing import NamedTuple

import jax.numpy as jnp


class Config(NamedTuple):
    """The defaults are GPT-2's, but for twice its depth."""

    layers: int = 24
    width: int = 768
    heads: int = 12
    words: int = 50257
    rate: float = 0.1
    use_bias: bool = True


def linen_blocks(nn, config, dtype, x, attend=None):
    """Applies the causal blocks and the last norm, inside a compact module.

    With `attend(query, key, value)`, attention is written by hand, and not by Flax's module.
    """
    options = {"use_bias": config.use_bias, "dtype": dtype}
    dense, norm = (functools.partial(m, **options) for m in (nn.DenseGeneral, nn.LayerNorm))
    dropout = functools.partial(nn.Dropout, config.rate, deterministic=False)
    mask = nn.make_causal_mask(x[..., 0]) if attend is None else None

    def attention(x):
        if attend is None:
            return nn.MultiHeadAttention(config.heads, **options)(x, mask=mask)
        qkv = (dense((config.heads, config.width // config.heads))(x) for _ in range(3))
        return dense(config.width, (-2, -1))(attend(*qkv))

    for _ in range(config.layers):
        x += dropout()(attention(norm()(x)))
        x += dropout()(dense(config.width)(nn.gelu(dense(4 * config.width)(norm()(x)))))
    return norm()(x)


def in_linen(nn, config, dtype):
    class GPT(nn.Module):
        @nn.compact
        def __call__(self, tokens):
            embed = nn.Embed(config.words, config.width, dtype=dtype)
            return embed.attend(linen_blocks(nn, config, dtype, embed(tokens)))

    return GPT()


def nnx_blocks(nnx, config, rngs, dtype=jnp.float32):
    """Returns the causal blocks and the last norm. Call that with `x` and the dropout's `rngs`."""
    width, options = config.width, {"use_bias": config.use_bias, "dtype": dtype, "rngs": rngs}

    class Block(nnx.Module):
        def __init__(self):
            self.norms = nnx.List([nnx.LayerNorm(width, **options) for _ in range(2)])
            self.attention = nnx.MultiHeadAttention(config.heads, width, decode=False, **options)
            self.up = nnx.Linear(width, 4 * width, **options)
            self.down = nnx.Linear(4 * width, width, **options)
            self.dropout = nnx.Dropout(config.rate)

        def __call__(self, x, mask, rngs):
            x += self.dropout(self.attention(self.norms[0](x), mask=mask), rngs=rngs)
            return x + self.dropout(self.down(nnx.gelu(self.up(self.norms[1](x)))), rngs=rngs)

    class Blocks(nnx.Module):
        def __init__(self):
            self.blocks = nnx.List([Block() for _ in range(config.layers)])
            self.norm = nnx.LayerNorm(width, **options)

        def __call__(self, x, rngs):
            mask = nnx.make_causal_mask(x[..., 0])
            for block in self.blocks:
                x = block(x, mask, rngs)
            return self.norm(x)

    return Blocks()


def in_nnx(nnx, config, dtype):
    class GPT(nnx.Module):
        def __init__(self, rngs):
            self.embed = nnx.Embed(config.words, config.width, dtype=dtype, rngs=rngs)
            self.blocks = nnx_blocks(nnx, config, rngs, dtype)

        def __call__(self, tokens, rngs):
            return self.embed.attend(self.blocks(self.embed(tokens), rngs))

    return GPT(nnx.Rngs(0))
