"""A head takes the label's logit as its pivot. Labels far below the largest must not show that."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from catalog import definitions
from jaxops._losses import label_pivot
from jaxops._testing.compiling import quick_jit
from tests.contract.rows import case
from tests.platforms import four_devices, one_device, running_like

pytestmark = pytest.mark.slow
WORDS, COTANGENT = 4100, 1e-6
GAPS = [*range(20, 101), 1e6]
PLANS = {"accumulate": {"chunk_size": 2}, "store": {"optimize": "speed"}}


def far_label(gap, dtype):
    """Token 0 alone has the first two features. Its label is `gap` below class 7."""
    rng = np.random.default_rng(0)
    x, kernel = rng.normal(size=(4, 4)), rng.normal(size=(4, WORDS))
    x[:, :2], x[0], kernel[0] = 0, [1, 2.0**-7, 0, 0], 0
    kernel[0, 7] = gap
    return x.astype(dtype), kernel.astype(dtype), np.int32([3, 7, 3, 9])


def logits_gradient(x, kernel, labels):
    x, kernel = np.float64(x), np.float64(kernel)
    return x, kernel, definitions.softmax(x @ kernel) - (np.arange(WORDS) == labels[:, None])


def assert_near(found, expected, tolerance):
    np.testing.assert_allclose(np.float64(found), expected, 0, tolerance * np.abs(expected).max())


def ways():
    for plan in PLANS:
        for dtype, platform in [("bfloat16", "gpu"), ("float32", "cpu"), ("float32", "tpu")]:
            for how in ("alone", "mesh", "vmap"):
                is_usual = dtype == "bfloat16" and (how == "alone" or plan == "accumulate")
                yield case(plan, dtype, platform, how, always=is_usual)


@pytest.mark.mesh
@pytest.mark.parametrize(("plan", "dtype", "platform", "how"), list(ways()))
def test_a_far_tokens_own_gradients(plan, dtype, platform, how):
    def gradients(x, kernel, labels):
        loss = functools.partial(jaxops.linear_cross_entropy, reduction="sum", **PLANS[plan])
        y, pull = jax.vjp(lambda x, kernel: loss(x, kernel, labels), x, kernel)
        return y, *pull(jnp.float32(COTANGENT))

    def among_others(*arrays):
        """Each item has its own kernel, and the other's labels are near."""
        both = jax.tree.map(lambda *each: jnp.stack(each), far_label(0, x.dtype), arrays)
        return jax.tree.map(lambda each: each[1], jax.vmap(gradients)(*both))

    step = quick_jit(among_others if how == "vmap" else gradients)
    tolerance = 1e-5 if dtype == "float32" else 2**-7
    with running_like(platform), contextlib.nullcontext() if how == "mesh" else one_device():
        for gap in GAPS:
            arrays = x, kernel, labels = far_label(gap, jnp.dtype(dtype))
            if how == "mesh":
                mesh = jax.sharding.Mesh(np.reshape(four_devices(), (2, 2)), ("d", "m"))
                specs = jax.P("d"), jax.P(None, "m"), jax.P("d")
                arrays = jax.device_put(arrays, tuple(jax.NamedSharding(mesh, s) for s in specs))
            y, d_x, d_kernel = jax.device_get(step(*arrays))
            wide_x, wide_kernel, d_z = logits_gradient(x, kernel, labels)
            assert_near(y, definitions.cross_entropy(wide_x @ wide_kernel, labels, "sum"), 1e-6)
            assert_near(d_x[0], COTANGENT * wide_kernel @ d_z[0], tolerance)
            for feature in range(2):
                assert_near(d_kernel[feature], COTANGENT * wide_x[0, feature] * d_z[0], tolerance)


@pytest.mark.parametrize("plan", [case(plan, always=plan == "accumulate") for plan in PLANS])
def test_a_far_token_in_forward_mode(plan):
    def slope(x, kernel, labels, d_x, d_kernel):
        loss = functools.partial(jaxops.linear_cross_entropy, labels=labels, **PLANS[plan])
        return jax.jvp(loss, (x, kernel), (d_x, d_kernel))[1]

    d_x, d_kernel = np.zeros((4, 4), np.float32), np.zeros((4, WORDS), np.float32)
    d_x[0, 0] = d_kernel[0, 7] = COTANGENT
    step = quick_jit(slope)
    with running_like("gpu"), one_device():
        for gap in GAPS:
            arrays = far_label(gap, np.float32)
            x, kernel, d_z = logits_gradient(*arrays)
            expected = np.sum(d_z * (d_x @ kernel + x @ d_kernel)) / 4
            assert_near(step(*arrays, d_x, d_kernel), expected, 1e-5)


@pytest.mark.parametrize(("labels", "times"), [([-1, 7, 3, 9], 0), ([3, 7, 3, 9], 1)])
def test_only_a_counted_token_makes_its_chunk_be_read_again(labels, times, monkeypatch):
    """A batch with kernels of its own shares one decision, or both branches would run."""
    runs, around_peak = [], label_pivot._around_peak

    def counting(*arguments):
        jax.debug.callback(lambda: runs.append(1))
        return around_peak(*arguments)

    monkeypatch.setattr(label_pivot, "_around_peak", counting)
    x, kernel, _ = far_label(50, np.float32)
    options = {"labels": np.int32(labels), "ignore_index": -1, "optimize": "speed"}
    gradient = jax.grad(functools.partial(jaxops.linear_cross_entropy, x, **options))
    with running_like("gpu"):
        jax.block_until_ready(quick_jit(jax.vmap(gradient))(np.stack([kernel] * 2)))
    jax.effects_barrier()
    jax.clear_caches()
    assert len(runs) == times


OPTIONS = {
    "smoothing": {"label_smoothing": 0.2, "z_loss": 0.01, "class_weights": np.linspace(1, 2, 37)},
    "a cap": {"softcap": 30.0, "z_loss": 0.01, "where": np.arange(37) != 0},
    "both": {"softcap": 30.0, "label_smoothing": 0.2},
}


@pytest.mark.parametrize(
    ("name", "plan", "transposed"),
    [
        case(name, plan, transposed, always=plan == "accumulate" and transposed == (i == 1))
        for i, name in enumerate(OPTIONS)
        for plan in PLANS
        for transposed in (False, True)
    ],
)
def test_the_options_with_near_and_far_labels(name, plan, transposed):
    rng = np.random.default_rng(0)
    shapes = {"x": (7, 5), "kernel": (5, 37), "bias": (37,), "a": (5, 2), "b": (2, 37)}
    arrays = {key: np.float32(rng.normal(size=shape)) for key, shape in shapes.items()}
    arrays["x"][2] *= 20
    labels, weights = np.int32([5, -1, 9, 5, 36, 1, 2]), np.float32([1, 1, 2, 0, 0.5, 1, 3])
    options = OPTIONS[name] | {"sample_weights": weights, "ignore_index": -1}

    def ours(x, kernel, bias, a, b):
        head = {"bias": bias, "low_rank": (a, b), "transposed": transposed} | PLANS[plan]
        kernel = kernel.T if transposed else kernel
        return jaxops.linear_cross_entropy(x, kernel, labels, **head, **options)

    def exact(x, kernel, bias, a, b):
        return definitions.cross_entropy(x @ kernel + x @ a @ b + bias, labels, **options)

    with running_like("gpu"), one_device():
        y, gradients = quick_jit(jax.value_and_grad(lambda arrays: ours(**arrays)))(arrays)
    wide = jax.tree.map(np.float64, arrays)
    assert_near(y, exact(**wide), 1e-6)
    for key, gradient in gradients.items():
        step = 1e-6 * rng.normal(size=gradient.shape)
        ends = [exact(**wide | {key: wide[key] + sign * step}) for sign in (1, -1)]
        scale = np.linalg.norm(gradient) * 1e-6
        assert abs(np.sum(np.float64(gradient) * step) - (ends[0] - ends[1]) / 2) < 2e-5 * scale


@pytest.mark.parametrize("plan", PLANS)
@pytest.mark.parametrize(
    ("logits", "loss", "slopes"),
    [
        ([1e8, 1e8, -np.inf], np.log(2), [-0.5, 0.5, 0]),
        ([20, 0, -np.inf], 2.061154e-9, [-2.061154e-9, 2.061154e-9, 0]),
        ([-np.inf, 0, 0], np.inf, [-1, 0.5, 0.5]),
    ],
)
def test_edges(logits, loss, slopes, plan):
    x, kernel, labels = np.zeros((4, 1)), np.zeros((1, 3)), np.zeros(4, int)
    head = functools.partial(jaxops.linear_cross_entropy, x, kernel, labels, **PLANS[plan])
    with running_like("gpu"), one_device():
        found = jax.value_and_grad(lambda bias: head(bias=bias))(np.float32(logits))
    np.testing.assert_allclose([found[0], *found[1]], [loss, *slopes], 1e-6)


@pytest.mark.parametrize(
    ("optimize", "chunk_size", "scale"),
    [
        case(optimize, chunk_size, scale, always=scale == 1)
        for optimize, chunk_size in [(None, None), ("speed", 64), ("memory", None)]
        for scale in (1, 2**15)
    ],
)
def test_float16_gradients_do_not_underflow(optimize, chunk_size, scale):
    """Most of the logits' gradient is under float16's least number. The kernel's is in float32."""
    rng = np.random.default_rng(0)
    x, kernel = np.float16(rng.normal(size=(200, 8))), np.float16(rng.normal(size=(8, WORDS)) / 4)
    labels = rng.integers(100, size=200)

    def loss(kernel):
        options = {"optimize": optimize, "chunk_size": chunk_size, "dtype": jnp.float16}
        return scale * jaxops.linear_cross_entropy(x, kernel, labels, **options) / 64

    with running_like("gpu"):
        gradient = quick_jit(jax.grad(loss))(np.float32(kernel))
    x, _, d_z = logits_gradient(x, kernel, labels)
    expected = x.T @ d_z * scale / 200 / 64
    for classes in (slice(None, 100), slice(100, None)):  # The others are never a label.
        assert_near(gradient[:, classes], expected[:, classes], 2**-10)
