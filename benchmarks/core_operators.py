"""The core operators inside Linen models, where the neighbouring layers decide what is kept.

A context is a function of Flax's namespace or ours, an activation and the input. Its layers compute
in the input's dtype, on float32 parameters.
"""

import functools
import itertools

import jax
import jax.numpy as jnp

import jaxops
import jaxops.linen
from benchmarks.linen_models import mean_square, under_both_imports
from catalog import peers
from catalog.samples import Sample

_RATE = 0.1


def _dense(nn, x, width, use_bias=True):
    return nn.Dense(width, use_bias=use_bias, dtype=x.dtype)(x)


def _batch_norm(nn, x):
    return nn.BatchNorm(use_running_average=False, dtype=x.dtype)(x)


def _dropout(nn, x):
    return nn.Dropout(_RATE, deterministic=False)(x)


def _layer_norm_by_hand(x):
    z = x.astype(jnp.float32)
    z -= z.mean(-1, keepdims=True)
    return (z * jax.lax.rsqrt(jnp.mean(z * z, -1, keepdims=True) + 1e-6)).astype(x.dtype)


def _four_blocks(hidden, after=False, use_bias=True):
    """`hidden(nn, activate, up)` gives the wide array. Each `up()` is a new dense layer."""

    def model(nn, activate, x):
        for _ in range(4):
            up = functools.partial(_dense, nn, x, 4 * x.shape[-1], use_bias)
            x = _dense(nn, hidden(nn, activate, up), x.shape[-1], use_bias)
            x = activate(x) if after else x
        return x

    return model


def _activated(nn, activate, up):
    return activate(up())


def _before_a_sum(nn, activate, x):
    for _ in range(4):
        x += activate(_dense(nn, x, 4 * x.shape[-1])).reshape(len(x), 4, -1).sum(1)
    return x


def _scanned(nn, activate, x):
    class Block(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            return _dense(nn, activate(_dense(nn, x, 4 * x.shape[-1])), x.shape[-1]), None

    streams = {"params": True, "dropout": True}
    return nn.scan(Block, variable_axes={"params": 0}, split_rngs=streams, length=6)()(x, None)[0]


def _checkpointed(nn, activate, x):
    @nn.remat
    class Block(nn.Module):
        @nn.compact
        def __call__(self, x):
            return _dense(nn, activate(_dense(nn, x, 4 * x.shape[-1])), x.shape[-1])

    for _ in range(4):
        x = Block()(x)
    return x


def _discriminator(nn, activate, x):
    for width in (64, 128, 256, 512):
        x = activate(nn.Conv(width, (3, 3), dtype=x.dtype)(x))
        x = activate(nn.Conv(width, (4, 4), 2, dtype=x.dtype)(x))
    return _dense(nn, x.reshape(len(x), -1), 1)


def _vgg(nn, activate, x):
    for width in (64, 128, 256):
        for _ in range(2):
            x = activate(nn.Conv(width, (3, 3), dtype=x.dtype)(x))
        x = nn.max_pool(x, (2, 2), (2, 2))
    return _dense(nn, x.mean((1, 2)), 1000)


def _residual_blocks(nn, activate, x):
    convolve = functools.partial(nn.Conv, x.shape[-1], (3, 3), use_bias=False, dtype=x.dtype)
    for _ in range(3):
        h = activate(_batch_norm(nn, convolve()(x)))
        x = activate(x + _batch_norm(nn, convolve()(h)))
    return x


_ROWS, _IMAGES = (32768, 512), (64, 128, 128, 3)
CONTEXTS = {
    "an MLP": (_four_blocks(_activated), _ROWS),
    "an MLP without biases": (_four_blocks(_activated, use_bias=False), _ROWS),
    "an MLP of odd sizes": (_four_blocks(_activated), (33, 997, 501)),
    "an MLP under scan": (_scanned, _ROWS),
    "an MLP under checkpoint": (_checkpointed, _ROWS),
    "an MLP, after both layers": (_four_blocks(_activated, after=True), _ROWS),
    "an MLP, before dropout": (_four_blocks(lambda nn, f, up: _dropout(nn, f(up()))), _ROWS),
    "an MLP, after batch norm": (_four_blocks(lambda nn, f, up: f(_batch_norm(nn, up()))), _ROWS),
    "an MLP, before layer norm": (
        _four_blocks(lambda _, f, up: _layer_norm_by_hand(f(up()))),
        _ROWS,
    ),
    "an MLP, as a gate": (_four_blocks(lambda _, f, up: f(up()) * up()), _ROWS),
    "a sum": (_before_a_sum, _ROWS),
    "a discriminator": (_discriminator, _IMAGES),
    "a VGG": (_vgg, _IMAGES),
    "residual blocks": (_residual_blocks, (128, 56, 56, 64)),
}
# Ours and stock's. Dropout and the loss come with the import.
OPERATORS = {
    "softplus": (jaxops.softplus, jax.nn.softplus),
    "softplus(keep=output)": (functools.partial(jaxops.softplus, keep="output"), jax.nn.softplus),
    "leaky_relu": (jaxops.leaky_relu, jax.nn.leaky_relu),
    "hard_sigmoid": (jaxops.hard_sigmoid, jax.nn.hard_sigmoid),
    "relu": (jaxops.linen.relu, jax.nn.relu),
    "dropout": None,
    "nll_loss": (jax.nn.relu, jax.nn.relu),
}
BITS_AGAINST_BYTES = [
    ("leaky_relu", "an MLP"),
    ("hard_sigmoid", "an MLP under scan"),
    ("leaky_relu", "a discriminator"),
    ("relu", "a VGG"),
]


def _classified(nn, y):
    """The first class of each position is its label, though the compiler cannot know that."""
    log_probs = jax.nn.log_softmax(y.reshape(-1, y.shape[-1]).astype(jnp.float32))
    labels = jax.lax.optimization_barrier(jnp.zeros(len(log_probs), jnp.int32))
    if nn is jaxops.linen:
        return jaxops.nll_loss(log_probs, labels, log_probs=True)
    return peers.NLL.stock(log_probs, labels)


def work(operator, context, dtype="bfloat16", shape=None):
    model, its_shape = CONTEXTS[context]

    def build(nn):
        pair = OPERATORS[operator] or [functools.partial(_dropout, nn)] * 2

        class Model(nn.Module):
            @nn.compact
            def __call__(self, x):
                return model(nn, pair[nn is not jaxops.linen], x)

        return Model()

    x, loss = (
        Sample(shape or its_shape, dtype, 1.0),
        _classified if operator == "nll_loss" else mean_square,
    )
    return under_both_imports(f"core {operator} in {context}", build, x, loss)


def for_a_device(small, dtype):
    """The side "bytes" is ours again. `benchmarks.device` compiles it without packed bits."""

    def sized(operator, context):
        shape = (2, *[16] * len(CONTEXTS[context][1][1:])) if small else None
        return work(operator, context, dtype, shape)

    for each in itertools.starmap(sized, BITS_AGAINST_BYTES[: 1 if small else None]):
        yield each._replace(baselines=each.baselines | {"bytes": next(iter(each.ours.values()))})
    yield sized("softplus(keep=output)", "an MLP")


def for_accelerators():
    return itertools.starmap(work, itertools.product(OPERATORS, CONTEXTS))
