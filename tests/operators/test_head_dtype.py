"""`dtype=`: float32 parameters in a half-precision head."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxops
import jaxops.nnx
from catalog import definitions
from jaxops._testing.compiling import quick_jit
from tests.contract.rows import case
from tests.operators.head_cases import PLANS


def operands(tokens=24, hidden=8, words=40):
    rng = np.random.default_rng(0)
    x, kernel = rng.normal(size=(tokens, hidden)), rng.normal(size=(hidden, words))
    return np.float32(x), np.float32(kernel), rng.integers(words, size=tokens, dtype=np.int32)


def rounded(array, dtype):
    return np.float64(array.astype(dtype))


def unfused(x, kernel, labels):
    return -jnp.take_along_axis(jax.nn.log_softmax(x @ kernel), labels[:, None], 1).sum()


@pytest.mark.parametrize(
    ("plan", "dtype"),
    [case(p, d, always=d is jnp.bfloat16) for p in PLANS for d in (jnp.bfloat16, jnp.float16)],
)
def test_the_operands_are_rounded_and_the_kernels_gradient_is_not(plan, dtype):
    x, kernel, labels = operands()
    options = {"reduction": "sum", "dtype": dtype} | PLANS[plan]

    def loss(x, kernel):
        return jaxops.linear_cross_entropy(x, kernel, labels, **options).sum()

    value, (d_x, gradient) = quick_jit(jax.value_and_grad(loss, (0, 1)))(x, kernel)
    with jax.enable_x64():
        exact = jax.value_and_grad(unfused, (0, 1))(
            rounded(x, dtype), rounded(kernel, dtype), labels
        )
        exact = jax.device_get(exact)
    assert gradient.dtype == np.float32
    np.testing.assert_allclose(value, exact[0], 1e-6)
    np.testing.assert_allclose(gradient, exact[1][1], 1e-5, 2e-6)
    np.testing.assert_allclose(d_x, exact[1][0], float(jnp.finfo(dtype).eps) / 2, 2e-6)


def test_every_product_of_a_large_head_takes_the_dtype():
    module = nnx.eval_shape(
        lambda: jaxops.nnx.LinearCrossEntropy(64, 4096, dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
    )
    graph, state = nnx.split(module)
    x, _, labels = operands(256, 64)
    step = jax.jit(jax.grad(lambda state, x: nnx.merge(graph, state)(x, labels), (0, 1)))
    text = step.trace(state, x).lower(lowering_platforms=("cuda",)).as_text()
    products = [line for line in text.splitlines() if "dot_general" in line]
    assert len(products) >= 3
    assert all(line.count("xbf16>") >= 2 for line in products)


def test_a_dtype_that_is_not_floating_is_refused():
    with pytest.raises(TypeError, match="`dtype` must be a floating dtype"):
        jaxops.linear_log_probs(*operands(), dtype=int)


def test_an_adapter_keeps_float16s_subnormal_numbers():
    low_rank = np.full((4, 1), 2.0**-15, np.float32), np.float32([[128, 0]])
    options = {"low_rank": low_rank, "dtype": jnp.float16}
    loss = jaxops.linear_cross_entropy(np.full(4, 64.0), np.zeros((4, 2)), 0, **options)
    np.testing.assert_allclose(loss, np.log1p(np.exp(-1)), 1e-6)


def test_a_module_rounds_its_bias_as_its_logits_do():
    module = jaxops.nnx.LinearCrossEntropy(1, 3, dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
    module.bias[...] = jnp.array([100.2, 100, -np.inf])
    x = np.zeros(1, np.float32)
    np.testing.assert_array_equal(np.float32(module.logits(x)), [100, 100, -np.inf])
    loss, gradients = nnx.jit(nnx.value_and_grad(lambda module: module(x, 0)))(module)
    np.testing.assert_allclose([loss, *gradients.bias[...]], [np.log(2), -0.5, 0.5, 0], 1e-6)


@pytest.mark.parametrize(
    "dtypes",
    [
        ("float32", "bfloat16", None),
        ("bfloat16", "float32", None),
        ("float16", "bfloat16", None),
        ("float32", "float16", "bfloat16"),
        ("float32", "bfloat16", "float32"),
    ],
    ids=str,
)
def test_mixed_dtypes_round_only_as_asked(dtypes):
    rng, labels = np.random.default_rng(0), np.arange(6)
    x, kernel = (rng.normal(size=(6, 6)).astype(jnp.dtype(each)) for each in dtypes[:2])
    head = functools.partial(jaxops.linear_cross_entropy, reduction="none", dtype=dtypes[2])
    found = quick_jit(head)(x, kernel, labels)
    x, kernel = (np.float64(a.astype(jnp.dtype(dtypes[2] or a.dtype))) for a in (x, kernel))
    np.testing.assert_allclose(found, definitions.cross_entropy(x @ kernel, labels, "none"), 1e-5)


def test_export_of_bfloat16_with_a_symbolic_width():
    x, kernel, labels = operands()
    x, kernel = jnp.bfloat16(x), jnp.bfloat16(kernel)
    shapes = jax.export.symbolic_args_specs((x, kernel), ("_, width", "width, _"))
    loss = jax.jit(lambda x, kernel: jaxops.linear_cross_entropy(x, kernel, labels))
    expected = definitions.cross_entropy(np.float64(x) @ np.float64(kernel), labels)
    np.testing.assert_allclose(jax.export.export(loss)(*shapes).call(x, kernel), expected, 1e-5)
