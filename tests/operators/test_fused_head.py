import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special

import jaxops
from benchmarks import heads
from benchmarks.measuring import in_jax
from jaxops._testing.compiling import quick_jit
from tests.platforms import cpu_only, one_device


def problem(tokens, hidden, vocabulary):
    rng = np.random.default_rng(0)
    x, kernel = rng.normal(size=(tokens, hidden)), rng.normal(size=(hidden, vocabulary))
    arrays = (x, kernel / np.sqrt(hidden), rng.normal(size=vocabulary))
    return *(np.float32(a) for a in arrays), rng.integers(0, vocabulary, tokens)


def unfused(x, kernel, bias, labels, weights):
    """The weighted sum of the losses and its three gradients, in float64."""
    x, kernel, bias = (np.float64(a) for a in (x, kernel, bias))
    log_p, at = special.log_softmax(x @ kernel + bias, -1), (np.arange(len(x)), labels)
    d_logits = np.exp(log_p)
    d_logits[at] -= 1
    d_logits *= weights[:, None]
    return -weights @ log_p[at], (d_logits @ kernel.T, x.T @ d_logits, d_logits.sum(0))


def check(loss, arrays, expected, rounding=1e-6):
    value, gradients = jax.jit(jax.value_and_grad(loss, (0, 1, 2)))(*arrays)
    assert value.dtype == np.float32
    assert_allclose(value, expected[0], 1e-5)
    for array, gradient, truth in zip(arrays, gradients, expected[1], strict=True):
        assert gradient.dtype == array.dtype
        assert_allclose(np.float64(gradient), truth, rounding, 1e-5 * np.abs(truth).max())


def test_sizes_that_no_chunk_divides():
    *arrays, labels = problem(1001, 8, 50_257)
    expected = unfused(*arrays, labels, np.full(1001, 1 / 1001))
    check(lambda x, w, b: jaxops.linear_cross_entropy(x, w, labels, bias=b), arrays, expected)


def test_a_kernel_gradient_of_several_blocks():
    *arrays, labels = problem(21, 300, 9001)
    expected = unfused(*arrays, labels, np.full(21, 1 / 21))

    def loss(x, kernel, bias):
        return jaxops.linear_cross_entropy(x, kernel, labels, bias=bias, chunk_size=8)

    check(loss, arrays, expected)


@pytest.mark.parametrize("transposed", [False, True])
def test_a_stored_bfloat16_gradient(transposed):
    *arrays, labels = problem(21, 300, 9004)
    x, kernel, bias = (a.astype(jnp.bfloat16) for a in arrays)
    expected = unfused(x, kernel, bias, labels, np.full(21, 1 / 21))[1]

    def loss(x, kernel):
        kernel = kernel.T if transposed else kernel
        return jaxops.linear_cross_entropy(x, kernel, labels, bias=bias, transposed=transposed)

    for found, truth in zip(jax.jit(jax.grad(loss, (0, 1)))(x, kernel), expected, strict=False):
        assert_allclose(np.float64(found), truth, 0, 2**-7 * abs(truth).max())


def test_any_cotangent_per_token():
    *arrays, labels = problem(37, 5, 11)
    weights = np.random.default_rng(1).normal(size=37)

    def loss(x, kernel, bias):
        options = {"bias": bias, "reduction": "none", "chunk_size": 8}
        return weights @ jaxops.linear_cross_entropy(x, kernel, labels, **options)

    check(loss, arrays, unfused(*arrays, labels, weights))


@pytest.mark.parametrize(
    ("dtype", "kernel_dtype", "scale"),
    [
        (jnp.bfloat16, jnp.float32, 1),
        (jnp.bfloat16, jnp.bfloat16, 1),
        (jnp.float16, jnp.float16, 2**15),
    ],
)
def test_half_precision_gradients_are_rounded_once(dtype, kernel_dtype, scale):
    x, kernel, bias, labels = problem(4096, 8, 300)
    arrays = x.astype(dtype), kernel.astype(kernel_dtype), bias.astype(kernel_dtype)

    def loss(x, kernel, bias):
        return scale * jaxops.linear_cross_entropy(x, kernel, labels, bias=bias, chunk_size=16)

    expected = unfused(*arrays, labels, np.full(4096, scale / 4096))
    check(loss, arrays, expected, float(jnp.finfo(dtype).eps) / 2)


def test_tied_embeddings():
    _, kernel, _, labels = problem(9, 4, 12)
    embedding, tokens = kernel.T, np.arange(9)

    def loss(embedding):
        return jaxops.linear_cross_entropy(embedding[tokens], embedding.T, labels, chunk_size=4)

    d_x, d_kernel, _ = unfused(embedding[tokens], kernel, 0, labels, np.full(9, 1 / 9))[1]
    d_kernel.T[tokens] += d_x
    assert_allclose(quick_jit(jax.grad(loss))(embedding), d_kernel.T, atol=1e-6)


def test_a_masked_token_does_not_reach_the_kernel():
    x, kernel, bias, labels = problem(6, 4, 5)
    expected = unfused(x, kernel, bias, labels, np.array([0, 1, 1, 1, 1, 1]) / 5)
    x[0], labels[0] = np.nan, -100

    def loss(x, kernel, bias):
        return jaxops.linear_cross_entropy(x, kernel, labels, bias=bias, ignore_index=-100)

    check(loss, (x, kernel, bias), expected)


def compiled(f, tokens, hidden=64, vocabulary=8192):
    shapes = [((tokens, hidden), "f"), ((hidden, vocabulary), "f"), ((tokens,), "i")]
    with one_device():
        return jax.jit(f).lower(*(jax.ShapeDtypeStruct(*shape) for shape in shapes)).compile()


@cpu_only
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_the_logits_are_never_held(reduction):
    def loss(*arrays):
        return jaxops.linear_cross_entropy(*arrays, reduction=reduction, chunk_size=64).sum()

    small, large = (
        compiled(jax.value_and_grad(loss, (0, 1)), tokens).memory_analysis().temp_size_in_bytes
        for tokens in (2048, 20480)
    )
    assert small < 2048 * 8192 * 4 / 4
    assert large - small < 4 * (20480 - 2048) * 64 * 4


@cpu_only
def test_the_default_chunks_take_an_eighth_of_the_unfused_memory():
    program = compiled(jax.value_and_grad(jaxops.linear_cross_entropy, (0, 1)), 4096, 256, 32768)
    assert program.memory_analysis().temp_size_in_bytes <= 2 * 4096 * 32768 * 4 / 8


@cpu_only
def test_evaluation_holds_no_more_than_a_chunk_and_its_exponentials():
    program = compiled(functools.partial(jaxops.linear_cross_entropy, chunk_size=1024), 4096)
    assert program.memory_analysis().temp_size_in_bytes <= 2.1 * 1024 * 8192 * 4


@cpu_only
@pytest.mark.parametrize(("differentiate", "products"), [(False, 1), (True, 3)])
def test_the_number_of_matrix_products(differentiate, products):
    f = jaxops.linear_cross_entropy
    hlo = compiled(jax.value_and_grad(f, (0, 1)) if differentiate else f, 4096).as_text()
    assert hlo.count(" dot(") == products


@cpu_only
def test_logged_statistics_add_no_product():
    def loss(*arrays):
        return jaxops.linear_cross_entropy(*arrays, return_stats=True)

    assert (
        compiled(jax.value_and_grad(loss, (0, 1), has_aux=True), 4096).as_text().count(" dot(") == 3
    )


@cpu_only
def test_a_frozen_kernel_costs_no_product():
    assert compiled(jax.grad(jaxops.linear_cross_entropy), 4096).as_text().count(" dot(") == 2


@cpu_only
def test_a_jaxpr_shows_the_products():
    x, kernel, _, labels = problem(9, 4, 12)
    jaxpr = jax.make_jaxpr(jax.grad(jaxops.linear_cross_entropy, (0, 1)))(x, kernel, labels)
    assert str(jaxpr).count("dot_general") >= 3


@cpu_only
def test_chunk_size_holds_with_several_unused_devices():
    def loss(*arrays):
        return jaxops.linear_cross_entropy(*arrays, chunk_size=8)

    shapes = [((8, 8, 64, 16), "f"), ((16, 8192), "f"), ((8, 8, 64), "i")]
    lowered = jax.jit(jax.grad(loss, (0, 1))).lower(*(jax.ShapeDtypeStruct(*s) for s in shapes))
    assert lowered.compile().memory_analysis().temp_size_in_bytes < 4096 * 8192 * 4 / 32


@cpu_only
@pytest.mark.slow
@pytest.mark.parametrize("work", list(heads.ways_to_call()), ids=lambda work: next(iter(work.ours)))
def test_however_it_is_called_it_needs_no_more_memory(work):
    """In a scan, both keep one sequence's results per step, so they tie."""
    with one_device():
        ours, stock = (
            in_jax(work, f, run=False).facts["temporary_bytes"]
            for f in (*work.ours.values(), work.stock)
        )
    assert ours <= 1.001 * stock


def test_the_gradient_of_label_weight_is_the_cross_entropy():
    x, kernel, bias, labels = problem(9, 4, 12)

    def loss(label_weight):
        options = {"labels": labels, "label_weight": label_weight, "bias": bias, "temperature": 2.0}
        return jaxops.linear_distillation_loss(x, kernel, -x, kernel, **options)

    expected = unfused(x, kernel, bias, labels, np.full(9, 1 / 9))[0]
    assert_allclose(quick_jit(jax.grad(loss))(0.0), expected, 1e-6)
