import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxops
from catalog import definitions
from tests.platforms import every_platform, lowered_for, variants_of

ROWS, WIDTH = 6, 96
NORMS = {
    "rms_norm": lambda m, x, scale: m.rms_norm(x, scale),
    "layer_norm": lambda m, x, scale: m.layer_norm(x, scale, scale),
    "group_norm": lambda m, x, scale: m.group_norm(x, 3, scale, scale),
}
every_norm = pytest.mark.parametrize("name", NORMS)


def by_derivation(name, x, scale, g):
    """The gradients of `x` and of the scale, which is the bias too, in float64."""
    rows = x.reshape(len(x), 3 if name == "group_norm" else 1, -1)
    h = (g * scale).reshape(rows.shape)
    mean = functools.partial(np.mean, axis=-1, keepdims=True)
    if name != "rms_norm":
        rows, h = rows - mean(rows), h - mean(h)
    spread = np.sqrt(mean(rows**2) + 1e-6)
    u = rows / spread
    d_scale = (g * (u.reshape(x.shape) + (name != "rms_norm"))).sum(0)
    return ((h - u * mean(h * u)) / spread).reshape(x.shape), d_scale


def with_gradients(name, x, scale, g):
    y, pull = jax.vjp(functools.partial(NORMS[name], jaxops), x, scale)
    return y, *pull(g)


@functools.cache
def compiled(name, platform, rows=ROWS):
    types = [jax.ShapeDtypeStruct(shape, "f") for shape in ((rows, WIDTH), (WIDTH,), (rows, WIDTH))]
    with variants_of(platform):
        return jax.jit(functools.partial(with_gradients, name)).lower(*types).compile()


def check(name, run, x, tolerance=1e-5):
    rng = np.random.default_rng(1)
    scale, g = (rng.normal(size=shape).astype(x.dtype) for shape in (x.shape[1:], x.shape))
    wide = [np.float64(a) for a in (x, scale, g)]
    expected = NORMS[name](definitions, *wide[:2]), *by_derivation(name, *wide)
    for found, truth in zip(run(x, scale, g), expected, strict=True):
        assert found.dtype == x.dtype
        error = abs(np.float64(found) - truth)
        assert (error <= tolerance * abs(truth).max(-1, keepdims=True) + 1e-36).all()


@every_norm
@pytest.mark.parametrize("platform", ["cpu", "gpu"])
@settings(max_examples=40)
@given(
    size=st.integers(-30, 31),
    offset=st.sampled_from([0, 1, 1.7, -30, 1e3, 1e6]),
    seed=st.integers(0, 9),
)
def test_any_size_and_any_mean(name, platform, size, offset, seed):
    x = (np.random.default_rng(seed).normal(size=(ROWS, WIDTH)) + offset) * 10.0**size
    x[0] /= 10.0**size  # One ordinary row beside the others.
    check(name, compiled(name, platform), np.float32(x))


@pytest.mark.parametrize("mean", [1e-3, 1e-5, 1e-25])
def test_a_spread_far_below_the_mean_and_epsilon(mean):
    x = np.float32(mean * (1 + 1e-5 * np.random.default_rng(0).normal(size=(ROWS, 768))))
    truth = definitions.layer_norm(np.float64(x))
    np.testing.assert_allclose(jaxops.layer_norm(x), truth, 0, 1e-5 * abs(truth).max())


@pytest.mark.parametrize("name", ["rms_norm", "layer_norm"])
@pytest.mark.parametrize("platform", ["cpu", "gpu"])
def test_extreme_cotangents(name, platform):
    """Without epsilon, scaling `x` and the cotangent scales the gradient by their ratio."""
    x, g = np.random.default_rng(0).normal(size=(2, ROWS, WIDTH))
    truth = by_derivation(name, 1e9 * x, 1.0, g)[0] * 1e9
    norm = functools.partial(getattr(jaxops, name), epsilon=0.0)
    with variants_of(platform):
        gradient = jax.jit(lambda x, g: jax.vjp(norm, x)[1](g)[0])
        for size, cotangent in [(1e11, 1e28), (1e-11, 1e-30), (1e25, 1e35), (1e-25, 1e-30)]:
            found = np.float64(gradient(np.float32(size * x), np.float32(cotangent * g)))
            np.testing.assert_allclose(found * size / cotangent, truth, 0, 1e-5 * abs(truth).max())


@every_norm
@pytest.mark.parametrize("platform", ["cpu", "gpu"])
@pytest.mark.parametrize("value", [0, 0.1, 1e30, 3e38])
def test_constant_rows(name, platform, value):
    check(name, compiled(name, platform), np.full((ROWS, WIDTH), value, "f"))


@every_norm
def test_many_rows_behind_a_producer(name):
    x = np.float32(np.random.default_rng(0).normal(1, 1, (4100, WIDTH)))
    check(name, jax.jit(lambda x, *rest: with_gradients(name, (x.T * 2).T / 2, *rest)), x)


@every_norm
@every_platform
def test_bfloat16_is_rounded_once(name, platform):
    x = np.random.default_rng(0).normal(40, 1, (600, WIDTH)).astype(jnp.bfloat16)
    # The scale's gradient adds two rounded parts here, since the scale is the bias too.
    check(name, lowered_for(platform, functools.partial(with_gradients, name)), x, 2**-7)


@every_norm
def test_float64(name):
    with jax.enable_x64():
        x = np.random.default_rng(0).normal(size=(ROWS, WIDTH))
        check(name, jax.jit(functools.partial(with_gradients, name)), x, 1e-14)


@every_norm
@pytest.mark.parametrize("platform", ["cpu", "gpu"])
def test_a_nan_spoils_only_its_row(name, platform):
    x = np.float32(np.random.default_rng(0).normal(size=(ROWS, WIDTH)))
    x[2, 5] = np.nan
    y, d_x, _ = compiled(name, platform)(x, x[0], np.ones_like(x))
    assert np.isnan(y[2, :32]).all()
    assert (
        np.isnan(y).any(-1).tolist()
        == np.isnan(d_x).any(-1).tolist()
        == [i == 2 for i in range(ROWS)]
    )


@pytest.mark.parametrize("axis", [0, (2, 0), (-1, 1)])
def test_other_axes(axis):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(3, 4, 5))
    scale = rng.normal(size=np.take(x.shape, axis))
    for name in ("rms_norm", "layer_norm"):
        found, expected = (getattr(m, name)(x, scale, axis=axis) for m in (jaxops, definitions))
        np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("message", "call"),
    [
        ("`scale` must have the shape", lambda x: jaxops.rms_norm(x, np.ones(2))),
        ("`bias` must have the shape", lambda x: jaxops.layer_norm(x, bias=np.ones(1))),
        ("`epsilon`", lambda x: jaxops.layer_norm(x, epsilon=-1)),
        ("`axis`", lambda x: jaxops.layer_norm(x, axis=(1, -1))),
        ("`num_groups` must divide", lambda x: jaxops.group_norm(x, 3)),
        (r"x\[None\]", lambda x: jaxops.group_norm(x[0], 2)),
    ],
)
def test_bad_input(message, call):
    with pytest.raises(ValueError, match=message):
        call(np.ones((2, 4)))


def test_a_weak_type_stays_weak():
    assert jaxops.rms_norm(jnp.full(3, 2.0), np.ones(3, "f")).weak_type


def test_groups_in_bfloat16_on_an_accelerator():
    rng = np.random.default_rng(0)
    noise, g = rng.normal(size=(2, 500, 3))
    first = np.arange(500)[:, None] < 32
    groups = [noise, noise + 100, noise + 1e4 * first, 1e37 * (noise + 9), 1e-30 * (noise + 9)]
    groups += [3e38 * np.sign(noise - 1), 200 + (noise > 3), 1e-20 * noise * ~first]
    groups += [np.full_like(noise, value) for value in (0, 0.1, 3e38)]
    x, g = np.array(groups, jnp.bfloat16), np.array([g] * len(groups), jnp.bfloat16)

    def value_and_gradient(x, epsilon):
        y, pull = jax.vjp(lambda x: jaxops.group_norm(x, 1, epsilon=epsilon), x)
        return y, *pull(g)

    run = lowered_for("cuda", value_and_gradient)
    mean = functools.partial(np.mean, axis=(1, 2), keepdims=True)
    centred, h = (np.float64(a) - mean(np.float64(a)) for a in (x, g))
    for epsilon, judged in ((1e-6, slice(None)), (0.0, slice(-3))):
        spread = np.sqrt(mean(centred**2) + epsilon + 1e-200)
        u = centred / spread
        for found, truth in zip(run(x, epsilon), (u, (h - u * mean(h * u)) / spread), strict=True):
            bound = 2**-8 * abs(truth) + 1e-4 * abs(truth).max((1, 2), keepdims=True) + 2e-38
            assert (abs(np.float64(found) - truth) <= bound)[judged].all()
