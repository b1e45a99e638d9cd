"""A head multiplies only the tokens that count, and its results do not show it."""

import dataclasses
import functools
import re
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxops
from catalog import definitions
from catalog.probe import ORIGIN, Probe, S, T, differentiate
from jaxops._heads.objective import Objective, Summary
from jaxops._losses.on_heads import head_loss
from jaxops._testing.compiling import quick_jit
from tests.contract.results import results_of
from tests.contract.rows import assert_close, case
from tests.operators.head_cases import HEADS, with_every_option
from tests.operators.head_shapes import head_arrays
from tests.platforms import cpu_only, every_platform, four_devices, variants_of

# Large enough to be skipped by default, in three chunks that overlap.
TOKENS, HIDDEN, WORDS = 700, 4, 6100
WAYS = {
    "accumulate": {"reduction": "sum"},
    "store": {"reduction": "none", "optimize": "speed"},
    "recompute": {"reduction": "none", "optimize": "memory"},
}


def operands(rng):
    """The bias would overflow an exponential that lacked its row's peak."""
    x, kernel = rng.normal(size=(TOKENS, HIDDEN)), rng.normal(size=(HIDDEN, WORDS))
    return np.float32(x), np.float32(kernel), np.float32(100 + rng.normal(size=WORDS))


@functools.cache
def compiled(plan):
    def loss(x, kernel, bias, labels):
        losses = jaxops.linear_cross_entropy(
            x, kernel, labels, bias=bias, ignore_index=-1, **WAYS[plan]
        )
        return losses.sum(), losses

    return quick_jit(jax.grad(loss, (0, 1, 2), has_aux=True))


@pytest.mark.parametrize("plan", [case(plan, always=plan == "store") for plan in WAYS])
@settings(max_examples=7)
@given(counted=st.sampled_from([0, 1, 256, 257, 444, 513, TOKENS]))
def test_any_count_with_nan_in_the_other_rows(plan, counted):
    rng = np.random.default_rng(counted)
    (x, kernel, bias), counts = operands(rng), rng.permutation(TOKENS) < counted
    labels = np.where(counts, rng.integers(WORDS, size=TOKENS), -1)
    z = np.float64(x) @ kernel + bias
    losses = definitions.cross_entropy(z, labels, WAYS[plan]["reduction"], -1)
    d_z = counts[:, None] * (definitions.softmax(z) - (np.arange(WORDS) == labels[:, None]))
    gradients, found = compiled(plan)(np.where(counts[:, None], x, np.nan), kernel, bias, labels)
    assert_close((found, gradients), (losses, (d_z @ kernel.T, x.T @ d_z, d_z.sum(0))))
    assert not np.asarray(gradients[0])[~counts].any()


@pytest.mark.parametrize("plan", WAYS)
@pytest.mark.parametrize("platform", [case("cpu", always=True), case("gpu", always=False)])
def test_the_products_cover_the_counted_tokens_and_no_more(plan, platform, monkeypatch):
    """It counts the work as the program runs."""
    work, product = [], jax.lax.dot_general

    def counting(a, b, axes, *options):
        result = product(a, b, axes, *options)
        size = result.size * np.prod([a.shape[axis] for axis in axes[0][0]])
        jax.debug.callback(lambda _: work.append(size), result.ravel()[0])
        return result

    # A patch of JAX's own function would count as a quantiser's.
    for module in ("jaxops._heads.linear", "jaxops._backends.accelerators.heads"):
        counted_lax = SimpleNamespace(**vars(jax.lax) | {"dot_general": counting})
        monkeypatch.setattr(f"{module}.lax", counted_lax)
    x, kernel = np.ones((64, 3), np.float32), np.ones((3, 50), np.float32)
    options = WAYS[plan] | {"chunk_size": 8}

    def loss(x, kernel, mask):
        labels = np.zeros(64, int)
        return jaxops.linear_cross_entropy(x, kernel, labels, sample_weights=mask, **options).sum()

    def total(step, counted):
        work.clear()
        jax.block_until_ready(step(x, kernel, np.arange(64) % 4 < counted))
        jax.effects_barrier()
        return sum(work)

    with variants_of(platform):
        step = quick_jit(jax.grad(loss, (0, 1)))
        # The counter also keeps alive the one step of each loop that is only traced for its types.
        assert total(step, 4) * (1 + 2) == total(step, 1) * (1 + 8) > 0
    jax.clear_caches()


@pytest.mark.parametrize("bad", [np.nan, -np.inf])
def test_a_bad_first_token_stays_in_its_own_row(bad):
    (x, kernel, bias), labels = operands(np.random.default_rng(0)), np.full(TOKENS, -1)
    labels[[5, 9]] = 0, 1
    (x[5] if np.isnan(bad) else bias)[0] = bad

    def score(x):
        options = {"bias": bias, "ignore_index": -1, "return_stats": True}
        log_probs, stats = jaxops.linear_log_probs(x, kernel, labels, **options)
        return log_probs.sum(), (log_probs, *stats[:3])

    for array in jax.tree.leaves(jax.device_get(quick_jit(jax.grad(score, has_aux=True))(x))):
        assert not array[labels < 0].any()
        assert np.isfinite(array[9]).all()


class LogTotal(Objective):
    """Its gradient divides by what it saves, which is 0 in a row that was never computed."""

    def summarize(self, logits, inputs):
        total = logits[0].classes.sum(jnp.exp(logits[0].values))
        return Summary(jnp.log(total), total)

    def vjp(self, logits, inputs, residuals, d_terms, d_statistics):
        return [d_terms * jnp.exp(logits[0].values) / residuals], None


def test_forward_mode_reads_no_row_that_was_left_out():
    (x, kernel, _), counts = operands(np.random.default_rng(0)), np.arange(TOKENS) % 7 == 0
    options = {"sample_weights": counts, "reduction": "none", "optimize": "memory"}

    def losses(kernel):
        return head_loss("log_total", LogTotal(), x, kernel, np.zeros(TOKENS, int), **options)

    z = np.float64(x) @ kernel
    _, slopes = quick_jit(lambda kernel: jax.jvp(losses, (kernel,), (kernel,)))(kernel)
    assert_close(slopes, counts * (definitions.softmax(z) * z).sum(-1))


def loops_of_traced_length(f, *arrays, platform="cpu"):
    lowered = jax.jit(f).trace(*arrays).lower(lowering_platforms=(platform,))
    return len(set(re.findall(r"needed_chunks_of_\d+", lowered.as_text(debug_info=True))))


@every_platform
def test_each_platform_and_head_skips_by_default(platform):
    x, kernel, labels = head_arrays(4096, 64, 4096, "bfloat16")
    for loss in (
        lambda x, w, y: jaxops.linear_cross_entropy(x, w, y, ignore_index=0),
        lambda x, w, y: jaxops.linear_log_probs(x, w, y, ignore_index=0).sum(),
        lambda x, w, y: jaxops.linear_distillation_loss(x, w, x, w, sample_weights=y > 0),
    ):
        assert loops_of_traced_length(jax.grad(loss), x, kernel, labels, platform=platform)


def test_a_float_weight_of_zero_keeps_its_gradient():
    rng = np.random.default_rng(0)
    (x, kernel, _), labels = operands(rng), rng.integers(-1, 3, size=TOKENS)

    def loss(weights):
        return jaxops.linear_cross_entropy(
            x, kernel, labels, sample_weights=weights, ignore_index=-1, reduction="sum"
        )

    expected = definitions.cross_entropy(np.float64(x) @ kernel, labels, "none", -1)
    assert_close(quick_jit(jax.grad(loss))(np.zeros(TOKENS, np.float32)), expected)


def mostly_ignored(name, plan):
    op = with_every_option(name, plan, np.random.default_rng(7))
    labels = np.where(np.arange(9) % 3 == 1, op.arguments["labels"], -100)
    return dataclasses.replace(op, arguments=op.arguments | {"labels": np.int32(labels)})


@pytest.mark.parametrize(
    ("name", "plan", "modes"),
    [
        case(name, plan, modes, always=(name, plan, modes[0]) == (HEADS[0], "recompute", "jvp"))
        for name in HEADS
        for plan in ("accumulate", "recompute")
        for modes in [("jvp", "grad"), ("grad", "grad"), ("grad", "jvp")]
    ],
)
def test_higher_derivatives(name, plan, modes):
    op = mostly_ignored(name, plan)
    probe = Probe(op, op.reference, op.arguments)
    f = differentiate(differentiate(lambda s, t: (probe(s, t),), modes[0], S), modes[1], T)
    expected = [probe.expected(), probe.expected(S), probe.expected(S, T)]
    assert_close(quick_jit(f)(*ORIGIN), expected, 1e-3)


@pytest.mark.mesh
@pytest.mark.parametrize(
    "over", [case(name, always=name == "vmap") for name in ("vmap", "scan", "shard_map")]
)
def test_a_mask_and_a_kernel_for_each_of_a_batch(over):
    op = mostly_ignored(HEADS[0], "recompute")
    run, check = results_of(op)
    batch = [op.arguments | {"labels": np.full((4, 9), n, np.int32)} for n in (-100, 3, 5)]
    batch.append(op.arguments)
    stacked = jax.tree.map(lambda *each: np.stack(each), *batch)
    mapped = functools.partial(jax.lax.map, run) if over == "scan" else jax.vmap(run)
    if over == "shard_map":
        mesh = Mesh(four_devices(), "d")
        mapped = jax.shard_map(mapped, mesh=mesh, in_specs=P("d"), out_specs=P("d"))
    results = jax.device_get(quick_jit(mapped)(stacked))
    for i, arguments in enumerate(batch):
        check(jax.tree.map(lambda a, i=i: a[i], results), arguments)


@pytest.mark.mesh
@cpu_only
@pytest.mark.parametrize(
    ("plan", "kind", "spec"),
    [
        case(plan, kind, spec, always=(plan, kind, len(spec)) == ("store", AxisType.Auto, 1))
        for plan in WAYS
        for kind, spec in [
            (AxisType.Auto, ("d",)),
            (AxisType.Explicit, ("d",)),
            (AxisType.Explicit, (None, "d")),
        ]
    ],
)
def test_no_token_leaves_its_device(plan, kind, spec):
    rng = np.random.default_rng(0)
    x, kernel = (
        np.float32(rng.normal(size=(4, 700, 6))),
        operands(rng)[1][[0, 1, 2, 3, 0, 1], :2000],
    )
    labels = np.where(rng.random((4, 700)) < 0.5, rng.integers(2000, size=(4, 700)), -1)
    mesh = Mesh(four_devices(), "d", (kind,))
    placed = jax.device_put((x, np.int32(labels)), NamedSharding(mesh, P(*spec)))

    def loss(x, labels, kernel):
        return jaxops.linear_cross_entropy(x, kernel, labels, ignore_index=-1, **WAYS[plan]).sum()

    with jax.set_mesh(mesh):
        program = quick_jit(jax.grad(loss, (0, 2))).lower(*placed, kernel).compile()
        gradients = jax.device_get(program(*placed, kernel))
    assert "needed_chunks" in program.as_text()
    assert not re.search("all-gather|all-to-all|collective-permute", program.as_text())
    p = definitions.softmax(np.float64(x) @ kernel)
    d_z = (labels >= 0)[..., None] * (p - (np.arange(2000) == labels[..., None]))
    assert_close(gradients, (d_z @ kernel.T, np.tensordot(x, d_z, ((0, 1), (0, 1)))))
