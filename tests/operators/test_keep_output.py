"""With `keep="output"`, the gradient comes from the result, and the input is not kept."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from numpy.testing import assert_allclose, assert_array_equal

import jaxops
import jaxops.linen
import jaxops.nnx
from catalog.activations import BY_LABEL, NUMPY
from catalog.ulps import every_number, exact, sweep, ulps, value_and_slope
from jaxops._testing.compiling import quick_jit
from jaxops._testing.residuals import saved_bytes
from tests.contract.rows import case

NAMES = ("softplus", "elu", "celu", "selu")
every_operator = pytest.mark.parametrize("name", [case(n, always=n in NAMES[:2]) for n in NAMES])
X = np.linspace(-4.1, 3.9, 256, dtype=np.float32).reshape(16, 16)
OTHER_PARAMETERS = [
    ("softplus", {"beta": -0.375}),
    ("softplus", {"beta": 100.0}),
    ("elu", {"alpha": 2.7}),
    ("celu", {"alpha": 0.3}),
    ("selu", {"alpha": 0.5, "gamma": -1.75}),
    ("selu", {"gamma": 0.0}),
]


def from_output(name, **parameters):
    return functools.partial(getattr(jaxops, name), keep="output", **parameters)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float16, np.float32, np.float64])
@pytest.mark.parametrize(
    ("name", "parameters"),
    [*((name, {}) for name in NAMES), *(case(*pair, always=False) for pair in OTHER_PARAMETERS)],
    ids=str,
)
def test_the_value_is_unchanged_and_the_slope_within_its_bound(name, parameters, dtype):
    row, is_half = BY_LABEL[name], np.dtype(dtype).itemsize == 2
    x = (
        every_number(dtype)
        if is_half
        else sweep(row, dtype, 200 if dtype == np.float64 else 50_000)
    )
    y, slope = value_and_slope(from_output(name, **parameters), x)
    assert_array_equal(
        y.view(np.uint8),
        value_and_slope(functools.partial(row.function, **parameters), x)[0].view(np.uint8),
    )
    with np.errstate(invalid="ignore"):
        is_nan = np.isnan(x)
        assert np.isnan(slope[is_nan]).all()
        # At the kink, a result that has underflowed stands for an input of 0.
        counts = ~is_nan & ~((abs(y) < jnp.finfo(dtype).tiny) & (abs(x) < 1))
        counts &= (name != "softplus") | ~(abs(np.float64(x) - 20) < np.exp(-20))  # At the jump.
    _, truth = exact(row, x[counts], **parameters)
    rounding = float(jnp.finfo(dtype).eps) * abs(truth.head).max()
    is_near = abs(np.float64(slope[counts]) - truth.head) <= (1 + is_half) * rounding
    assert (is_near | (not is_half) & (ulps(slope[counts], truth) <= 16)).all()


def test_softplus_keeps_its_relative_accuracy_in_the_tail():
    assert_allclose(jax.grad(from_output("softplus"))(-30.0), 9.357623e-14, 1e-6)


@every_operator
def test_the_next_layer_shares_what_is_kept(name):
    def layers(f, x):
        return jax.lax.scan(lambda x, _: ((y := f(x)) * y, None), x, length=5)[0]

    assert saved_bytes(functools.partial(layers, from_output(name)), X) <= 5 * (X.nbytes + 64)
    assert saved_bytes(functools.partial(layers, getattr(jaxops, name)), X) >= 10 * X.nbytes


@every_operator
def test_forward_mode_and_a_second_derivative_inside_scan(name):
    def total(x):
        return jax.lax.map(from_output(name), x).sum()

    def slope(x):
        return BY_LABEL[name].slope(NUMPY, np.float64(x), **BY_LABEL[name].parameters)

    bend = (slope(X + np.float64([1e-6])) - slope(X - np.float64([1e-6]))) / 2e-6
    found = quick_jit(lambda x: jax.jvp(jax.grad(total), [x], [jnp.ones_like(x)]))(X)
    assert_allclose(found, (slope(X), bend), atol=1e-6)
    assert_allclose(quick_jit(jax.grad(lambda x: jax.grad(total)(x).sum()))(X), bend, atol=1e-6)
    assert_allclose(jax.jvp(from_output(name), [X], [np.ones_like(X)])[1], slope(X), atol=1e-6)


def test_a_parameter_gets_its_true_gradient():
    gradients = jax.grad(from_output("softplus"), (0, 1))(1.0, 2.0)
    assert_allclose(gradients, [0.880797, -0.0913335], 1e-6)


def test_a_parameter_that_broadcasts():
    gradient = jax.grad(lambda x: from_output("elu", alpha=np.float32([1, 2]))(x).sum())(-1.0)
    assert_allclose(gradient, 3 / np.e, 1e-6)


@pytest.mark.parametrize(
    ("name", "parameter", "bad"),
    [
        ("softplus", "threshold", 16.9),
        ("elu", "alpha", 0.0),
        ("celu", "alpha", -1.0),
        ("selu", "alpha", -1.0),
    ],
)
def test_a_result_that_does_not_determine_the_slope_is_bad_input(name, parameter, bad):
    with pytest.raises(ValueError, match=f'`{parameter}` must be .*keep="output"'):
        from_output(name, **{parameter: bad})(X)
    traced = quick_jit(lambda bad: jax.value_and_grad(from_output(name, **{parameter: bad}))(1.0))
    assert np.isnan(traced(bad)).all()
    with pytest.raises(ValueError, match="`keep` must be one of"):
        getattr(jaxops, name)(X, keep="result")


def test_the_modules_take_it():
    expected = np.logaddexp(0, 2 * np.float64(X)) / 2
    linen = functools.partial(jaxops.linen.Softplus(2.0, keep="output").apply, {})
    for module in (linen, nnx.clone(jaxops.nnx.Softplus(2.0, keep="output"))):
        y, pull = jax.vjp(module, X)
        assert_allclose(y, expected, 1e-6)
        (kept,) = (leaf for leaf in jax.tree.leaves(pull) if np.shape(leaf) == X.shape)
        assert_array_equal(kept, y)
    for flavor in (jaxops.linen, jaxops.nnx):
        with pytest.raises(ValueError, match="`threshold`"):
            flavor.Softplus(threshold=5, keep="output")
