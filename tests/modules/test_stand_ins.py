"""`from jaxops import nnx` and `from jaxops import linen as nn`."""

import functools
import importlib

import flax.linen
import flax.nnx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxops.linen
import jaxops.nnx
from catalog import definitions, models, samples
from jaxops._testing.compiling import quick_jit
from jaxops._testing.residuals import saved_bytes
from tests.contract.rows import case
from tests.modules.inputs import LABELS, X
from tests.platforms import four_devices

both = pytest.mark.parametrize(
    ("ours", "theirs"), [(jaxops.nnx, flax.nnx), (jaxops.linen, flax.linen)], ids=["nnx", "linen"]
)


@both
def test_every_name_is_ours_or_flaxs_own(ours, theirs):
    names = [name for name in dir(theirs) if not name.startswith("_")]
    replaced = {name for name in names if getattr(ours, name) is not getattr(theirs, name)}
    classes = {
        "Dropout",
        "PReLU",
        "RMSNorm",
        "LayerNorm",
        "GroupNorm",
        "Embed",
        "MultiHeadAttention",
    }
    classes |= {"MultiHeadDotProductAttention", "SelfAttention"} if ours is jaxops.linen else set()
    replaced -= {"dot_product_attention", "softmax", "relu"}
    assert classes | {"gelu", "silu", "softplus"} <= replaced
    assert all(getattr(ours, name) is getattr(jaxops.nn, name) for name in replaced - classes)
    assert all(issubclass(getattr(ours, name), getattr(theirs, name)) for name in classes)
    for name in classes:
        subclass = type(ours.Dropout)(name, (getattr(ours, name),), {"__module__": __name__})
        assert issubclass(getattr(theirs, name), getattr(ours, name))
        assert not issubclass(getattr(theirs, name), subclass)
        assert not issubclass(theirs.BatchNorm, getattr(ours, name))


@pytest.mark.parametrize(
    "name",
    ["nnx.initializers", "nnx.bridge", "nnx.nn.dtypes", "linen.initializers", "linen.partitioning"],
)
def test_submodules_are_flaxs(name):
    flavor, *path = name.split(".")
    found = importlib.import_module(f"jaxops.{name}")
    assert found is functools.reduce(getattr, path, getattr(flax, flavor))
    assert found is functools.reduce(getattr, path, getattr(jaxops, flavor))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_softmax_keeps_its_results_at_the_edges(dtype):
    inf, top = np.inf, float(jnp.finfo(dtype).max)
    x = [[-inf] * 3, [inf, top, inf], [top, -top, 0], [-top] * 3, [0, 0, np.nan], [np.nan, 0, 0]]
    where = np.array([[True] * 3] * 4 + [[True, True, False]] * 2)
    expected = [
        [0, 0, 0],
        [0.5, 0, 0.5],
        [1, 0, 0],
        [1 / 3] * 3,
        [0.5, 0.5, 0],
        [np.nan, np.nan, 0],
    ]
    y, pull = jax.vjp(lambda x: jaxops.linen.softmax(x, 0, where.T), jnp.array(x, dtype).T)
    assert_array_equal(np.float32(y.T), np.float32(jnp.array(expected, dtype)))
    gradient = pull(jnp.zeros_like(y).at[0].set(1))[0].T
    expected = [[0, 0, 0], [0.25, 0, -0.25], [0, 0, 0], [2 / 9, -1 / 9, -1 / 9], [0.25, -0.25, 0]]
    assert_allclose(np.float32(gradient[:5]), expected, atol=1e-3)


@pytest.mark.parametrize("axis", [-1, (0, 1), None])
def test_softmax_has_stocks_derivatives_in_a_scan(axis):
    def curvature(softmax):
        def f(x):
            return jax.lax.scan(lambda h, _: (softmax(3 * h, axis), None), x, length=2)[0][0, 0]

        return quick_jit(jax.hessian(f))(X)

    assert_allclose(curvature(jaxops.nnx.softmax), curvature(flax.nnx.softmax), 1e-4, 1e-6)


def test_a_class_filter_finds_flaxs_layers_too():
    model = flax.nnx.Sequential(flax.nnx.Dropout(0.5), jaxops.nnx.Dropout(0.5))
    model.set_attributes(jaxops.nnx.Dropout, deterministic=True)
    assert [layer.deterministic for layer in model.layers] == [True, True]


def test_an_idle_dropout_needs_no_rate():
    assert_array_equal(jaxops.nnx.Dropout(None, deterministic=True)(X), X)
    assert_array_equal(jaxops.linen.Dropout(None, deterministic=True).apply({}, X), X)


@pytest.mark.parametrize(
    "model", [case(m, always=m is models.convolutional, id=m.__name__) for m in models.MODELS]
)
def test_a_model_trains_alike_under_both_imports(model):
    def run(side):
        init, step, data = models.training(model, side, 4, width=16)
        start = state = quick_jit(init)()
        step, losses = quick_jit(step), []
        for _ in range(4):
            loss, state = step(state, *samples.drawn(data))
            losses.append(loss)
        return start[0], losses

    (our_start, ours), (their_start, theirs) = run("jaxops"), run("stock")
    jax.tree.map(assert_array_equal, our_start, their_start)
    assert_allclose(ours, theirs, 2e-5)


def test_prelu_takes_the_slopes_that_flax_takes():
    slopes = jnp.full(4, 0.25)
    assert_array_equal(jaxops.nnx.PReLU(slopes)(X), flax.nnx.PReLU(slopes)(X))
    loaded = jaxops.nnx.PReLU()
    loaded.negative_slope = flax.nnx.Param(slopes[:1])
    assert_array_equal(loaded(X), np.maximum(X, X / 4))


def test_dropout_passes_integers_in_evaluation():
    assert jaxops.nnx.Dropout(0.5, deterministic=True)(LABELS).dtype == LABELS.dtype
    assert jaxops.linen.Dropout(0.5, deterministic=True).apply({}, LABELS).dtype == LABELS.dtype


def test_the_head_takes_metadata_and_promote_dtype():
    head = jaxops.nnx.LinearCrossEntropy(
        4,
        5,
        kernel_metadata={"note": "kernel"},
        bias_metadata={"note": "bias"},
        promote_dtype=lambda arrays, dtype: [2 * a for a in arrays],
        rngs=flax.nnx.Rngs(0),
    )
    assert (head.kernel.note, head.bias.note) == ("kernel", "bias")
    assert_allclose(head.logits(X), 4 * X @ head.kernel[...], 1e-5, 1e-6)


@pytest.mark.parametrize("transposed", [False, True])
def test_the_heads_calls(transposed):
    options = {"ignore_index": -100, "transposed": transposed, "softcap": 3.0}
    head = jaxops.nnx.LinearCrossEntropy(4, 5, optimize="memory", rngs=flax.nnx.Rngs(0), **options)
    kernel = np.float64(head.kernel[...])
    variables = {"params": {"kernel": head.kernel[...], "bias": head.bias[...]}}
    bound = jaxops.linen.LinearCrossEntropy(5, **options).bind(variables)
    each = {"reduction": "none", "return_stats": True}
    losses, stats = definitions.linear_cross_entropy(X, kernel, LABELS, **each, **options)
    log_probs = definitions.linear_log_probs(X, kernel, LABELS, temperature=2.0, **options)
    for module in (head, bound):
        found = module(X, LABELS, **each)
        assert_allclose([found[0], *found[1]], [losses, *stats], 1e-5)
        assert_allclose(module.log_probs(X, LABELS, temperature=2.0), log_probs, 1e-5)


def _embedded(nn, table, ids):
    return nn.Embed(8, 4).apply({"params": {"embedding": table}}, ids)


def _normalized(nn, scale, x):
    return nn.RMSNorm().apply({"params": {"scale": scale}}, x)


@pytest.mark.mesh
@pytest.mark.parametrize(
    ("apply", "arrays", "specs"),
    [
        (_embedded, (np.ones((8, 4), "f"), np.arange(6)), (jax.P(None, "m"), jax.P())),
        (_normalized, (np.ones(4, "f"), np.ones((6, 4), "f")), (jax.P("m"), jax.P("d"))),
        (
            lambda nn, q, v: nn.dot_product_attention(q, q, v),
            (np.ones((2, 3, 2, 4), "f"),) * 2,
            (jax.P("d"), jax.P("d", None, None, "m")),
        ),
    ],
)
def test_a_result_has_flaxs_type_on_an_explicit_mesh(apply, arrays, specs):
    mesh = jax.make_mesh(
        (2, 2), ("d", "m"), (jax.sharding.AxisType.Explicit,) * 2, devices=four_devices()
    )
    with jax.set_mesh(mesh):
        placed = jax.device_put(arrays, specs)
        ours, theirs = (apply(nn, *placed) for nn in (jaxops.linen, flax.linen))
    assert jax.typeof(ours) == jax.typeof(theirs)
    np.testing.assert_allclose(ours, theirs, 1e-6)


def test_a_bfloat16_softmax_is_rounded_once_and_keeps_only_its_input():
    x = jnp.asarray(np.random.default_rng(0).normal(0, 3, (16, 64)), jnp.bfloat16)
    e = np.exp(np.float64(x))
    assert_allclose(np.float64(jaxops.linen.softmax(x)), e / e.sum(-1, keepdims=True), 2**-8)
    assert saved_bytes(jaxops.linen.softmax, x) == x.nbytes
