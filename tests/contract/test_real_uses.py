"""Programs that differentiate twice, each against the same program on `jax.nn` and Optax."""

import functools
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import jaxops
from catalog.operators import KEY, LABELS, X, uniform
from jaxops._testing.compiling import quick_jit
from tests.contract.rows import assert_close

WEIGHTS = uniform(-1, 1, 2, 4, 4)
OURS = SimpleNamespace(nn=jaxops.nn, dropout=jaxops.dropout, loss=jaxops.cross_entropy)
STOCK = SimpleNamespace(
    nn=jax.nn,
    dropout=lambda x, key: jnp.where(jax.random.bernoulli(key, 0.5, x.shape), 2 * x, 0),
    loss=lambda *batch: optax.softmax_cross_entropy_with_integer_labels(*batch).mean(),
)


def network(ops, weights, x):
    def layer(x, weight):
        return ops.nn.softplus(x @ weight) + ops.dropout(ops.nn.leaky_relu(x), KEY), None

    return ops.nn.tanh(lax.scan(layer, x, weights)[0] / 4)


def loss(ops, weights, x=X, labels=LABELS % 4):
    return ops.loss(network(ops, weights, x), labels)


def gradient_penalty(ops):
    def penalty(weights):
        slopes = jax.grad(lambda x: network(ops, weights, x).sum())(X)
        return jnp.mean((jnp.linalg.norm(slopes, axis=-1) - 1) ** 2)

    return jax.grad(penalty)


def physics_informed(ops):
    def residual(weights):
        curvatures = jax.vmap(jax.hessian(lambda x: network(ops, weights, x)[0]))(X)
        return jnp.mean((jnp.trace(curvatures, axis1=1, axis2=2) - np.sin(X[:, 0])) ** 2)

    return jax.grad(residual)


def per_example_gradients(ops):
    gradient = jax.grad(functools.partial(loss, ops))
    return lambda weights: jax.vmap(gradient, (None, 0, 0))(weights, X, LABELS % 4)


def meta_learning(ops):
    task = functools.partial(loss, ops)
    return jax.grad(lambda w: task(lax.fori_loop(0, 2, lambda _, w: w - jax.grad(task)(w), w)))


@pytest.mark.slow
@pytest.mark.parametrize(
    "program", [gradient_penalty, physics_informed, per_example_gradients, meta_learning]
)
def test_a_program_gives_the_same_gradients(program):
    ours, stock = (quick_jit(program(ops))(WEIGHTS) for ops in (OURS, STOCK))
    assert_close(ours / abs(stock).max(), stock / abs(stock).max())
