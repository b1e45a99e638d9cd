import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxops._base.autodiff import apply_rule
from jaxops._testing.residuals import saved_bytes

X = np.float32([1, 2, 3])


def scaled_cube(x, scale, mark=1.0, seen=None):
    """A `mark` other than 1 makes the backward rule wrong, to show that it ran."""

    def forward(wanted, x, scale):
        return scale * x**3, (x, scale)

    def backward(wanted, saved, g):
        if seen is not None:
            seen.append(wanted)
        x, scale = saved
        return mark * 3 * scale * x**2 * g, x**3 * g

    return apply_rule(forward, backward, jnp.asarray(x), jnp.asarray(scale))


@pytest.mark.parametrize("jacobian", [jax.jacrev, jax.jacfwd])
def test_both_modes_run_the_rule(jacobian):
    assert_allclose(jacobian(scaled_cube)(X, 2.0, 10.0), np.diag(60 * X**2))


def test_a_broadcast_operand_gets_the_sum():
    assert jax.grad(lambda scale: scaled_cube(X, scale).sum())(2.0) == 36


def test_the_rule_learns_what_is_differentiated():
    seen = []
    jax.grad(lambda scale: scaled_cube(1.0, scale, seen=seen))(2.0)
    assert seen == [(False, True)]


def test_only_the_residuals_are_saved():
    assert saved_bytes(scaled_cube, X, np.float32(2)) == X.nbytes + 4


def test_a_mixed_second_derivative_inside_a_scan():
    def f(x, scale):
        return jax.lax.scan(lambda x, _: (scaled_cube(x, scale), None), x, length=1)[0]

    assert jax.grad(jax.grad(f), 1)(2.0, 5.0) == 12
