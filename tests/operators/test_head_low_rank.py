"""`low_rank=`: a LoRA adapter on a head."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxops
import jaxops.nnx
from catalog import definitions
from catalog.probe import Probe, S, T
from jaxops._testing.compiling import quick_jit
from tests.contract.rows import assert_close, case
from tests.operators.head_cases import HEADS, HIDDEN, PLANS, WORDS, with_every_option
from tests.operators.head_shapes import array, head_arrays, temporary_bytes
from tests.platforms import cpu_only

TRAINED = {"adapter": "a b", "x and adapter": "x a b", "all": "x a b kernel bias"}


def adapter(rng, hidden=HIDDEN, words=WORDS):
    return np.float32(rng.normal(size=(hidden, 3)) / 2), np.float32(rng.normal(size=(3, words)) / 2)


@pytest.mark.parametrize(
    ("name", "plan", "trained"),
    [
        case(name, plan, trained, always=i == 0 and j + k == 2)
        for i, name in enumerate(HEADS)
        for j, plan in enumerate(PLANS)
        for k, trained in enumerate(TRAINED)
    ],
)
def test_an_adapter_is_a_merged_kernel(name, plan, trained):
    rng = np.random.default_rng(len(trained))
    op = with_every_option(name, plan, rng)
    given = op.arguments | op.options | dict(zip("ab", adapter(rng), strict=True))

    def call(f, arguments):
        return f(low_rank=(arguments.pop("a"), arguments.pop("b")), **arguments)

    probe = Probe(
        lambda some: call(getattr(jaxops, name), given | some),
        lambda some: call(op.definition, definitions.widen(given) | some),
        {key: given[key] for key in TRAINED[trained].split()},
    )
    y, gradients = quick_jit(lambda a: (probe.function(a), probe.gradients(a)))(probe.arguments)
    assert_close(y, probe.reference({}))
    assert_close(probe.slopes_from(gradients), [probe.expected(S), probe.expected(T)])


def test_a_module_takes_an_adapter_under_its_dtype():
    rng = np.random.default_rng(0)
    head = jaxops.nnx.LinearCrossEntropy(HIDDEN, WORDS, dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
    x, labels, pair = np.float32(rng.normal(size=(6, HIDDEN))), np.arange(6), adapter(rng)

    def rounded(array):
        return np.float64(np.asarray(array).astype(jnp.bfloat16))

    x_a = rounded(rounded(x) @ rounded(pair[0]))
    logits = rounded(x) @ rounded(head.kernel[...]) + x_a @ rounded(pair[1])
    expected = definitions.cross_entropy(logits, labels, "none")
    assert_close(head.log_probs(x, labels, low_rank=pair), -expected, 1e-6)
    assert_close(np.float32(head.logits(x, low_rank=pair)), logits, 1e-2)
    value, gradients = jax.value_and_grad(lambda pair: head(x, labels, low_rank=pair))(pair)
    assert_close(value, expected.mean(), 1e-6)
    assert all((np.float64(d) != rounded(d)).any() for d in gradients)


@cpu_only
def test_nothing_of_the_kernels_size_is_built():
    x, kernel, labels = head_arrays(512, 2048, 32768)

    def loss(x, pair, kernel, labels):
        return jaxops.linear_cross_entropy(x, kernel, labels, low_rank=pair)

    step, pair = jax.value_and_grad(loss, (0, 1)), (array(2048, 16), array(16, 32768))
    assert temporary_bytes(step, x, pair, kernel, labels) < 4 * kernel.size / 2


@pytest.mark.parametrize(
    "wrong", [lambda a, b: (b, a), lambda a, b: (a.T, b.T), lambda a, b: (a, b[1:]), jnp.matmul]
)
def test_a_malformed_adapter_is_refused(wrong):
    x, kernel = np.ones((2, HIDDEN)), np.ones((HIDDEN, WORDS))
    pair = wrong(*adapter(np.random.default_rng(0)))
    with pytest.raises((TypeError, ValueError), match="`low_rank` must"):
        jaxops.linear_cross_entropy(x, kernel, np.arange(2), low_rank=pair)


def test_the_adapter_may_be_a_list():
    low_rank = [np.ones((2, 1)), np.float32([[np.log(3) / 2, 0]])]
    loss = jaxops.linear_cross_entropy(np.ones(2), np.zeros((2, 2)), 1, low_rank=low_rank)
    np.testing.assert_allclose(loss, np.log(4), 1e-6)
