"""`embed`, and the stand-ins for Flax's `Embed`."""

import flax.linen
import flax.nnx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import jaxops
import jaxops.linen
import jaxops.nnx
from jaxops._testing.compiling import quick_jit
from tests.contract.rows import case
from tests.platforms import four_devices

BFLOAT16 = jnp.bfloat16


@quick_jit
def pulled(table, ids, cotangent):
    y, pull = jax.vjp(lambda table: jaxops.embed(table, ids, dtype=BFLOAT16), table)
    return y, *pull(cotangent)


@settings(max_examples=20)
@given(
    rows=st.sampled_from([7, 3000]),
    dtype=st.sampled_from([BFLOAT16, np.float32]),
    seed=st.integers(0, 99),
)
def test_the_gradient_is_the_exact_sum_rounded_once(rows, dtype, seed):
    rng = np.random.default_rng(seed)
    table, ids = (
        rng.normal(size=(rows, 2)).astype(dtype),
        rng.choice([-1, 0, 0, 0, 3, rows - 1, rows], (4, 500)),
    )
    cotangent, valid = rng.integers(0, 9, (4, 500, 2)).astype(BFLOAT16), (ids >= 0) & (ids < rows)
    expected = np.zeros((rows, 2))
    np.add.at(expected, ids[valid], np.float64(cotangent[valid]))
    y, gradient = pulled(table, ids, cotangent)
    assert_array_equal(y[valid], table[ids[valid]].astype(BFLOAT16))
    assert np.isnan(np.float32(y)[~valid]).all()
    assert_array_equal(gradient, expected.astype(dtype))


@pytest.mark.mesh
@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_a_narrow_table_on_a_mesh(kind):
    ids = np.int32(np.arange(1200) % 2).reshape(4, 300)
    with jax.set_mesh(
        jax.make_mesh(
            (2,), ("d",), (getattr(jax.sharding.AxisType, kind),), devices=four_devices()[:2]
        )
    ):
        placed = jax.device_put((ids, np.ones((4, 300, 2), BFLOAT16)), jax.P("d"))
        y, gradient = pulled(np.zeros((2000, 2), BFLOAT16), *placed)
    assert y.sharding.is_equivalent_to(placed[1].sharding, 3)
    assert_array_equal(np.float32(gradient)[:3, 0], [600, 600, 0])


@pytest.mark.parametrize(
    "bad",
    [
        {"table": 1.0},
        {"ids": 0.5},
        {"ids": -1},
        {"ids": np.int64(2**32)},
        {"dtype": int},
        {"dtype": "bf16"},
    ],
    ids=str,
)
def test_an_error_names_the_argument(bad):
    with pytest.raises((TypeError, ValueError), match=f"`{next(iter(bad))}`"):
        jaxops.embed(**{"table": np.ones((3, 2)), "ids": 0} | bad)


def as_function(flavor, *sizes, **options):
    """A function of the parameters and the ids, and the initial parameters."""
    if flavor.__name__.endswith("linen"):
        module = flavor.Embed(*sizes, **options)
        return module.apply, module.init(jax.random.key(0), np.zeros(1, int))
    graph, state = flavor.split(flavor.Embed(*sizes, rngs=flavor.Rngs(0), **options))
    return lambda state, ids: flavor.merge(graph, state)(ids), state


both = pytest.mark.parametrize("name", ["nnx", "linen"])


@both
def test_a_modules_gradient_does_not_stall(name):
    apply, parameters = as_function(getattr(jaxops, name), 4, 2, dtype=BFLOAT16)
    gradient = quick_jit(jax.grad(lambda p: jnp.float32(apply(p, np.zeros(1000, int))).sum()))(
        parameters
    )
    assert_array_equal(jax.tree.leaves(gradient)[0][:, 0], [1000, 0, 0, 0])


@both
@pytest.mark.parametrize(
    ("rows", "options"),
    [
        (4, {}),
        case(1, {}, always=False),
        case(4, {"dtype": BFLOAT16}, always=False),
        case(
            4, {"param_dtype": np.int32, "embedding_init": jax.nn.initializers.ones}, always=False
        ),
        case(
            4,
            {"promote_dtype": lambda *xs, **_: [2 * x for x in jax.tree.leaves(xs)]},
            always=False,
        ),
    ],
)
def test_a_module_gives_flaxs_result(name, rows, options):
    def result(package):
        apply, parameters = as_function(getattr(package, name), rows, 2, **options)
        return apply(parameters, np.int32([[0, -1, 3], [-4, -5, 4]]))

    ours, theirs = result(jaxops), result(flax)
    assert ours.dtype == theirs.dtype
    assert_array_equal(np.float64(ours), np.float64(theirs))


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.uint16])
def test_ids_of_a_dtype_that_cannot_count_the_rows(dtype):
    table, ids = np.arange(66000, dtype=np.float32), np.array([0, 100, np.iinfo(dtype).max], dtype)
    assert_array_equal(jaxops.embed(table, ids), ids)
