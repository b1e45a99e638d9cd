import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.extend.random import threefry2x32_p
from numpy.testing import assert_allclose, assert_array_equal

import jaxops
from catalog import definitions
from jaxops._testing.compiling import quick_jit

KEY = np.uint32([3, 5])


def mask_of(shape, key=KEY, rate=0.5, **options):
    return jaxops.dropout(jnp.ones(shape), key, rate, return_mask=True, **options)[1]


@settings(max_examples=20)
@given(
    shape=st.sampled_from([(), (0, 3), (4097,), (3, 5, 7)]),
    seed=st.integers(0, 2**31 - 1),
    rate=st.floats(0, 1),
    wide=st.booleans(),
)
def test_the_mask_is_bernoulli(shape, seed, rate, wide):
    with jax.enable_x64(wide):
        key = jax.random.key(seed)
        assert_array_equal(mask_of(shape, key, rate), definitions.mask(key, rate, shape))


def test_the_default_mask_never_changes():
    """Stored keys must keep their masks. These bits are from `jax.random.bernoulli`."""
    assert np.packbits(mask_of(64, jax.random.key(0), 0.3)).tobytes().hex() == "3f5c3acff7ef3ebe"


def test_the_keep_probability_is_rounded_like_flax():
    draws = np.asarray(jax.random.uniform(KEY, (256,)))
    for draw in np.float64(draws[draws < 0.2][:8]):
        for rate in (1 - draw - 2e-8, 1 - draw + 2e-8):
            assert_array_equal(mask_of(256, rate=float(rate)), definitions.mask(KEY, rate, (256,)))


@pytest.mark.parametrize("impl", ["rbg", "unsafe_rbg"])
def test_other_kinds_of_key(impl):
    key = jax.random.key(1, impl=impl)
    assert_array_equal(mask_of((9, 7), key), definitions.mask(key, 0.5, (9, 7)))
    assert_allclose(jaxops.rrelu(-jnp.ones(9), key, 0, 1), -jax.random.uniform(key, (9,)), 1e-6)
    assert 0.4 < mask_of(1000, key, generator="fast").mean() < 0.6


def test_unpartitionable_threefry():
    with jax.threefry_partitionable(False):
        assert_array_equal(mask_of((9, 7)), definitions.mask(KEY, 0.5, (9, 7)))


def test_the_key_reuse_checker_accepts_the_backward_pass():
    with jax.debug_key_reuse(True):
        gradient = jax.jit(jax.grad(lambda x, key: jaxops.dropout(x, key).sum()))
        result = gradient(jnp.ones(8), jax.random.wrap_key_data(KEY))
    assert_array_equal(result, 2 * definitions.mask(KEY, 0.5, (8,)))


@pytest.mark.parametrize("shape", [(70_001, 70_003), (5, 40_009, 50_021)])
def test_counters_beyond_32_bits(shape, pytestconfig):
    """The compiler draws only the corner that is asked for, so nothing large is allocated."""
    if pytestconfig.getoption("--variants") not in (None, "cpu"):
        pytest.skip("about the CPU's own variant")
    corner = tuple(slice(size - 4, size) for size in shape)
    compiled = jax.jit(lambda key: mask_of(shape, key)[corner]).lower(KEY).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 2**20
    index = np.ravel_multi_index(np.mgrid[corner], shape)
    assert index.max() > 2**32
    words = (np.uint32(index >> 32), np.uint32(index & 0xFFFFFFFF))
    first, second = threefry2x32_p.bind(*(jnp.full(index.shape, k) for k in KEY), *words)
    assert_array_equal(compiled(KEY), np.asarray(first ^ second) < 2**31)


def test_broadcast_dims_share_a_draw():
    expected = np.broadcast_to(definitions.mask(KEY, 0.5, (4, 1, 6, 1)), (4, 5, 6, 7))
    assert_array_equal(mask_of((4, 5, 6, 7), broadcast_dims=(1, -1)), expected)


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_half_precision_has_the_same_mask_and_one_rounding(dtype):
    x = np.linspace(-9, 9, 500).astype(dtype)
    expected = definitions.dropout(np.float64(x), KEY, 0.1)
    y = jaxops.dropout(x, KEY, 0.1)
    assert y.dtype == dtype
    assert_allclose(np.float64(y), expected, float(jnp.finfo(dtype).eps) * 0.501)


def test_dropped_elements_are_exactly_zero():
    y, pull = jax.vjp(lambda x: jaxops.dropout(x, KEY), jnp.full(32, jnp.nan))
    kept = definitions.mask(KEY, 0.5, (32,))
    assert_array_equal(y, np.where(kept, np.nan, 0))
    assert_array_equal(pull(jnp.full(32, jnp.inf))[0], np.where(kept, np.inf, 0))


@pytest.mark.parametrize("function", [jaxops.dropout, jaxops.alpha_dropout])
def test_modes_without_a_key(function):
    x = np.float32([1, -2, np.inf])
    y, mask = function(x, deterministic=True, return_mask=True)
    assert_array_equal(y, x)
    assert mask.all()
    assert_array_equal(function(x, rate=0), x)
    assert_array_equal(function(x, rate=1), 0)


@pytest.mark.parametrize("name", ["dropout", "alpha_dropout"])
def test_a_traced_rate_and_switch(name):
    x = np.linspace(-1, 1, 32, dtype="f")
    run = quick_jit(lambda rate, off: getattr(jaxops, name)(x, KEY, rate, deterministic=off))
    assert_array_equal(run(0.25, True), x)
    assert_allclose(run(0.25, False), getattr(definitions, name)(x, KEY, 0.25), atol=1e-6)
    assert_array_equal(run(1.0, False), 0)


def test_the_rate_has_no_gradient():
    assert jax.grad(lambda rate: jaxops.dropout(jnp.ones(8), KEY, rate).sum())(0.5) == 0


def test_alpha_dropout_preserves_mean_and_variance():
    y = jaxops.alpha_dropout(np.random.default_rng(0).normal(size=400_000), KEY, 0.3)
    assert_allclose([y.mean(), y.var()], [0, 1], atol=0.01)


def test_rrelu_has_slope_one_at_zero_and_the_mean_slope_when_deterministic():
    x = np.float32([-1, 0, 1])
    assert jax.grad(lambda x: jaxops.rrelu(x, KEY).sum())(x)[1] == 1
    assert_allclose(jaxops.rrelu(x, deterministic=True), [-11 / 48, 0, 1], 1e-6)
    assert_allclose(jax.jit(jaxops.rrelu)(x, KEY, deterministic=True), [-11 / 48, 0, 1], 1e-6)


@pytest.mark.parametrize("generator", ["jax", "fast"])
def test_a_mapped_branch_compiles_quietly(generator, capfd):
    def maybe(x, key, train):
        return jax.lax.cond(train, lambda: jaxops.dropout(x, key, generator=generator), lambda: x)

    x, keys = jnp.ones((2, 8, 64)), jax.random.split(jax.random.key(0))
    y = jax.jit(jax.vmap(maybe))(x, keys, jnp.array([True, False]))
    assert (set(np.unique(y[0])), set(np.unique(y[1]))) == ({0, 2}, {1})
    assert capfd.readouterr().err == ""


def test_the_gradient_in_float8():
    x, key = jnp.ones(16, jnp.float8_e4m3fn), jax.random.key(0)
    (gradient,) = jax.vjp(lambda x: jaxops.dropout(x, key), x)[1](x)
    assert_array_equal(np.float32(gradient), 2 * jax.random.bernoulli(key, 0.5, x.shape))
