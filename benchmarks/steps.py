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


def transformer(activation, batch=8, length=256, width=256, heads=4, vocabulary=16384):
    def normalized(x):
        return x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-6)

    def loss(activate, dropout, head, weights, key, x, labels):
        qkv, out, down, unembed, *ups = weights
        keys = jax.random.split(key)
        q, k, v = jnp.split((normalized(x) @ qkv).reshape(batch, length, 3 * heads, -1), 3, -2)
        attended = jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape)
        x += dropout(attended @ out, keys[0])
        x += dropout(activate(*(normalized(x) @ up for up in ups)) @ down, keys[1])
        return head(normalized(x).reshape(-1, width), unembed, labels)

    shapes = [(width, 3 * width), (width, width), (4 * width, width), (width, vocabulary)]
    shapes += [(width, 4 * width)] * (1 + (activation == "swiglu"))
    weights = [samples.kernel(shape, seed=seed) for seed, shape in enumerate(shapes)]
    data = [
        samples.KEY,
        Sample((batch, length, width)),
        samples.labels((batch * length,), vocabulary),
    ]
    operators = [activation, "dropout", "linear_cross_entropy"]
    return _work(f"step transformer {activation}", loss, operators, [weights], data)
