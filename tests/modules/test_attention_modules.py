"""The stand-ins for Flax's attention, against Flax, over random arguments."""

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
from jaxops._base.settings import assumed_platform
from jaxops._testing.compiling import quick_jit
from tests.contract.rows import assert_close, case
from tests.platforms import four_devices, variants_of

X, MEMORY = (np.float32(np.random.default_rng(n).normal(size=(2, n, 8))) for n in (5, 7))
KEY = jax.random.key(0)
seeds = pytest.mark.parametrize("seed", [case(seed, always=seed == 0) for seed in range(12)])


def some(rng, function, choices):
    """Draws one value for about half of the arguments that this Flax's `function` takes."""
    accepted = inspect.signature(function).parameters
    drawn = {name: values[rng.integers(len(values))] for name, values in choices.items()}
    return {name: value for name, value in drawn.items() if rng.random() < 0.5 and name in accepted}


def arguments(seed, module):
    """Those of the constructor and of a call. The masks leave some queries without a key."""
    rng = np.random.default_rng(seed)
    fields = {
        "out_features": [3],
        "num_kv_heads": [1, 2],
        "broadcast_dropout": [False],
        "use_bias": [False],
        "normalize_qk": [True],
        "precision": ["highest"],
        "force_fp32_for_softmax": [True],
    }
    fields = some(rng, module.__init__, fields) | {
        "dropout_rate": 0.3 * (seed % 3 < 2),
        "qkv_features": 16,
    }
    inputs = [X, MEMORY][: 1 + seed % 2]
    mask = rng.random((2, 1, 5, inputs[-1].shape[1])) < 0.3
    call = some(rng, module.__call__, {"is_causal": [True], "sow_weights": [False, False, True]})
    call |= {"mask": [mask, np.float32(mask), mask[0, 0], None][seed % 4]}
    return fields, inputs, call | {"deterministic": seed % 5 == 4}


def assert_alike(sides):
    """Each side is a function of the parameters, and those. Each gets the other's."""
    (ours, our_start), (theirs, their_start) = sides
    jax.tree.map(np.testing.assert_array_equal, our_start, their_start)

    def run(apply, parameters):
        y, pull = jax.vjp(apply, parameters)
        return y, pull(jax.tree.map(jnp.cos, y))

    assert_close(*quick_jit(lambda: (run(ours, their_start), run(theirs, our_start)))(), 2e-5)


@seeds
def test_linen(seed):
    name = ("MultiHeadAttention", "MultiHeadDotProductAttention")[seed % 2]
    fields, inputs, call = arguments(seed, getattr(flax.linen, name))

    def side(nn):
        class Model(nn.Module):  # A child's keys and parameters depend on its class's name.
            @nn.compact
            def __call__(self):
                return getattr(nn, name)(4, **fields)(*inputs, **call)

        variables = {"params": quick_jit(Model().init)(KEY)["params"]}
        stored = flax.serialization.from_bytes(variables, flax.serialization.to_bytes(variables))
        return lambda v: Model().apply(v, rngs={"dropout": KEY}, mutable="intermediates"), stored

    assert_alike(map(side, (jaxops.linen, flax.linen)))


@seeds
def test_nnx(seed):
    fields, inputs, call = arguments(seed, flax.nnx.MultiHeadAttention)

    def side(nnx):
        module = nnx.MultiHeadAttention(4, 8, decode=False, rngs=nnx.Rngs(0), **fields)
        graph, parameters, rest = nnx.split(module, nnx.Param, ...)
        return lambda p: nnx.merge(graph, p, rest, copy=True)(*inputs, **call), parameters

    assert_alike(map(side, (jaxops.nnx, flax.nnx)))


@pytest.mark.parametrize("flavor", [jaxops.nnx, jaxops.linen], ids=["nnx", "linen"])
def test_the_modules_run_on_ours(flavor):
    def run():
        if flavor is jaxops.nnx:
            return flavor.MultiHeadAttention(4, 8, decode=False, rngs=flavor.Rngs(0))(X)
        return flavor.MultiHeadAttention(4).init_with_output(KEY, X)[0]

    assert "jaxops.dot_product_attention" in jax.jit(run).lower().as_text(debug_info=True)


@pytest.mark.parametrize(
    "options", [{}, {"force_fp32_for_softmax": True}, {"dtype": jnp.float32}], ids=str
)
@pytest.mark.parametrize("keys", [8, 2050])
def test_linens_result_dtypes(keys, options):
    x = jax.ShapeDtypeStruct((keys, 1, 4), jnp.bfloat16)
    ours, theirs = (
        jax.eval_shape(lambda x, nn=nn: nn.dot_product_attention(x, x, x, **options), x)
        for nn in (jaxops.linen, flax.linen)
    )
    assert ours == theirs


def test_decoding_gives_one_causal_pass():
    ours, theirs = (
        nnx.MultiHeadAttention(4, 8, rngs=nnx.Rngs(0)) for nnx in (jaxops.nnx, flax.nnx)
    )
    ours.init_cache(X.shape)
    step = flax.nnx.jit(lambda module, x: module(x, decode=True, is_causal=True))
    found = jnp.concatenate([step(ours, X[:, i : i + 1]) for i in range(5)], 1)
    assert_close(found, theirs(X, mask=np.tri(5), decode=False), 1e-5)


@pytest.mark.slow
def test_linens_cache_is_flaxs():
    def decoded(nn):
        module = nn.MultiHeadAttention(4, decode=True)
        variables, results = module.init(KEY, X), []
        for i in range(3):
            y, cache = module.apply(variables, X[:, i : i + 1], mutable="cache")
            variables, results = variables | cache, [*results, y]
        return results, variables

    assert_close(decoded(jaxops.linen), decoded(flax.linen), 1e-5)


@pytest.mark.mesh
@pytest.mark.parametrize(
    ("platform", "batch", "dtype", "is_ours"),
    [
        ("cpu", 1, "bfloat16", True),
        ("tpu", 16, "bfloat16", False),
        ("tpu", 17, "bfloat16", True),
        ("gpu", 8, "float32", False),
        ("gpu", 9, "float32", True),
    ],
)
def test_an_accelerator_keeps_stocks_code_while_its_scores_fit(platform, batch, dtype, is_ours):
    """Each of a mesh's 4 devices may hold 2 GiB of them. Without a mesh, only one counts."""

    def takes_ours(heads):
        x = jax.ShapeDtypeStruct((batch, 4096, heads, 4), dtype)
        program = jax.make_jaxpr(lambda x: jaxops.linen.dot_product_attention(x, x, x))(x)
        return "jaxops_opaque" in str(program)

    with variants_of(platform):
        assert takes_ours(heads=4) == is_ours
        with jax.set_mesh(jax.sharding.Mesh(four_devices(), "d")):
            assert takes_ours(heads=16) == is_ours


def test_a_causal_flag_and_a_mask_that_leave_a_query_no_key_under_dropout():
    query, key = X.reshape(2, 5, 2, 4), MEMORY.reshape(2, 7, 2, 4)
    mask = np.broadcast_to(np.arange(7) > 1, (5, 7))
    options = {"mask": mask, "is_causal": True, "dropout_rng": KEY, "dropout_rate": 0.3}
    sides = (nnx.dot_product_attention for nnx in (jaxops.nnx, flax.nnx))
    assert_close(*(quick_jit(lambda f=f: f(query, key, key, **options))() for f in sides), 1e-5)


@pytest.mark.parametrize("flavor", [jaxops.linen, jaxops.nnx], ids=["linen", "nnx"])
@pytest.mark.parametrize("platform", ["cpu", "tpu"])  # On the latter, Flax's code would run.
def test_the_edges_of_attentions_dropout(flavor, platform):
    value = np.float32([1, 2, 4, 8]).reshape(1, 4, 1, 1)

    def attend(rate, key=KEY, **options):
        with assumed_platform(platform):
            return flavor.dot_product_attention(
                0 * value, value, value, dropout_rate=rate, dropout_rng=key, **options
            )

    for rate in (-0.25, np.nan, 1.5):
        with pytest.raises(ValueError, match=r"`dropout_rate` must be in \[0, 1\]"):
            attend(rate)
    with pytest.raises(ValueError, match="`dropout_rng` is None"):
        attend(0.5, None)
    with pytest.raises(TypeError, match="`dropout_rng` must be a PRNG key"):
        attend(0.5, 7)
    np.testing.assert_array_equal(attend(1.0), 0 * value)
    np.testing.assert_allclose(attend(1.0, deterministic=True), 3.75 + 0 * value)
