"""`inverse_softplus` and `log_softplus` where the obvious formulas fail."""

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import jaxops


def test_far_in_the_tails():
    assert jax.value_and_grad(jaxops.inverse_softplus)(100.0) == (100, 1)
    assert jax.value_and_grad(jaxops.inverse_softplus)(np.inf) == (np.inf, 1)
    for x in (-90.0, -1e30, -np.inf):
        assert jax.value_and_grad(jaxops.log_softplus)(x) == (np.float32(x), 1)


@pytest.mark.parametrize("beta", [2.0, -2.0])
def test_the_inverse_at_zero(beta):
    assert_array_equal(jaxops.inverse_softplus(np.float32([0.0, -0.0]), beta), -np.inf / beta)


@pytest.mark.parametrize(("y", "beta"), [(-1.0, 1.0), (1e-40, -1.0), (-1e-30, 1e-30)])
def test_the_wrong_sign_is_bad_input(y, beta):
    y = np.float32([y])
    with pytest.raises(ValueError, match="`y` must be 0 or have the sign of `beta`"):
        jaxops.inverse_softplus(y, beta)
    step = jax.value_and_grad(lambda y, beta: jaxops.inverse_softplus(y, beta).sum(), (0, 1))
    assert np.isnan(np.hstack(jax.tree.leaves(jax.jit(step)(y, beta)))).all()


@settings(max_examples=50)
@given(st.floats(-40, 1e4, width=32), st.sampled_from([1.0, 2.0, -0.5]))
def test_the_inverse_undoes_softplus(z, beta):
    y = jaxops.softplus(jnp.float32(z / beta), beta, np.inf)
    assert_allclose(jaxops.inverse_softplus(y, beta), z / beta, 1e-6, 1e-6)


@pytest.mark.parametrize("y", [1e-30, 1e-8, 0.01, 0.7, 3.0, 30.0, 1e30])
def test_the_gradient_of_beta(y):
    y = np.float32(y)
    with mpmath.workdps(100):
        expected = mpmath.diff(lambda b: mpmath.log(-mpmath.expm1(-b * float(y))) / b, 2)
    assert_allclose(jax.grad(jaxops.inverse_softplus, 1)(y, 2.0), float(expected), 2e-5, 1e-24)
