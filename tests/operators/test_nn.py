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
from jaxops._testing.compiling import quick_jit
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
        *((name, ()) for name in OURS if name != "dot_product_attention"),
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


QKV = np.random.default_rng(0).standard_normal((3, 2, 6, 2, 8), np.float32)


@pytest.mark.parametrize(
    "options",
    [
        {"is_causal": True, "mask": np.arange(6) > 0, "bias": QKV[0, 0, :, 0, :6]},
        {"query_seq_lengths": np.int32([3, 6]), "key_value_seq_lengths": np.int32([0, 4])},
        {"local_window_size": (-1, 2), "scale": 0.2},
        {"local_window_size": (-1, -1)},  # Ours refuses it.
    ],
    ids=lambda options: " ".join(options),
)
def test_attention_gives_stocks_results_also_for_a_query_without_a_key(options):
    def results(module):
        def attend(qkv):
            return module.dot_product_attention(qkv[0], *qkv[1:, :, :, :1], **options)

        y, pull = jax.vjp(attend, QKV)
        return y, *pull(QKV[1])

    for ours, stock in zip(
        *quick_jit(lambda: (results(jaxops.nn), results(jax.nn)))(), strict=True
    ):
        assert_allclose(ours, stock, atol=1e-5)


def test_attention_without_a_batch_axis_averages_each_groups_values():
    rng, mask = np.random.default_rng(0), np.tri(5, k=-1, dtype=bool)
    query, key, value = (rng.standard_normal((5, heads, 3), np.float32) for heads in (4, 2, 2))
    ours, stock = (m.dot_product_attention(query, key, value, mask=mask) for m in (nn, jax.nn))
    assert_allclose(ours, stock, atol=1e-5)


def test_attentions_residual_has_no_gradient():
    x = np.float32([[[1]], [[2]]])
    gradient = jax.grad(lambda x: nn.dot_product_attention(x, x, x, return_residual=True)[1].sum())
    assert not gradient(x).any()


def test_attentions_residual_is_stocks():
    options = {"mask": np.tri(6, k=-1, dtype=bool), "return_residual": True}
    ours, stock = (
        module.dot_product_attention(*QKV, **options)[1] for module in (jaxops.nn, jax.nn)
    )
    assert_allclose(ours, stock, 1e-5)


def test_attention_on_no_keys_gives_zero_under_a_mask():
    query, key = np.ones((1, 2, 1, 4), np.float32), np.ones((1, 0, 1, 4), np.float32)
    y = jaxops.nn.dot_product_attention(query, key, key, mask=np.ones((1, 1, 2, 0), bool))
    np.testing.assert_array_equal(y, 0 * query)
