"""XLA may evaluate an operator's input in several fusions, and round it differently in each."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special

import jaxops
from catalog.operators import BATCH, OPERATORS
from tests.contract.rows import ONE_PER_MECHANISM, assert_close, case, each

PRODUCERS = {
    "quotient": lambda z: z / 0.7,
    "transposed": lambda z: (z.T * 1.37).T,
    "multiply-add": lambda z: z * 1.37 + 0.3,
    "tanh": lambda z: 30 * jnp.tanh(z / 7),
}


INVERSES = {
    "quotient": lambda x: x * 0.7,
    "transposed": lambda x: x / 1.37,
    "multiply-add": lambda x: (x - 0.3) / 1.37,
    "tanh": lambda x: 7 * np.arctanh(x / 30),
}


@each(OPERATORS, always={*ONE_PER_MECHANISM, "softmax", "log_softmax", "cross_entropy"})
@pytest.mark.parametrize("rows", [case(4095, always=False), 4096])
def test_every_operator_behind_producers_and_beside_consumers(op, rows):
    """From 4,096 rows on, a CPU sums with other kernels. The inputs stay clear of the kinks."""
    arguments = {
        name: np.resize(value, (rows, *value.shape[1:])) if value.shape[:1] == (BATCH,) else value
        for name, value in op.arguments.items()
    }
    x = arguments[op.input]
    x = x * np.random.default_rng(0).uniform(0.99, 1.01, x.shape)
    sources = {name: np.float32(invert(x)) for name, invert in INVERSES.items()}
    weights = np.float32(np.random.default_rng(1).uniform(0.5, 1, op.reference(arguments).shape))

    def apply(x):
        return op(arguments | {op.input: x})

    def gradient(x):
        return jax.vjp(apply, x)[1](weights)[0]

    def run(sources):
        inputs = {name: PRODUCERS[name](z) for name, z in sources.items()}
        others = [(jax.nn.softmax(x), jnp.max(x * x, -1)) for x in inputs.values()]
        return list(map(apply, inputs.values())), gradient(inputs["quotient"]), others

    values, found, _ = jax.jit(run)(sources)
    assert_close(values, [op.reference(arguments | {op.input: x})] * len(values), 2e-5)
    alone = jax.jit(gradient)(np.float32(x))
    assert_close(found / abs(alone).max(), alone / abs(alone).max(), 2e-5)


@pytest.mark.parametrize("rows", [4095, 4096])
@pytest.mark.parametrize("producer", PRODUCERS)
def test_confident_rows_keep_their_relative_accuracy(rows, producer):
    z = np.float32(np.random.default_rng(0).normal(0, 3, (rows, 10)))
    labels = z.argmax(-1)
    z[np.arange(rows), labels] += 12 * (np.arange(rows) % 2)

    def run(z):
        z = PRODUCERS[producer](z)
        losses = jaxops.cross_entropy(z, labels, reduction="none")
        return jaxops.softmax(z), jaxops.log_softmax(z), losses

    p, log_p, losses = jax.jit(run)(z)
    x = np.float64(jax.jit(PRODUCERS[producer])(z))
    shifted = x - x.max(-1, keepdims=True)
    expected = shifted - np.log1p(np.sort(np.exp(shifted))[:, :-1].sum(-1, keepdims=True))
    assert_allclose(p, special.softmax(x, -1), 5e-5)
    assert_allclose(log_p, expected, 5e-5)
    assert_allclose(losses, -expected[np.arange(rows), labels], 5e-5)


@pytest.mark.parametrize("rows", [4095, 4096])
def test_huge_logits_behind_a_product(rows):
    z = np.float32(np.random.default_rng(0).normal(0, 3, (rows, 10)))
    p, log_p = jax.jit(lambda z: (jaxops.softmax(z * 1.3e12), jaxops.log_softmax(z * 1.3e12)))(z)
    for found in (p, np.exp(log_p)):
        assert_allclose(found, z == z.max(-1, keepdims=True), 1e-6)


@pytest.mark.parametrize("rows", [4095, 4096])
def test_infinity_beats_the_largest_number(rows):
    x = np.tile(np.float32([np.inf, np.finfo(np.float32).max]), (rows, 1))
    assert_allclose(jaxops.softmax(x), np.tile([1, 0], (rows, 1)))


@pytest.mark.parametrize("rows", [64, 65])
def test_logits_that_outgrow_the_cache(rows):
    z = np.float32(np.random.default_rng(0).normal(0, 3, (rows, 2**16)))
    z[:, 0] = 20 + np.arange(rows) / 7

    def run(z):
        return [
            jaxops.cross_entropy(f(z), np.zeros(rows, int), reduction="none")
            for f in PRODUCERS.values()
        ]

    for found, producer in zip(jax.jit(run)(z), PRODUCERS.values(), strict=True):
        x = np.float64(jax.jit(producer)(z))
        assert_allclose(found, np.log1p(np.exp(x[:, 1:] - x[:, :1]).sum(-1)), 5e-5)
