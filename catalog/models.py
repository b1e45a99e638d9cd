"""Four models in ordinary Flax. Each takes the namespace that a user would import."""

import flax.linen
import flax.nnx
import jax
import jax.numpy as jnp
import optax

import jaxops.linen
import jaxops.nnx
from catalog import gpt
from catalog.samples import Sample, labels

CLASSES = 10
_NOT_RACED = ("swish", "hard_silu", "dot_product_attention")  # Two aliases, and no activation.
ACTIVATIONS = [
    name
    for name in jaxops.nn.__all__
    if name in jaxops.__all__ and hasattr(flax.nnx, name) and name not in _NOT_RACED
]


def mlp(nnx, width=128, activation="gelu", regularized=True):
    inner = 2 * width if activation == "glu" else width

    class MLP(nnx.Module):
        def __init__(self, rngs):
            self.layers = nnx.List([nnx.Linear(width, inner, rngs=rngs) for _ in range(6)])
            self.dropout = nnx.Dropout(0.1 * regularized, rngs=rngs)
            self.head = nnx.Linear(width, CLASSES, rngs=rngs)

        def __call__(self, x):
            for layer in self.layers:
                x = self.dropout(getattr(nnx, activation)(layer(x)))
            return self.head(x)

    return MLP, (width,)


def transformer(nnx, width=128):
    class Classifier(nnx.Module):
        def __init__(self, rngs):
            self.blocks = gpt.nnx_blocks(nnx, gpt.Config(layers=2, width=width, heads=4), rngs)
            self.norm = nnx.RMSNorm(width, rngs=rngs)
            self.head = nnx.Linear(width, CLASSES, rngs=rngs)
            self.rngs = rngs.fork()

        def __call__(self, x):
            return self.head(self.norm(self.blocks(x, self.rngs).mean(1)))

    return Classifier, (width // 2, width)


def convolutional(nn, width=32):
    class Network(nn.Module):
        @nn.compact
        def __call__(self, x):
            for features in (width, 2 * width):
                x = nn.relu(nn.GroupNorm(8)(nn.Conv(features, (3, 3))(x)))
                x = nn.avg_pool(x, (2, 2), (2, 2))
            x = nn.silu(nn.Dense(4 * width)(x.reshape(len(x), -1)))
            return nn.Dense(CLASSES)(nn.Dropout(0.1, deterministic=False)(x))

    return Network(), (16, 16, 3)


def recurrent(nn, width=128):
    class Cell(nn.Module):
        @nn.compact
        def __call__(self, h, x):
            z, r = jnp.split(nn.sigmoid(nn.Dense(2 * width)(jnp.hstack([h, x]))), 2, -1)
            candidate = nn.tanh(nn.LayerNorm()(nn.Dense(width)(jnp.hstack([r * h, x]))))
            return h + z * (candidate - h), None

    class Network(nn.Module):
        @nn.compact
        def __call__(self, x):
            rnn = nn.scan(
                Cell, variable_broadcast="params", split_rngs={"params": False}, in_axes=1
            )
            h, _ = rnn()(jnp.zeros((len(x), width)), x)
            return nn.Dense(CLASSES)(nn.elu(h))

    return Network(), (32, 16)


_NNX, _LINEN = (
    {"stock": flax.nnx, "jaxops": jaxops.nnx},
    {"stock": flax.linen, "jaxops": jaxops.linen},
)
MODELS = {mlp: _NNX, transformer: _NNX, convolutional: _LINEN, recurrent: _LINEN}


def training(model, side, batch, **options):
    """`init()`, `step(state, x, labels) -> (loss, state)` and a batch. Parameters come first."""
    namespace = MODELS[model][side]
    module, shape = model(namespace, **options)
    if MODELS[model] is _NNX:

        def split():
            return namespace.split(module(namespace.Rngs(0)), namespace.Param, ...)

        graph = split()[0]

        def init():
            return split()[1:]

        def apply(parameters, rest, x):
            merged = namespace.merge(graph, parameters, rest, copy=True)
            return merged(x), namespace.split(merged, namespace.Param, ...)[2]
    else:

        def init():
            return module.init(jax.random.key(0), jnp.zeros((1, *shape))), jax.random.key(1)

        def apply(parameters, key, x):
            return module.apply(parameters, x, rngs={"dropout": key}), jax.random.fold_in(key, 1)

    def step(state, x, targets):
        def loss(parameters):
            logits, rest = apply(parameters, state[1], x)
            return optax.softmax_cross_entropy_with_integer_labels(logits, targets).mean(), rest

        (value, rest), gradients = jax.value_and_grad(loss, has_aux=True)(state[0])
        return value, (jax.tree.map(lambda p, g: p - 0.01 * g, state[0], gradients), rest)

    return init, step, [Sample((batch, *shape), scale=1.0), labels((batch,), CLASSES)]
