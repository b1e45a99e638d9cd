"""Softmaxes of thousands of rows, whose sums XLA hands to its library on a CPU."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from numpy import inf, nan
from numpy.testing import assert_allclose
from scipy import special

import jaxops
from tests.contract.meshes import MOVES_DATA, largest_result, mesh_of

LOGITS = np.random.default_rng(0).standard_normal((8192, 32), np.float32)
both = pytest.mark.parametrize("name", ["softmax", "log_softmax"])


def assert_right(name, found, x=LOGITS, axis=-1):
    assert_allclose(found, getattr(special, name)(np.float64(x), axis), 2e-6)


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
@settings(max_examples=10)
@given(margin=st.floats(0, 60), offset=st.sampled_from([0, -100, 1e6]), ties=st.integers(1, 3))
def test_results_near_0_and_1_keep_their_relative_accuracy(dtype, margin, offset, ties):
    x = offset - np.abs(LOGITS)
    x[:, :ties] = margin + offset
    x = x.astype(dtype)
    shifted = np.float64(x) - np.float64(x[:, :1])
    log_p = shifted - np.log1p(np.exp(shifted[:, 1:]).sum(-1, keepdims=True))
    tolerance = 2.5e-7 * max(5, margin) + float(jnp.finfo(dtype).eps) / 2
    assert_allclose(np.float64(jaxops.log_softmax(x)), log_p, tolerance, 1e-37)
    assert_allclose(np.float64(jaxops.softmax(x)), np.exp(log_p), tolerance, 1e-37)


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
@pytest.mark.parametrize(
    ("start", "rest", "p", "p_of_rest"),
    [
        ([-inf, -inf], -inf, [0, 0], 0),
        ([-3e38, -3e38], -inf, [0.5, 0.5], 0),
        ([3e38, 3e38], -3e38, [0.5, 0.5], 0),
        ([inf, inf], 3e37, [0.5, 0.5], 0),
        ([-inf, inf], 0, [0, 1], 0),
        ([0, nan], 0, [nan, nan], nan),
        ([inf, nan], 0, [nan, nan], nan),
        ([nan, -inf], -inf, [nan, nan], nan),
        ([nan, nan], nan, [nan, nan], nan),
    ],
)
def test_masked_infinite_and_nan_rows(dtype, start, rest, p, p_of_rest):
    x = LOGITS.astype(dtype)
    x[5], x[5, :2] = rest, start
    expected = [*p, *[p_of_rest] * 30]
    assert_allclose(np.float64(jaxops.softmax(x))[5], expected, 1e-6)
    assert_allclose(np.exp(np.float64(jaxops.log_softmax(x))[5]), expected, jnp.finfo(dtype).eps)


@both
@pytest.mark.parametrize("mapped", [0, 1, 2])
def test_vmap(name, mapped):
    x = LOGITS.reshape(64, 128, 32)
    found = jax.vmap(getattr(jaxops, name), mapped, mapped)(x)
    assert_right(name, found, x, 1 if mapped == 2 else 2)


@pytest.mark.mesh
@both
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def test_meshes(name, axis_type):
    function, mesh = getattr(jaxops, name), mesh_of(axis_type)
    by_shard = jax.shard_map(function, mesh=mesh, in_specs=P("batch"), out_specs=P("batch"))
    for run, spec in ((function, P("batch", "model")), (by_shard, P("batch"))):
        x = jax.device_put(LOGITS, NamedSharding(mesh, spec))
        with jax.set_mesh(mesh):
            compiled = jax.jit(run).lower(x).compile()
            assert_right(name, compiled(x))
        assert largest_result(compiled.as_text(), MOVES_DATA) == 0
