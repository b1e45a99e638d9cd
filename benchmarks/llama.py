"""A whole Llama's loss in half precision, with scanned layers and a tied head."""

import functools
import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp

import jaxops
from benchmarks.attention import causal_tiles
from benchmarks.heads import on_table
from benchmarks.work import Work
from catalog import peers, samples
from catalog.samples import Sample


class Sizes(NamedTuple):
    """The defaults are those of Llama-3.2-1B. `batch` is per device."""

    layers: int = 16
    width: int = 2048
    inner: int = 8192
    heads: int = 32
    key_heads: int = 8
    vocabulary: int = 128256
    batch: int = 4
    length: int = 2048


SMALL = Sizes(layers=2, width=64, inner=128, heads=4, key_heads=2, vocabulary=512, length=32)


def rotated(x):
    half = x.shape[-1] // 2
    angles = jnp.outer(jnp.arange(x.shape[1]), 5e5 ** (-jnp.arange(half) / half))[:, None]
    cos, sin, a, b = jnp.cos(angles), jnp.sin(angles), x[..., :half], x[..., half:]
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1).astype(x.dtype)


def _loss(sizes, attend, checkpointed, norm, gate, head):
    def layer(x, w):
        h = norm(x, w["attention_norm"])
        q, k, v = ((h @ w[n]).reshape(*x.shape[:2], -1, sizes.width // sizes.heads) for n in "qkv")
        x += attend(rotated(q), rotated(k), v, is_causal=True).reshape(x.shape) @ w["out"]
        h = norm(x, w["mlp_norm"])
        return x + gate(h @ w["gate"], h @ w["up"]) @ w["down"], None

    def loss(layers, table, last_scale, tokens, labels):
        x, _ = jax.lax.scan(jax.checkpoint(layer) if checkpointed else layer, table[tokens], layers)
        return head(norm(x, last_scale), table, labels)

    return loss


ATTENTIONS = {
    "default": jax.nn.dot_product_attention,
    "cuDNN": functools.partial(jax.nn.dot_product_attention, implementation="cudnn"),
}


def step(attention, layers, devices=1, sizes=Sizes(), dtype="bfloat16"):  # noqa: B008
    """All sides have "stored" or "checkpointed" `layers`, and this `attention`.

    With "own" attention, ours is jaxops's, stock as written has JAX's default, and the rest cuDNN.
    """
    width, inner, shared = sizes.width, sizes.inner, sizes.width // sizes.heads * sizes.key_heads
    shapes = {"q": (width, width), "k": (width, shared), "v": (width, shared)}
    shapes |= {"out": (width, width), "attention_norm": (width,), "mlp_norm": (width,)}
    shapes |= {"gate": (width, inner), "up": (width, inner), "down": (inner, width)}
    weights = {k: samples.kernel((sizes.layers, *shape), dtype) for k, shape in shapes.items()}
    table = samples.kernel((sizes.vocabulary, width), dtype, hidden_axis=-1)
    tokens = samples.labels((sizes.batch * devices, sizes.length), sizes.vocabulary, ("d",))

    def loss(side, *others):
        own = {"jaxops": jaxops.dot_product_attention, "stock": ATTENTIONS["default"]}
        attend = ATTENTIONS.get(attention) or own.get(side, ATTENTIONS["cuDNN"])
        return _loss(sizes, attend, layers == "checkpointed", *others)

    head = functools.partial(jaxops.linear_cross_entropy, transposed=True)
    name = f"step llama, {attention} attention, {layers}" + f", {devices} devices" * (devices > 1)
    return Work(
        {name: loss("jaxops", jaxops.rms_norm, jaxops.swiglu, head)},
        {
            baseline: loss(baseline, peers.RMS_NORM.stock, peers.SWIGLU.stock, on_table(stock))
            for baseline, stock in peers.HEAD.baselines.items()
        },
        [weights, table, Sample((width,), dtype)],
        [tokens, tokens],
        mesh={"d": devices},
        stated=causal_tiles(sizes.batch, sizes.length, sizes.heads),
    )


def steps():
    for devices, *setting in itertools.product(
        (1, 4), ("own", *ATTENTIONS), ("stored", "checkpointed")
    ):
        yield step(*setting, devices)
