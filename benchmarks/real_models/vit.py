"""ViT-B/16 with its class token. It uses Flax's attention, so its import is its port."""

from typing import NamedTuple

import jax.numpy as jnp
import optax

from benchmarks.real_models.racing import race
from catalog import samples
from catalog.samples import Sample


class Sizes(NamedTuple):
    batch: int = 128
    patches: int = 196
    width: int = 768
    heads: int = 12
    layers: int = 2


ON_A_CPU = Sizes(batch=4)
TINY = Sizes(2, 4, 16, 2, 1)


def work(sizes, dtype):
    def build(nn, _):
        class ViT(nn.Module):
            @nn.compact
            def __call__(self, patches, labels):
                x = nn.Dense(sizes.width, dtype=dtype)(patches)
                token = self.param("class_token", nn.initializers.zeros, (1, 1, sizes.width))
                x = jnp.concatenate([jnp.tile(token, (len(x), 1, 1)).astype(dtype), x], 1)
                x += self.param("positions", nn.initializers.zeros, x.shape[1:]).astype(dtype)
                for _ in range(sizes.layers):
                    attention = nn.MultiHeadDotProductAttention(sizes.heads, dtype=dtype)
                    x += attention(nn.LayerNorm(dtype=dtype)(x))
                    h = nn.Dense(4 * sizes.width, dtype=dtype)(nn.LayerNorm(dtype=dtype)(x))
                    x += nn.Dense(sizes.width, dtype=dtype)(nn.gelu(h))
                logits = nn.Dense(1000)(nn.LayerNorm(dtype=dtype)(x)[:, 0])
                return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

        return ViT()

    patches = Sample((sizes.batch, sizes.patches, 16 * 16 * 3), dtype)
    return race("ViT", build, [patches, samples.labels((sizes.batch,), 1000)], has_port=False)
