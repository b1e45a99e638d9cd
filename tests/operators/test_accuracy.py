import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxops
from catalog.activations import ACTIVATIONS, BY_LABEL, CURVED, INVERSE_SOFTPLUS, MPMATH
from catalog.ulps import allowed_ulps, every_number, exact, sweep, ulps, value_and_slope
from tests.platforms import lowered_for

every_activation = pytest.mark.parametrize("row", ACTIVATIONS, ids=lambda row: row.label)


def check_bounds(row, x, function=None, **parameters):
    function = function or row.function
    with np.errstate(invalid="ignore"):
        numbers = ~np.isnan(x)
    results = value_and_slope(lambda x: function(x, **parameters), x)
    truths = exact(row, x[numbers], **parameters)
    for kind, result, truth, bound in zip(
        ("value", "slope"), results, truths, allowed_ulps(x.dtype), strict=True
    ):
        assert result.dtype == x.dtype
        errors = ulps(result[numbers], truth)
        assert errors.max() <= bound, f"{kind} at {x[numbers][errors.argmax()]!r}"
        if kind == "value" or not row.piecewise_linear:
            with np.errstate(invalid="ignore"):
                assert np.isnan(result[~numbers]).all()


@every_activation
@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_every_half_precision_input(row, dtype):
    check_bounds(row, every_number(dtype))


@every_activation
@pytest.mark.parametrize(("dtype", "count"), [(np.float32, 200_000), (np.float64, 400)])
def test_the_whole_range(row, dtype, count):
    check_bounds(row, np.append(sweep(row, dtype, count), dtype("nan")))


def test_the_exact_gelu_where_xla_is_coarse_in_float64():
    check_bounds(BY_LABEL["gelu(approximate=False)"], np.linspace(-1.6, 0.4, 600))


@pytest.mark.parametrize(
    ("name", "parameter", "value"),
    [
        ("softplus", "beta", -0.375),
        ("softplus", "beta", 100.0),
        ("silu", "alpha", 1.703125),
        ("silu", "alpha", -2.0),
        ("silu", "alpha", 0.0),
        ("elu", "alpha", -3.0),
        ("celu", "alpha", 0.375),
        ("celu", "alpha", -0.25),
        ("leaky_relu", "alpha", -2.0),
        ("leaky_relu", "alpha", 0.0),
    ],
)
def test_other_parameters(name, parameter, value):
    check_bounds(BY_LABEL[name], sweep(BY_LABEL[name], np.float32, 50_000), **{parameter: value})


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_inverse_softplus_on_every_half_precision_input(dtype):
    check_bounds(INVERSE_SOFTPLUS, every_number(dtype)[: 2**15])


@pytest.mark.parametrize("beta", [1.0, 100.0, -0.375])
@pytest.mark.parametrize(("dtype", "count"), [(np.float32, 100_000), (np.float64, 200)])
def test_inverse_softplus_on_its_whole_range(beta, dtype, count):
    y = abs(sweep(INVERSE_SOFTPLUS, dtype, count))
    near_its_root = np.log(2) / abs(beta) * np.linspace(0.99, 1.01, 21)
    y = np.append(y[y > 0], near_its_root.astype(dtype)) * dtype(np.sign(beta))
    check_bounds(INVERSE_SOFTPLUS, y, beta=beta)


def glu_of_ones(x):
    return jaxops.glu(jnp.stack([jnp.ones_like(x), x]), 0)[0]


GATED = {
    "sigmoid": glu_of_ones,
    "silu": lambda x, **parameters: jaxops.swiglu(x, jnp.ones_like(x), **parameters),
    "gelu": lambda x: jaxops.geglu(x, jnp.ones_like(x)),
}


@pytest.mark.parametrize("name", GATED)
def test_a_gated_unit_is_as_accurate_as_its_activation(name):
    row = BY_LABEL[name]
    check_bounds(row, every_number(jnp.bfloat16), GATED[name])
    for dtype, count in ((np.float32, 200_000), (np.float64, 200)):
        check_bounds(row, np.append(sweep(row, dtype, count), dtype("nan")), GATED[name])


@pytest.mark.parametrize("alpha", [-2.0, 0.0])
def test_swiglu_with_other_parameters(alpha):
    row = BY_LABEL["silu"]
    check_bounds(row, sweep(row, np.float32, 50_000), GATED["silu"], alpha=alpha)


@pytest.mark.parametrize("row", CURVED, ids=lambda row: row.label)
def test_the_formulas_for_accelerators(row):
    """Runs what a GPU is given, but with the CPU's `exp` and its kin, which are up to 8 ulp off."""

    def both(x):
        y, pull = jax.vjp(row.function, x)
        return y, *pull(jnp.ones_like(y))

    x = sweep(row, np.float32, 20_000)
    x = x[(x == 0) | ~(abs(x) < np.finfo(x.dtype).tiny)]  # Unlike a GPU, a CPU takes these for 0.
    results = lowered_for("cuda", both)(x)
    for result, truth, bound in zip(results, exact(row, x), (4 + 8, 12 + 8), strict=True):
        assert ulps(np.asarray(result), truth).max() <= bound


def derivative(row, formula, x):
    with mpmath.workdps(80):
        parameters = {name: MPMATH.number(value) for name, value in row.parameters.items()}
        return float(
            mpmath.diff(lambda x: formula(MPMATH, x, **parameters), mpmath.mpf(x), h=1e-20)
        )


@every_activation
def test_the_catalog_slope_is_that_of_its_value(row):
    x = np.linspace(-7.03, 7.1, 25)
    expected = [derivative(row, row.value, each) for each in x]
    assert_allclose(exact(row, x)[1].head, expected, rtol=1e-12, atol=1e-30)


@pytest.mark.parametrize(
    ("row", "function"),
    [pytest.param(row, row.function, id=row.label) for row in CURVED]
    + [pytest.param(BY_LABEL[name], gated, id=f"gated {name}") for name, gated in GATED.items()],
)
def test_second_derivatives_in_the_tails(row, function):
    sizes = np.float32([1e-3, 0.3, 0.9, 4, 6, 9, 12, 17, 19.5, 30, 60, 1e3, 1e10, 1e30, 3e38])
    x = np.concatenate([sizes, -sizes])
    expected = [derivative(row, row.slope, float(each)) for each in x]
    for outer in (jax.grad, jax.jacfwd):
        curvature = jax.jit(jax.vmap(outer(jax.grad(function))))(x)
        assert_allclose(curvature, expected, rtol=2e-4, atol=1e-30)
