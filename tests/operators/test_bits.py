"""On a GPU, an operator whose slope takes two values keeps one bit an element."""

import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import export
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from numpy.testing import assert_array_equal

import jaxops
import jaxops.linen
import jaxops.nnx
from benchmarks.offline.hlo import COLLECTIVES
from catalog.activations import ACTIVATIONS
from catalog.ulps import every_number, value_and_slope
from jaxops._base.settings import assumed_platform
from jaxops._testing.compiling import quick_jit
from jaxops._testing.residuals import saved_bytes
from tests.contract.meshes import mesh_of
from tests.contract.rows import case
from tests.platforms import one_device, variants_of

STEPS = [row for row in ACTIVATIONS if row.piecewise_linear]
A_FEW_SCALARS = 64


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def leaky(x):
    return jaxops.leaky_relu(x, 0.25)


def pulled(f):
    return lambda x, g: jax.vjp(f, x)[1](g)[0]


def leaky_gradient(x, g):
    return np.where(x < 0, 0.25 * g, g)


@pytest.fixture
def as_on_a_gpu():
    with variants_of("gpu"):
        yield


@pytest.mark.parametrize(
    "row", [case(row, always=row.name == "hard_sigmoid", id=row.label) for row in STEPS]
)
def test_bits_give_the_gradient_of_bytes(row):
    x = every_number(jnp.bfloat16)
    with assumed_platform("gpu"):
        assert saved_bytes(row.function, x) <= x.size // 8 + A_FEW_SCALARS
        _, found = value_and_slope(row.function, x)
    with assumed_platform("cpu"):
        assert saved_bytes(row.function, x) >= x.size
        _, expected = value_and_slope(row.function, x)
    assert_array_equal(found.view(np.uint16), expected.view(np.uint16))


@settings(max_examples=12)
@given(st.lists(st.integers(0, 19), max_size=4))
def test_any_shape(shape):
    x, g = normal(*shape), normal(*shape, seed=1)
    with variants_of("gpu"):
        assert_array_equal(quick_jit(pulled(leaky))(x, g), leaky_gradient(x, g))
        with one_device():
            assert saved_bytes(jaxops.relu, x) == math.ceil(x.size / 8)


def scanned(f):
    return lambda x: jax.lax.map(f, x)


@pytest.mark.parametrize(
    "wrap",
    [scanned, lambda f: jax.vmap(f, 1, 1), lambda f: scanned(jax.checkpoint(f))],
    ids=["scan", "vmap", "checkpoint"],
)
def test_under_a_transformation(wrap, as_on_a_gpu):
    x, g = normal(16, 40, 36), normal(16, 40, 36, seed=1)
    assert_array_equal(quick_jit(pulled(wrap(leaky)))(x, g), leaky_gradient(x, g))
    assert_array_equal(jax.jvp(wrap(leaky), [x], [g])[1], leaky_gradient(x, g))


@pytest.mark.parametrize("wrap", [scanned, jax.vmap])
def test_a_transformation_keeps_the_bits(wrap, as_on_a_gpu):
    x = normal(16, 40, 32)
    assert saved_bytes(wrap(leaky), x) <= x.size // 8 + 16 * A_FEW_SCALARS


def test_a_second_derivative_and_a_slope_that_broadcasts(as_on_a_gpu):
    x, slopes = normal(13), np.float32([[0.5], [2]])

    def gradient(x):
        return jax.grad(lambda x: (jaxops.leaky_relu(x, slopes) ** 2).sum())(x).sum()

    assert_array_equal(quick_jit(jax.grad(gradient))(x), np.where(x < 0, 8.5, 4))


@pytest.mark.parametrize("shape", ["n, 16", "n, 5", "3, n"])
def test_a_symbolic_size(shape, as_on_a_gpu):
    abstract = jax.ShapeDtypeStruct(export.symbolic_shape(shape), np.float32)
    x, g = (normal(*map(int, shape.replace("n", "7").split(",")), seed=seed) for seed in (0, 1))
    exported = export.export(jax.jit(pulled(leaky)))(abstract, abstract)
    assert_array_equal(quick_jit(exported.call)(x, g), leaky_gradient(x, g))


def layouts():
    specs = [P(None, "batch", "model"), P(("model", "batch")), P(None, None, ("batch", "model"))]
    for kind in ("Auto", "Explicit", "Manual"):
        for shape in [(4, 6, 12), (4, 2, 64), (8, 8, 4), (12, 10, 20)]:
            for spec in specs:
                yield case(kind, shape, spec, always=shape[-1] == 12 and spec is specs[0])


@pytest.mark.mesh
@pytest.mark.parametrize(("kind", "shape", "spec"), list(layouts()), ids=str)
def test_any_split_moves_no_data(kind, shape, spec, as_on_a_gpu):
    x, g = normal(*shape), normal(*shape, seed=1)
    f = jax.shard_map(leaky, in_specs=spec, out_specs=spec) if kind == "Manual" else leaky
    with jax.set_mesh(mesh_of(getattr(AxisType, kind.replace("Manual", "Auto")))):
        arrays = jax.device_put((x, g), spec)
        program = quick_jit(pulled(f), out_shardings=spec).lower(*arrays).compile()
        assert_array_equal(program(*arrays), leaky_gradient(x, g))
    assert not re.search("|".join(COLLECTIVES), program.as_text())


@pytest.mark.parametrize("flavor", [jaxops.linen, jaxops.nnx], ids=["linen", "nnx"])
def test_the_stand_ins_relu_is_ours_only_where_it_keeps_bits(flavor):
    x = normal(8, 64)
    with assumed_platform("gpu"):
        assert saved_bytes(flavor.relu, x) == x.size // 8
        assert_array_equal(flavor.relu(np.int32([-1, 2])), np.int32([0, 2]), strict=True)
    with assumed_platform("cpu"):
        assert "jaxops" not in str(jax.make_jaxpr(flavor.relu)(x))
