import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export
from numpy.testing import assert_allclose

from jaxops._base.opaque import Dispatched, with_slope
from tests.platforms import cpu_only, lowered_for

X = np.float32([[1, 2], [3, 4]])


@Dispatched
def cube(x, *, factor=1):
    return factor * x**3


# These are wrong on purpose, to show which one ran.
cube.variant("cpu")(lambda x, **options: cube.reference(x, **options) + 100)
cube.variant("gpu")(lambda x, **options: cube.reference(x, **options) + 200)


@pytest.mark.parametrize(("platform", "mark"), [("cpu", 100), ("cuda", 200), ("tpu", 0)])
def test_the_platform_of_the_lowering_chooses(platform, mark):
    def f(x):
        return cube(x, factor=2), jax.vmap(cube, 1, 1)(x)

    assert_allclose(lowered_for(platform, f)(X), [2 * X**3 + mark, X**3 + mark])


@cpu_only
def test_one_export_serves_every_platform():
    exported = export.export(jax.jit(cube), platforms=["tpu", "cuda", "cpu"])(X)
    assert_allclose(exported.call(X), X**3 + 100)


def test_the_plain_form_runs_without_jit_and_is_differentiated():
    with jax.disable_jit():
        assert_allclose(cube(X), X**3)
    assert jax.jit(jax.grad(jax.grad(cube)))(2.0) == 12


def test_a_linear_function_can_be_transposed():
    running_sum = Dispatched(jnp.cumsum)
    assert_allclose(jax.linear_transpose(running_sum, X[0])(X[1])[0], [7, 4])


def test_a_declared_slope_outlives_a_scan():
    sine = with_slope(jnp.cos)(lambda x: jnp.round(jnp.sin(x), 6))

    def f(x):
        return jax.lax.scan(lambda x, _: (sine(x), None), x, length=1)[0]

    assert_allclose(jax.vmap(jax.grad(jax.grad(f)))(X[0]), -np.sin(X[0]), 1e-6)
