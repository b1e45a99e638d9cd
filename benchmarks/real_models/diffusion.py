"""Stable Diffusion's outer level: a residual block, then self- and cross-attention by hand."""

from typing import NamedTuple

import jax.numpy as jnp

import jaxops
from benchmarks.real_models.racing import race
from catalog.samples import Sample


class Sizes(NamedTuple):
    batch: int = 4
    edge: int = 64
    width: int = 320
    heads: int = 8
    groups: int = 32
    text: tuple = (77, 768)


ON_A_CPU = Sizes(batch=2, edge=32)
TINY = Sizes(2, 3, 16, 2, 4, (5, 8))


def work(sizes, dtype):
    def build(nn, ported):
        def dense(x, features=sizes.width, **options):
            return nn.Dense(features, dtype=dtype, **options)(x)

        def normalized(x):
            return nn.GroupNorm(sizes.groups, epsilon=1e-5, dtype=dtype)(x)

        def convolved(x):
            return nn.Conv(sizes.width, (3, 3), dtype=dtype)(nn.swish(normalized(x)))

        def attention(x, context):
            q, k, v = (dense(a, use_bias=False) for a in (x, context, context))
            q, k, v = (a.reshape(*a.shape[:2], sizes.heads, -1) for a in (q, k, v))
            if ported:
                return dense(jaxops.dot_product_attention(q, k, v).reshape(x.shape))
            weights = nn.softmax(jnp.einsum("bind,bjnd->bnij", q, k) * q.shape[-1] ** -0.5)
            return dense(jnp.einsum("bnij,bjnd->bind", weights, v).reshape(x.shape))

        class Level(nn.Module):
            @nn.compact
            def __call__(self, image, text, noise):
                image += convolved(convolved(image))
                x = dense(normalized(image)).reshape(len(image), -1, sizes.width)
                h = nn.LayerNorm(dtype=dtype)(x)
                x += attention(h, h)
                x += attention(nn.LayerNorm(dtype=dtype)(x), text)
                up, gate = jnp.split(dense(nn.LayerNorm(dtype=dtype)(x), 8 * sizes.width), 2, -1)
                x += dense(up * nn.gelu(gate))
                image += dense(x.reshape(image.shape))
                return jnp.mean(jnp.square(image.astype(jnp.float32) - noise))

        return Level()

    image = Sample((sizes.batch, sizes.edge, sizes.edge, sizes.width), dtype)
    return race("diffusion block", build, [image, Sample((sizes.batch, *sizes.text), dtype), image])
