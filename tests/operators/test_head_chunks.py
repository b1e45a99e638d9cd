"""Each plan in tiny chunks and blocks, so that a small head crosses many edges."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from catalog import definitions
from jaxops._testing.compiling import quick_jit
from tests.contract.rows import assert_close, case
from tests.platforms import idle_devices, one_device, running_like

pytestmark = pytest.mark.slow
# The plan, whether tokens are skipped, the dtype, the platform, and whether a mesh says 1 device.
WAYS = list(
    itertools.product(
        ["accumulate", "store", "recompute"],
        [False, True],
        ["float32", "bfloat16"],
        ["cpu", "gpu"],
        [False, True],
    )
)


def is_default(plan, skips, dtype, platform, is_alone):
    return (dtype == "float32") == (platform == "cpu") and is_alone == (platform == "gpu")


@pytest.mark.mesh
@pytest.mark.parametrize(
    "number",
    [case(i, always=is_default(*way), id="-".join(map(str, way))) for i, way in enumerate(WAYS)],
)
def test_a_random_cotangent(number, monkeypatch):
    (plan, skips, dtype, platform, is_alone), rng = WAYS[number], np.random.default_rng(number)

    def choose_plan(options, heads, wanted, *rest):
        return plan if any(map(any, wanted)) else "recompute", "a test says so"

    monkeypatch.setattr("jaxops._heads.engine.choose_plan", choose_plan)
    monkeypatch.setattr("jaxops._heads.backward._SUMS_PER_BLOCK", 1)
    monkeypatch.setattr("jaxops._heads.linear._LEAST_ROUNDED_CLASSES", 1)
    # Sizes of its own keep each case from another's trace.
    tokens, hidden, words = (2, 19), 3, 4 * (150 + number) + is_alone
    transposed, reduction = rng.random() < 0.5, "sum" if plan == "accumulate" else "none"
    shapes = (*tokens, hidden), (hidden, words), words
    x, kernel, bias = (rng.normal(size=shape).astype(jnp.dtype(dtype)) for shape in shapes)
    labels = np.where(rng.random(tokens) < 0.4 * skips, -1, rng.integers(words, size=tokens))
    weights = np.float32(rng.uniform(0.5, 2, tokens))
    cotangent = np.float32(rng.normal(size=tokens if reduction == "none" else ()))
    options = {"reduction": reduction, "ignore_index": -1 if skips else None, "chunk_size": 10}

    def losses(x, kernel, bias, weights):
        given = {"bias": bias, "sample_weights": weights, "transposed": transposed}
        kernel = kernel.T if transposed else kernel
        return jaxops.linear_cross_entropy(x, kernel, labels, **given, **options)

    def both_passes(*arrays):
        y, pull = jax.vjp(losses, *arrays)
        return y, pull(cotangent)

    with running_like(platform), one_device() if is_alone else idle_devices():
        y, gradients = jax.device_get(quick_jit(both_passes)(x, kernel, bias, weights))

    x, kernel, bias = map(np.float64, (x, kernel, bias))
    z = x @ kernel + bias
    each = definitions.cross_entropy(z, labels, "none", -1)
    d_z = definitions.softmax(z) - (np.arange(words) == labels[..., None])
    d_z *= (cotangent * weights * (labels >= 0))[..., None]
    expected = d_z @ kernel.T, np.tensordot(x, d_z, ((0, 1), (0, 1))), d_z.sum((0, 1))
    assert_close(
        (y, gradients[3]),
        (definitions.reduce(weights * each, 1, reduction), cotangent * each),
        1e-5,
    )
    assert_close(
        [np.float64(d) for d in gradients[:3]], expected, 1e-5 if dtype == "float32" else 2**-6
    )
