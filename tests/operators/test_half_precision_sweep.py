"""Half-precision heads and attention run at realistic sizes, whatever layouts surround them.

A product that XLA cannot run still compiles, and it changes with the sizes. So these tests use the
real compiler, and execute.
"""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from catalog import attention
from tests.contract.rows import case
from tests.platforms import four_devices

HEAD_SIZES = [
    ((8, 128), 576, 49152),
    ((4, 127), 768, 30522),
    ((300,), 1024, 32000),
    ((16, 197), 384, 1000),
    ((3, 700), 64, 8200),
    ((1,), 512, 8192),
]
PLANS = [{}, {"optimize": "speed"}, {"optimize": "memory"}, {"chunk_size": 256}]


def chooser(seed):
    rng = np.random.default_rng(seed)
    return rng, lambda *choices: choices[rng.integers(len(choices))]


def assert_near(found, expected):
    """Within half precision's rounding, over each whole array."""
    for a, b in zip(*map(jax.tree.leaves, jax.device_get((found, expected))), strict=True):
        error, size = (np.linalg.norm(x) for x in (np.float32(a) - np.float32(b), np.float32(b)))
        assert error <= 2**-6 * size


def unfused(x, kernel, labels, *, transposed, dtype, ignore_index=None, bias=0, low_rank=None, **_):
    x, kernel = (jnp.float32(a.astype(dtype)) for a in (x, kernel.T if transposed else kernel))
    z = x @ kernel + bias + (0 if low_rank is None else x @ low_rank[0] @ low_rank[1])
    log_p = jnp.take_along_axis(jax.nn.log_softmax(z), labels[..., None], -1)[..., 0]
    return jnp.where(labels == ignore_index, 0, -log_p) if ignore_index is not None else -log_p


def fused_losses(name, x, kernel, labels, **options):
    if name == "linear_log_probs":
        return -jaxops.linear_log_probs(x, kernel, labels, **options)
    if name == "linear_distillation_loss":  # A student that is its own teacher is left its labels.
        teacher = {f"teacher_{k}": options.get(k) for k in ("bias", "transposed")}
        options |= teacher | {"labels": labels, "label_weight": 1.0, "reduction": "sum"}
        return jaxops.linear_distillation_loss(x, kernel, x, kernel, **options)
    return jaxops.linear_cross_entropy(x, kernel, labels, reduction="sum", **options)


def test_a_tied_float32_table_under_bfloat16():
    x, table = jnp.ones((8, 128, 576), jnp.bfloat16), jnp.zeros((49152, 576))
    loss = functools.partial(jaxops.linear_cross_entropy, transposed=True, dtype=jnp.bfloat16)
    gradient = jax.jit(jax.grad(loss, (0, 1)))(x, table, np.zeros((8, 128), np.int32))[1]
    np.testing.assert_allclose(gradient[:2, 0], [1 / 49152 - 1, 1 / 49152], 2**-8)


@pytest.mark.mesh
@pytest.mark.parametrize("seed", [case(seed, always=seed < 1) for seed in range(60)])
def test_a_head(seed):
    rng, pick = chooser(seed)
    (tokens, hidden, words), dtype = pick(*HEAD_SIZES), pick(*[jnp.bfloat16] * 4, jnp.float16)
    name = pick(*["linear_cross_entropy"] * 3, "linear_log_probs", "linear_distillation_loss")
    options = pick(*PLANS) | {"transposed": pick(False, True), "dtype": dtype}
    options |= pick({}, {"ignore_index": 0}) | pick({}, {"bias": rng.random(words, np.float32)})
    if name != "linear_distillation_loss" and pick(False, False, True):
        shapes = (hidden, 8), (8, words)
        options["low_rank"] = tuple(rng.standard_normal(s, np.float32) / 16 for s in shapes)
    turns_x, turns_kernel = pick(False, True), pick(False, True)
    x = rng.standard_normal((*tokens, hidden), np.float32).astype(dtype)
    kernel = rng.standard_normal((hidden, words), np.float32) * np.float32(hidden**-0.5)
    kernel = kernel.T if options["transposed"] != turns_kernel else kernel
    arrays = x.T if turns_x else x, kernel.astype(pick(dtype, np.float32))
    labels = np.int32(rng.integers(1, words, tokens) * (rng.random(tokens) < 0.7))
    use = pick("grad", "grad", "grad", "one device", "mesh", "jvp", "mapped kernel")

    def run(head):
        def loss(x, kernel):
            x, kernel = x.T if turns_x else x, kernel.T if turns_kernel else kernel
            return head(x, kernel, labels, **options).sum()

        if use == "jvp":
            return jax.jit(lambda *arrays: jax.jvp(loss, arrays, arrays))(*arrays)
        step = jax.value_and_grad(loss, (0, 1))
        if use == "mapped kernel":
            return jax.jit(jax.vmap(step, (None, 1)))(arrays[0], np.stack([arrays[1]] * 2, 1))
        return jax.jit(step)(*arrays)

    expected, context = run(unfused), contextlib.nullcontext()
    if use in ("one device", "mesh"):
        mesh = jax.sharding.Mesh(four_devices()[:2] if use == "mesh" else jax.devices()[:1], "d")
        arrays = arrays[0], jax.device_put(arrays[1], jax.NamedSharding(mesh, jax.P("d")))
        context = jax.set_mesh(mesh)
    with context:
        found = run(functools.partial(fused_losses, name))
    assert_near(found, expected)


@pytest.mark.parametrize("seed", [case(seed, always=False) for seed in range(18)])
def test_attention(seed):
    rng, pick = chooser(seed)
    batch, length, heads, width = pick((2, 197, 12, 64), (1, 1023, 9, 64), (1, 2100, 3, 128))
    dtype, key_heads = pick(jnp.bfloat16, jnp.bfloat16, jnp.float16), pick(heads, heads // 3)
    options = pick({}, {"is_causal": True}, {"local_window_size": (100, 0)}, {"softcap": 30.0})
    heads_first = pick(False, True)
    shapes = [(batch, length, n, width) for n in (heads, key_heads, key_heads, heads)]
    *arrays, g = (rng.standard_normal(shape, np.float32).astype(dtype) for shape in shapes)
    arrays = [x.swapaxes(1, 2) if heads_first else x for x in arrays]

    def run(attend, dtype):
        def f(*arrays):
            return attend(*(x.swapaxes(1, 2) if heads_first else x for x in arrays), **options)

        def both_passes(g, *arrays):
            y, pull = jax.vjp(f, *arrays)
            return y, pull(g)

        return jax.jit(both_passes)(*(x.astype(dtype) for x in (g, *arrays)))

    expected = run(functools.partial(attention.dot_product_attention, xp=jnp), np.float32)
    assert_near(run(jaxops.dot_product_attention, dtype), expected)
