"""`dtype=`: float32 parameters in a half-precision head."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxops
import jaxops.nnx
from catalog.ulps import x64
from tests.compiling import quick_jit
from tests.contract.rows import case
from tests.operators.test_head_plans import PLANS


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
    with x64():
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
