"""Larger programs, where fusion decides. Each model is written once, for both sides."""

import functools

import jax
import jax.numpy as jnp

from benchmarks.work import Work
from catalog import samples
from catalog.operators import BY_NAME
from catalog.samples import Sample


def _work(name, function, labels, inputs, constants, gradient=True):
    """`function` first takes the operators with these `labels`."""
    rows = [BY_NAME[label] for label in labels]
    ours = functools.partial(function, *(row.ours for row in rows))
    forms = [row.peers.baselines for row in rows]
    baselines = {
        baseline: functools.partial(function, *(f.get(baseline, f["stock"]) for f in forms))
        for baseline in max(forms, key=len)
    }
    return Work({name: ours}, baselines, inputs, constants, gradient)


def attention(mask, dtype, mode, batch=2, heads=8, length=1024, width=64):
    def attend(softmax, q, k, v):
        scores = q @ k.mT * width**-0.5
        if mask == "causal":
            scores = jnp.where(jnp.tri(length, dtype=bool), scores, -jnp.inf)
        return softmax(scores) @ v

    inputs = [Sample((batch, heads, length, width), dtype, 1.0, seed) for seed in range(3)]
    return _work(
        f"attention {mask} {dtype} {mode}", attend, ["softmax"], inputs, [], mode == "gradient"
    )


def mlp(activation, regularized=True, batch=8192, width=128, layers=6):
    def loss(activate, dropout, weights, key, x, target):
        for weight, layer_key in zip(weights, jax.random.split(key, layers), strict=True):
            x = activate(x @ weight)
            x = dropout(x, layer_key) if regularized else x
        return jnp.mean((x - target) ** 2)

    weights = [samples.kernel((width, width), seed=seed) for seed in range(layers)]
    data = [samples.KEY, *(Sample((batch, width), seed=seed) for seed in (0, 1))]
    name = f"step mlp {activation}" + ", no dropout" * (not regularized)
    return _work(name, loss, [activation, "dropout"], [weights], data)
