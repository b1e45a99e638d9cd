"""Under `jaxops.plain()`, operators are ordinary JAX code, and stand-ins are stock."""

import re

import flax.linen
import flax.nnx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas
from numpy.testing import assert_allclose

import jaxops
import jaxops.linen
import jaxops.nnx
from catalog.activations import ACTIVATIONS
from catalog.operators import KEY, LABELS, OPERATORS, X
from jaxops._testing.compiling import quick_jit
from tests.contract.results import results_of
from tests.contract.rows import ONE_PER_MECHANISM, assert_close, each

pytestmark = pytest.mark.slow
NOT_PLAIN = re.compile(r"jaxops_|custom_[jv]|platform_index")
IN_PALLAS = {row.label for row in ACTIVATIONS} | {
    "swiglu",
    "geglu",
    "glu",
    "softmax",
    "log_softmax",
}
IN_PALLAS |= {"rms_norm", "layer_norm", "group_norm"}


@each(OPERATORS, always={*ONE_PER_MECHANISM, "log_softmax", "dot_product_attention(all)"})
def test_an_operator_is_right_without_our_primitives(op):
    run, check = results_of(op)
    with jaxops.plain():
        assert not NOT_PLAIN.search(str(jax.make_jaxpr(op)(op.arguments)))
        check(quick_jit(run)(op.arguments))


@pytest.mark.parametrize("row", ACTIVATIONS, ids=lambda row: row.label)
def test_an_activations_slope_at_the_edges(row):
    x = np.float32([-1e30, -1e4, -50, -0.0, 0, 1e-20, 0.3, 50, 1e4, 1e30])
    step = jax.vmap(jax.value_and_grad(row.function))
    with jaxops.plain():
        found = quick_jit(step)(x)
    assert_allclose(found, quick_jit(step)(x), 2e-6, 2e-6, equal_nan=False)


def test_what_is_masked_spoils_no_gradient():
    def losses(z):
        z = jnp.where(LABELS[:, None] < 0, np.nan, z) + 0 * z
        options = {"ignore_index": -100, "label_smoothing": 0.1}
        head = jaxops.linear_cross_entropy(z, np.eye(4), LABELS, **options)
        blind = jaxops.softmax(jnp.nan_to_num(z), where=LABELS[:, None] > 0)[:, 0].sum()
        return jaxops.cross_entropy(z, LABELS, **options) + head + blind

    with jaxops.plain():
        found = quick_jit(jax.grad(losses))(X)
    assert_close(found, quick_jit(jax.grad(losses))(X), 1e-6)


@each([op for op in OPERATORS if op.label in IN_PALLAS], {"softplus", "gelu", "layer_norm"})
def test_inside_a_pallas_kernel(op):
    arguments = {name: np.atleast_1d(value) for name, value in op.arguments.items()}
    expected = op.reference(op.arguments)

    def kernel(references, result):
        result[...] = op({k: r[...].reshape(op.arguments[k].shape) for k, r in references.items()})

    call = pallas.pallas_call(kernel, jax.ShapeDtypeStruct(expected.shape, "f"), interpret=True)
    with jaxops.plain():
        assert_close(quick_jit(call)(arguments), expected, 1e-6)


def test_jit_keeps_a_trace_for_each_side():
    step = jax.jit(jax.grad(jaxops.nn.tanh))
    outside = step(10.0)
    with jaxops.plain():
        assert step(10.0) == jax.grad(jnp.tanh)(10.0) != outside
    assert step(10.0) == outside


def test_cudnn_is_refused():
    x = jnp.ones((1, 4, 1, 8), jnp.bfloat16)
    with jaxops.plain(), pytest.raises(ValueError, match=r"`jaxops\.plain`"):
        jaxops.dot_product_attention(x, x, x, implementation="cudnn")


def program(f, *arguments):
    with jaxops.plain():
        return re.sub(r"0x\w+", "", str(jax.make_jaxpr(f)(*arguments)))


@pytest.mark.parametrize(
    "packages", [(jaxops.nn, jax.nn), (jaxops.linen, flax.linen)], ids=["nn", "flax"]
)
def test_a_standing_in_function_is_stock(packages):
    ours, stock = packages
    functions = (n for n in jaxops.nn.__all__ if hasattr(stock, n) and n != "initializers")
    for name in (n for n in functions if getattr(ours, n) is not getattr(stock, n)):
        arguments = [X[None, :, None]] * (3 if "attention" in name else 1)
        assert program(getattr(ours, name), *arguments) == program(getattr(stock, name), *arguments)


def applied(package, name, **options):
    """The module as a function of its input, and that."""
    x = LABELS % 4 if name == "Embed" else X[None]
    sizes = {"Dropout": (0.5,), "Embed": (4, 4), "MultiHeadAttention": (2,), "PReLU": ()}.get(name)
    options |= {"num_groups": 2} if name == "GroupNorm" else {}
    if package.__name__.endswith("linen"):
        options |= {"deterministic": False} if name == "Dropout" else {}
        module = getattr(package, name)(*sizes or (), **options)
        return lambda x: module.init_with_output({"params": KEY, "dropout": KEY}, x)[0], x
    if name == "MultiHeadAttention":
        sizes, options = (2, 4), {"decode": False}

    def call(x):
        keys = {} if name == "PReLU" else {"rngs": flax.nnx.Rngs(0)}
        return getattr(package, name)(*(4,) if sizes is None else sizes, **options, **keys)(x)

    return call, x


both = pytest.mark.parametrize("flavor", ["linen", "nnx"])


@both
@pytest.mark.parametrize(
    "name", ["Dropout", "Embed", "GroupNorm", "LayerNorm", "MultiHeadAttention", "PReLU", "RMSNorm"]
)
def test_a_standing_in_module_is_stock(flavor, name):
    ours, stock = (program(*applied(getattr(package, flavor), name)) for package in (jaxops, flax))
    assert ours == stock


@both
@pytest.mark.parametrize(
    ("name", "options"),
    [("Dropout", {"generator": "fast"}), ("RMSNorm", {"scale_offset": 1.0})],
)
def test_an_argument_that_stock_lacks_still_counts(flavor, name, options):
    call, x = applied(getattr(jaxops, flavor), name, **options)
    with jaxops.plain():
        found = quick_jit(call)(x)
    assert_allclose(found, quick_jit(call)(x), 1e-6)
