"""Gemma 3 270M with float32 parameters. Its first layer has a window, and its second none."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

import jaxops
from benchmarks.llama import rotated
from benchmarks.real_models.racing import race
from catalog import samples


class Sizes(NamedTuple):
    batch: int = 4
    length: int = 1024
    width: int = 640
    heads: int = 4
    head_width: int = 256
    inner: int = 2048
    words: int = 262144
    windows: tuple = (512, None)


ON_A_CPU = Sizes(batch=1, words=32768)
TINY = Sizes(2, 6, 16, 2, 8, 24, 50, (3, None))


def _attention_as_written(q, k, v, window):
    back = jnp.arange(q.shape[1])[:, None] - jnp.arange(k.shape[1])
    mask = (back >= 0) & (back < (window or k.shape[1]))
    scores = jnp.einsum("btnh,bsh->btns", q * q.shape[-1] ** -0.5, k[:, :, 0])
    weights = jax.nn.softmax(jnp.where(mask[:, None], scores, -2.3819763e38))
    return jnp.einsum("btns,bsh->btnh", weights.astype(v.dtype), v[:, :, 0])


def work(sizes, dtype):
    def build(nn, ported):
        class RMSNorm(nn.Module):
            @nn.compact
            def __call__(self, x):
                scale = self.param("scale", nn.initializers.zeros, x.shape[-1:])
                mean_square = jnp.mean(jnp.square(x), -1, keepdims=True)
                return x * jax.lax.rsqrt(mean_square + 1e-6) * (1 + scale).astype(x.dtype)

        def dense(x, features, axis=-1):
            return nn.DenseGeneral(features, axis, use_bias=False, dtype=dtype)(x)

        def attention(x, window):
            q, k, v = (dense(x, (heads, sizes.head_width)) for heads in (sizes.heads, 1, 1))
            q, k = rotated(RMSNorm()(q)), rotated(RMSNorm()(k))
            if ported:
                sides = window and window - 1, 0
                attended = jaxops.dot_product_attention(q, k, v, local_window_size=sides)
            else:
                attended = _attention_as_written(q, k, v, window)
            return dense(attended, sizes.width, (-2, -1))

        def mlp(x):
            return dense(nn.gelu(dense(x, sizes.inner)) * dense(x, sizes.inner), sizes.width)

        class Gemma(nn.Module):
            @nn.compact
            def __call__(self, tokens, labels):
                table = self.param("table", nn.initializers.zeros, (sizes.words, sizes.width))
                x = (table[tokens] * sizes.width**0.5).astype(dtype)
                for window in sizes.windows:
                    x += RMSNorm()(attention(RMSNorm()(x), window))
                    x += RMSNorm()(mlp(RMSNorm()(x)))
                x = RMSNorm()(x)
                if ported:
                    return jaxops.linear_cross_entropy(
                        x, table, labels, transposed=True, dtype=dtype
                    )
                logits = (x @ table.astype(dtype).T).astype(jnp.float32)
                return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

        return Gemma()

    tokens = samples.labels((sizes.batch, sizes.length), sizes.words)
    return race("Gemma 3 270M", build, [tokens, tokens._replace(seed=1)])
