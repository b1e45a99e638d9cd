import functools
import importlib
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.jet import jet
from numpy.testing import assert_allclose

import jaxops
from jaxops import nn
from tests.compiling import quick_jit
from tests.contract.rows import assert_close

NAMES = [name for name in dir(jax.nn) if not name.startswith("_")]
OURS = [name for name in NAMES if getattr(nn, name) is not getattr(jax.nn, name)]
X = np.float32([*np.linspace(-7, 7, 57), 20, 20.5, -30]).reshape(10, 6)  # It holds every kink.


def parameters(function):
    if isinstance(function, jnp.ufunc):  # Its one operand has no name.
        return [("x", inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.empty)]
    return [(p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()]


def test_every_name_is_there_and_every_shared_activation_is_ours():
    assert set(NAMES) <= set(dir(nn))
    assert set(OURS) == set(NAMES) & set(jaxops.__all__)


@pytest.mark.parametrize("name", OURS)
def test_the_same_signature(name):
    ours, theirs = parameters(getattr(nn, name)), parameters(getattr(jax.nn, name))
    if name == "tanh":  # JAX's takes its operand only by position.
        ours, theirs = len(ours), len(theirs)
    assert ours == theirs


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        *((name, ()) for name in OURS),
        *(("leaky_relu", (0.3,)), ("elu", (2.0,)), ("celu", (2.0,)), ("gelu", (False,))),
        *(("glu", (0,)), ("softmax", (0, X > 0)), ("log_softmax", (None,))),
    ],
)
def test_the_same_values_and_slopes(name, arguments):
    def results(module, x):
        y, pull = jax.vjp(lambda x: getattr(module, name)(x, *arguments), x)
        return y, pull(jnp.cos(jnp.arange(y.size, dtype=y.dtype)).reshape(y.shape))[0]

    ours, theirs = quick_jit(lambda x: (results(nn, x), results(jax.nn, x)))(X)
    for result, expected in zip(ours, theirs, strict=True):
        assert_allclose(result, expected, 1e-5, 1e-5)


@pytest.mark.parametrize(
    "call",
    [
        lambda nn: nn.gelu(X, 1),
        lambda nn: nn.softmax(X[:1], where=X > 0),
        lambda nn: nn.log_softmax(X[:1], where=X > -9),
        lambda nn: nn.relu(np.arange(-2, 3)),
        lambda nn: nn.hard_tanh(np.arange(-2, 3)),
        lambda nn: nn.sigmoid(0.5),
    ],
)
def test_it_is_no_stricter_than_jax_nn(call):
    ours, theirs = call(nn), call(jax.nn)
    assert ours.dtype == theirs.dtype
    assert_allclose(ours, theirs, 1e-5, 1e-6)


def test_initializers_can_be_imported():
    assert importlib.import_module("jaxops.nn.initializers") is jax.nn.initializers


@pytest.mark.parametrize("name", ["tanh", "sigmoid", "softmax"])
def test_jet(name):
    x, series = X[4:6] / 3, [np.cos(X[4:6] * k) for k in (1, 2, 3)]
    # On JAX 0.12, `jet` cannot enter `jax.nn.softmax`.
    stock = {"softmax": lambda z: jnp.exp(z) / jnp.exp(z).sum(-1, keepdims=True)}
    ours, theirs = (
        quick_jit(functools.partial(jet, f))((x,), (series,))
        for f in (getattr(nn, name), stock.get(name, getattr(jax.nn, name)))
    )
    assert_close(ours, theirs, 1e-5)
