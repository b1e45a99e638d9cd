"""Every constructor and call argument of Flax's norms, against Flax."""

import dataclasses
import functools
import inspect

import flax.linen
import flax.nnx
import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops.linen
import jaxops.nnx
from jaxops._testing.compiling import quick_jit
from jaxops._testing.residuals import saved_bytes
from tests.contract import rows
from tests.contract.rows import assert_close
from tests.platforms import four_devices

pytestmark = pytest.mark.slow
X = np.float32(np.random.default_rng(0).normal(1, 2, (4, 3, 5, 8)))
RANDOM = jax.nn.initializers.normal(1.0)
NAMES = ["RMSNorm", "LayerNorm", "GroupNorm"]
# A case runs wherever the installed Flax takes its arguments.
CASES = [
    {},
    {"epsilon": 0.5, "use_fast_variance": False},
    {"dtype": jnp.bfloat16},
    {"param_dtype": jnp.bfloat16, "input": jnp.bfloat16},
    {"input": jnp.bfloat16},
    {"input": np.int32},
    {"use_scale": False},
    {"use_bias": False},
    {"reduction_axes": (1, -1)},
    {"reduction_axes": (1, 2), "feature_axes": -1},
    {"axis_name": "devices"},
    {"axis_name": "devices", "axis_index_groups": None, "use_fast_variance": False},
    {"mask": X > 0},
    {"mask": X > -1, "axis_name": "devices"},
    {"num_groups": None, "group_size": 2},
    {"force_float32_reductions": False},
    {"scale_metadata": {"note": "kept"}},
    {"bias_metadata": {"note": "kept"}},
    {"promote_dtype": lambda arrays, dtype: jax.tree.map(lambda a: 2 * a, arrays)},
]


def accepted(name, flavor):
    return set(inspect.signature(getattr(flavor, name).__init__).parameters) | {"input", "mask"}


def cases(flavor):
    def runs(name, case):
        if name == "GroupNorm" and "reduction_axes" in case:
            # Given these axes, NNX's own mixes up the groups' statistics. Linen's is right.
            return flavor is flax.linen and set(case) <= accepted(name, flavor)
        return set(case) <= accepted(name, flavor)

    found = [
        rows.case(name, case, always=i == j % 6, id="-".join([name, *case]))
        for i, name in enumerate(NAMES)
        for j, case in enumerate(CASES)
        if runs(name, case)
    ]
    return pytest.mark.parametrize(("name", "case"), found)


def prepared(name, case, flavor):
    options = {"num_groups": 2, "scale_init": RANDOM, "bias_init": RANDOM}
    options = {k: v for k, v in options.items() if k in accepted(name, flavor)} | case
    return X.astype(options.pop("input", X.dtype)), options.pop("mask", None), options


def compare(results):
    """`results` maps each of the two libraries to its function of the parameters, and those."""

    def run(apply, parameters):
        y, pull = jax.vjp(
            jax.vmap(lambda p, _: apply(p), (None, 0), axis_name="devices"), parameters, np.ones(2)
        )
        return y, pull(jnp.cos(jnp.arange(y.size)).reshape(y.shape).astype(y.dtype))[0]

    (ours, our_start), (theirs, their_start) = results
    jax.tree.map(np.testing.assert_array_equal, our_start, their_start)
    both = quick_jit(lambda: (run(ours, their_start), run(theirs, our_start)))()
    found, expected = map(jax.tree.leaves, both)
    assert [a.dtype for a in found] == [a.dtype for a in expected]
    is_half = any(a.dtype == jnp.bfloat16 for a in found)
    assert_close(*jax.tree.map(np.float32, (found, expected)), 2e-2 if is_half else 2e-5)


@cases(flax.nnx)
def test_nnx(name, case):
    x, mask, options = prepared(name, case, flax.nnx)

    def side(nnx):
        graph, state = nnx.split(getattr(nnx, name)(8, rngs=nnx.Rngs(0), **options))
        return lambda state: nnx.merge(graph, state)(x, mask=mask), state

    compare(map(side, (jaxops.nnx, flax.nnx)))


@cases(flax.linen)
def test_linen(name, case):
    x, mask, options = prepared(name, case, flax.linen)

    def side(nn):
        module = getattr(nn, name)(**options)
        variables = module.clone(axis_name=None).init(jax.random.key(0), x)
        stored = flax.serialization.from_bytes(variables, flax.serialization.to_bytes(variables))
        return lambda variables: module.apply(variables, x, mask=mask), stored

    compare(map(side, (jaxops.linen, flax.linen)))


@pytest.mark.parametrize("flavor", [flax.nnx, flax.linen])
@pytest.mark.parametrize("name", NAMES)
def test_the_cases_cover_every_argument(name, flavor):
    always = {"self", "parent", "name", "rngs", "num_features", "scale_init", "bias_init"}
    assert accepted(name, flavor) <= always.union(*CASES)


def test_an_nnx_group_norm_over_some_axes():
    options = {"num_groups": 2, "reduction_axes": (1, -1)}
    expected, _ = flax.linen.GroupNorm(**options).init_with_output(jax.random.key(0), X)
    assert_close(jaxops.nnx.GroupNorm(8, rngs=flax.nnx.Rngs(0), **options)(X), expected, 2e-5)


def test_parameters_over_several_axes():
    module = flax.linen.LayerNorm(reduction_axes=(1, 3), feature_axes=(3, 1), scale_init=RANDOM)
    ours = jaxops.linen.LayerNorm(
        **{f.name: getattr(module, f.name) for f in dataclasses.fields(module)}
    )
    variables = module.init(jax.random.key(0), X)
    assert_close(ours.apply(variables, X), module.apply(variables, X), 2e-5)


@pytest.mark.parametrize("mask", [None, np.ones(X.shape, bool)])
def test_scale_offset(mask):
    options = {"scale_offset": 1.0, "scale_init": jax.nn.initializers.zeros}
    expected = X / np.sqrt(np.mean(X * X, -1, keepdims=True) + 1e-6)
    assert_close(jaxops.nnx.RMSNorm(8, rngs=flax.nnx.Rngs(0), **options)(X, mask), expected, 1e-6)
    found, _ = jaxops.linen.RMSNorm(**options).init_with_output(jax.random.key(0), X, mask=mask)
    assert_close(found, expected, 1e-6)


@pytest.mark.parametrize(
    ("options", "factor"), [({}, 1), ({"scale_init": jax.nn.initializers.ones}, 2)]
)
def test_a_new_norm_with_an_offset_starts_neutral(options, factor):
    x, options = np.float32([3, -4]), options | {"scale_offset": 1.0}
    in_nnx = jaxops.nnx.RMSNorm(2, rngs=flax.nnx.Rngs(0), **options)(x)
    in_linen = jaxops.linen.RMSNorm(**options).init_with_output(jax.random.key(0), x)[0]
    assert_close([in_nnx, in_linen], [factor * np.array([0.848528, -1.131371])] * 2, 1e-6)


@pytest.mark.mesh
def test_a_mask_or_several_devices_cost_no_accuracy():
    x, expected = (
        np.float32([3000, 3000.25, 3000.75, 3001]),
        [-1.264907, -0.632454, 0.632454, 1.264907],
    )
    plain = {"use_scale": False, "use_bias": False}
    masked = quick_jit(lambda x: jaxops.linen.LayerNorm(**plain).apply({}, x, mask=x > 0))(x)
    split = jax.shard_map(
        lambda x: jaxops.linen.LayerNorm(axis_name="d", **plain).apply({}, x),
        mesh=jax.sharding.Mesh(four_devices()[:2], "d"),
        in_specs=jax.P("d"),
        out_specs=jax.P("d"),
    )
    assert_close([masked, quick_jit(split)(x)], [np.array(expected)] * 2, 2e-6)


def test_what_is_masked_spoils_no_gradient():
    norm = jaxops.nnx.LayerNorm(4, epsilon=1e-5, rngs=flax.nnx.Rngs(0))
    norm.bias = flax.nnx.data(None)
    found = quick_jit(jax.grad(lambda x: norm(x, mask=np.arange(4) < 3)[0]))(
        np.float32([1, 2, 6, np.nan])
    )
    assert_close(found, np.array([0.176347, -0.220433, 0.044086, 0]), 1e-6)

    def first(scale):
        x, mask = np.float32([[1, 2, 6], [0, 0, np.inf]]), np.array([[True], [False]])
        return jaxops.linen.RMSNorm().apply({"params": {"scale": scale}}, x, mask=mask)[0, 0]

    assert_close(
        quick_jit(jax.grad(first))(np.ones(3, np.float32)), np.array([0.270501, 0, 0]), 1e-6
    )


@pytest.mark.mesh
@pytest.mark.parametrize("mask", [None, np.arange(8) != 2], ids=["whole", "masked"])
def test_groups_of_devices_have_their_own_statistics(mask):
    def run(nn):
        norm = nn.LayerNorm(axis_name="d", axis_index_groups=[[0, 1], [2, 3]], use_scale=False)
        on_shard = functools.partial(norm.apply, {"params": {"bias": X[0, 0, 0]}}, mask=mask)
        options = {"in_specs": jax.P("d"), "out_specs": jax.P("d"), "check_vma": False}
        mesh = jax.sharding.Mesh(four_devices(), "d")
        return quick_jit(jax.shard_map(on_shard, mesh=mesh, **options))(X)

    assert_close(run(jaxops.linen), run(flax.linen), 2e-5)


def masked_layers(nn, x, mask, layers=1):
    norm = nn.LayerNorm()
    variables = {"params": dict.fromkeys(["scale", "bias"], jnp.ones(x.shape[-1]))}
    return functools.reduce(lambda x, _: norm.apply(variables, x, mask=mask), range(layers), x)


def test_a_mask_keeps_only_the_input_and_itself():
    x, mask = np.ones((64, 256), np.float32), np.ones((64, 256), bool)
    saved = saved_bytes(lambda x: masked_layers(jaxops.linen, x, mask), x)
    assert saved < 1.05 * (x.nbytes + mask.nbytes)


def test_a_mask_under_debug_infs():
    def slopes(nn):
        return jax.grad(lambda x: jnp.sin(masked_layers(nn, x, X > -1)).sum())(X)

    with jax.debug_infs(True), jax.debug_nans(True):
        found = slopes(jaxops.linen)
    assert_close(found, quick_jit(lambda: slopes(flax.linen))(), 2e-5)


def test_second_derivatives_under_a_mask():
    def curvature(nn):
        slopes = jax.grad(lambda x: jnp.sin(masked_layers(nn, x, X > -1)).sum())
        return quick_jit(lambda x: jax.jvp(slopes, (x,), (jnp.cos(x),)))(X)

    assert_close(curvature(jaxops.linen), curvature(flax.linen))


def test_a_mask_of_the_wrong_shape_is_named():
    with pytest.raises(ValueError, match="`mask` has shape"):
        masked_layers(jaxops.linen, X, np.ones(7, bool))
