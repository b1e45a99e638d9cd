"""Softmax between two matrix products, where XLA may fuse all three."""

import jax.numpy as jnp

from benchmarks.measuring import in_jax
from benchmarks.operators import ENTRIES, normal


def attention(causal, dtype, gradient, batch=2, heads=8, length=1024, width=64):
    def contender(softmax):
        def attend(q, k, v):
            scores = q @ k.mT * width**-0.5
            if causal:
                scores = jnp.where(jnp.tri(length, dtype=bool), scores, -jnp.inf)
            return softmax(scores) @ v

        inputs = [normal((batch, heads, length, width), dtype, seed, 1.0) for seed in range(3)]
        return in_jax(attend, inputs, [], gradient)

    entry = ENTRIES["softmax"]
    return {"jaxops": contender(entry.ours), "stock": contender(entry.stock)}
