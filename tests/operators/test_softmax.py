import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy import inf, nan
from numpy.testing import assert_allclose
from scipy import special

import jaxops
from tests.platforms import every_platform, lowered_for


@pytest.mark.parametrize(("function", "masked"), [(jaxops.softmax, 0), (jaxops.log_softmax, -inf)])
def test_masked_softmax_rows(function, masked):
    x = np.float32([[1, 2, 3], [-inf, -inf, -inf], [nan, 0, 0], [nan, 0, 0]])
    where = np.array([[0, 0, 0], [1, 1, 1], [0, 1, 1], [1, 1, 1]], bool)
    y, pull = jax.vjp(lambda x: function(x, where=where), x)
    half, slope = (np.log(0.5), 0.5) if masked else (0.5, 0.25)
    assert_allclose(y, [[masked] * 3, [masked] * 3, [masked, half, half], [nan] * 3], 1e-6)
    gradient = pull(np.float32([[0, 1, 0]] * 4))[0]
    assert_allclose(gradient, [[0] * 3, [0] * 3, [0, slope, -slope], [nan] * 3], 1e-6)


@pytest.mark.parametrize("axis", [None, (0, 2), 1])
def test_softmax_axes(axis):
    x = np.random.default_rng(0).normal(size=(2, 3, 4))
    assert_allclose(jaxops.softmax(x, axis), np.exp(x) / np.exp(x).sum(axis, keepdims=True), 1e-6)


@pytest.mark.parametrize("function", [jaxops.softmax, jaxops.log_softmax])
def test_the_gradient_of_a_confident_softmax_does_not_cancel(function):
    gradient = jax.grad(lambda x: function(x)[0])(np.float32([20, 0]))
    assert_allclose(gradient, [2.061154e-9, -2.061154e-9], 1e-6)


@jax.jit
def _results(x, cotangent):
    pairs = (jax.vjp(function, x) for function in (jaxops.softmax, jaxops.log_softmax))
    return [result for y, pull in pairs for result in (y, *pull(cotangent))]


@settings(max_examples=20)
@given(
    margin=st.floats(0, 60, width=32),
    offset=st.sampled_from([0, -1e4, 1e6]),
    ties=st.integers(1, 3),
)
def test_large_arrays_keep_their_relative_accuracy(margin, offset, ties):
    """XLA sums large arrays with other kernels than small ones."""
    x = np.float32(np.random.default_rng(0).uniform(-5, 0, (64, 2048)) + offset)
    x[:, :ties] = margin + offset
    x[-1, 7] = nan
    first = np.broadcast_to(np.arange(2048) == 0, x.shape)
    shifted = np.float64(x) - x[:, :1]
    rest = np.exp(shifted[:, 1:]).sum(-1, keepdims=True)
    p = np.exp(shifted) / (1 + rest)
    slopes = np.where(first, rest / (1 + rest), -p)
    expected = [p, p[:, :1] * slopes, shifted - np.log1p(rest), slopes]
    for result, truth in zip(_results(x, np.float32(first)), expected, strict=True):
        assert_allclose(result, truth, 5e-7 * max(5, margin))


@pytest.mark.parametrize("function", [jaxops.softmax, jaxops.log_softmax])
def test_a_large_row_of_nans_is_not_taken_for_a_masked_one(function):
    x = np.zeros((64, 2048), np.float32)
    x[0], x[1] = nan, -inf
    gradient = jax.jit(jax.grad(lambda x: function(x)[:, 0].sum()))(x)
    assert np.isnan(gradient[0]).all()
    assert not gradient[1].any()


def test_the_gradient_of_a_half_precision_softmax_is_rounded_once():
    x, cotangent = np.random.default_rng(0).normal(0, 3, (2, 64, 100)).astype(jnp.bfloat16)
    p, g = special.softmax(np.float64(x), -1), np.float64(cotangent)
    expected = p * (g - (p * g).sum(-1, keepdims=True))
    assert_allclose(np.float64(jax.vjp(jaxops.softmax, x)[1](cotangent)[0]), expected, 2**-8, 1e-9)


def test_infinite_logits_share_the_mass():
    assert_allclose(jaxops.softmax(jnp.array([inf, 3e37, inf, -inf])), [0.5, 0, 0.5, 0])


@every_platform
def test_the_largest_numbers_stay_apart(platform):
    top = np.finfo(np.float32).max
    second = np.nextafter(top, 0, dtype=np.float32)
    x = np.float32([[second, top], [top, inf], [-top, -second], [-inf, -top], [-top, top]])
    p, log_p = lowered_for(platform, lambda x: (jaxops.softmax(x), jaxops.log_softmax(x)))(x)
    assert_allclose([p, np.exp(log_p)], [[[0, 1]] * len(x)] * 2)
