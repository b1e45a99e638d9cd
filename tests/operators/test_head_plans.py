"""Every head, under every plan and each platform's variants, against float64."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import export
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxops
from benchmarks.heads import LAYOUTS
from catalog import definitions, peers
from catalog.operators import OPERATORS
from catalog.probe import Probe, S, T
from jaxops._testing.compiling import quick_jit
from tests.contract.meshes import MOVES_DATA, largest_result
from tests.contract.results import results_of
from tests.contract.rows import assert_close, case, each
from tests.operators.head_cases import HEADS, PLANS, WORDS, with_every_option
from tests.platforms import cpu_only, four_devices, one_device, running_like, variants_of

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("name", "plan", "platform"),
    [
        case(name, plan, platform, always=(i + j + k) % 3 == 0 and i < 2)
        for i, name in enumerate(HEADS)
        for j, plan in enumerate(PLANS)
        for k, platform in enumerate(["cpu", "gpu", "tpu"])
    ],
)
def test_every_option_at_once(name, plan, platform):
    op = with_every_option(name, plan, np.random.default_rng(list(f"{plan}{platform}".encode())))
    run, check = results_of(op)
    with variants_of(platform):
        check(quick_jit(run)(op.arguments))


@pytest.mark.parametrize(
    ("name", "plan", "moving"),
    [
        case(name, plan, moving, always=(name, plan) == (HEADS[0], "store"))
        for name in HEADS
        for plan in PLANS
        for moving in ("kernel", "everything")
    ],
)
def test_every_option_mapped_around_a_shared_kernel(name, plan, moving):
    op = with_every_option(name, plan, np.random.default_rng(3))
    given = op.arguments | op.options
    scaled = ("x", "bias", "softcap", "temperature", "class_weights", "teacher_bias")
    mapped = {k: np.float32([given[k], 0.8 * given[k]]) for k in scaled if k in given}
    where = np.array([given["where"], np.ones(WORDS, bool)])
    arguments = {"kernel": given["kernel"]} | (mapped if moving == "everything" else {})

    def ours(arguments):
        def one(own):
            return getattr(jaxops, name)(**given | own | {"kernel": arguments["kernel"]})

        return jax.vmap(one)({k: arguments.get(k, v) for k, v in mapped.items()} | {"where": where})

    def reference(arguments):
        def one(i):
            own = {k: arguments.get(k, v)[i] for k, v in mapped.items()}
            own |= {"kernel": arguments["kernel"], "where": where[i]}
            return op.definition(**definitions.widen(op.arguments) | op.options | own)

        return np.array([one(0), one(1)])

    probe = Probe(ours, reference, arguments)
    y, gradients = quick_jit(lambda a: (ours(a), probe.gradients(a)))(arguments)
    assert_close(y, reference(arguments))
    assert_close(probe.slopes_from(gradients), [probe.expected(S), probe.expected(T)])


@pytest.mark.mesh
@cpu_only
@pytest.mark.parametrize(
    ("layout", "plan", "platform"),
    [
        case(layout, plan, platform, always=(i - j) % 3 == 0 and platform == "gpu")
        for i, layout in enumerate(LAYOUTS)
        for j, plan in enumerate(PLANS)
        for platform in ("cpu", "gpu")
    ],
)
def test_four_devices(layout, plan, platform):
    op = with_every_option(HEADS[0], plan, np.random.default_rng(len(layout)))
    sizes, token_axis, kernel_axes = LAYOUTS[layout]
    kind = AxisType.Auto if platform == "gpu" else AxisType.Explicit
    mesh = Mesh(np.reshape(four_devices(), list(sizes.values())), list(sizes), (kind,) * len(sizes))
    specs = dict.fromkeys(("x", "labels", "sample_weights"), P(token_axis))
    specs |= {"kernel": P(*kernel_axes[:: -1 if op.options["transposed"] else 1]), "bias": P()}
    arguments = {
        k: jax.device_put(v, NamedSharding(mesh, specs[k])) for k, v in op.arguments.items()
    }
    run, check = results_of(op)
    with variants_of(platform), jax.set_mesh(mesh):
        results = jax.device_get(quick_jit(run)(arguments))
    check(results)


@pytest.mark.mesh
@cpu_only
@pytest.mark.parametrize(
    ("name", "plan", "platform"),
    [
        case(name, plan, platform, always=i == j == 0)
        for i, name in enumerate(HEADS)
        for j, plan in enumerate(PLANS)
        for platform in ("cpu", "gpu")
    ],
)
def test_a_vocabulary_split_inside_shard_map(name, plan, platform):
    op = with_every_option(name, plan, np.random.default_rng(2))
    kernel_spec = P("m") if op.options["transposed"] else P(None, "m")
    specs = dict.fromkeys(op.arguments, P()) | {"kernel": kernel_spec, "bias": P("m")}

    def on_shard(arguments, teacher):
        options = op.options | teacher | {"axis_name": "m"}
        return getattr(jaxops, name)(**arguments, **options)

    teacher = {k: v for k, v in op.options.items() if k == "teacher_kernel"}
    mapped = jax.shard_map(
        on_shard, mesh=Mesh(four_devices(), "m"), in_specs=(specs, P("m")), out_specs=P()
    )
    probe = Probe(lambda arguments: mapped(arguments, teacher), op.reference, op.arguments)
    step = quick_jit(lambda a: (probe.function(a), probe.gradients(a)))
    with variants_of(platform):
        program = step.lower(op.arguments).compile()
    y, gradients = jax.device_get(program(op.arguments))
    assert_close(y, op.reference(op.arguments))
    assert_close(probe.slopes_from(gradients), [probe.expected(S), probe.expected(T)])
    assert largest_result(program.as_text(), r"\ball-reduce\(") <= op.arguments["x"].size


@pytest.mark.mesh
@cpu_only
def test_statistics_across_shards():
    x, kernel = np.float32([[1], [-1], [0]]), np.float32([[0, 3, 1, -2, 3, -2, 0, 1]])
    labels = np.int32([7, 0, 3])
    head = functools.partial(jaxops.linear_log_probs, return_stats=True, axis_name="m")
    specs = (P(), P(None, "m"), P())
    mapped = jax.shard_map(head, mesh=Mesh(four_devices(), "m"), in_specs=specs, out_specs=P())
    program = quick_jit(mapped).lower(x, kernel, labels).compile()
    stats = program(x, kernel, labels)[1]
    assert_close(tuple(stats), definitions.token_stats(np.float64(x @ kernel), labels, True), 1e-6)
    assert stats.predictions.tolist() == [1, 3, 0]
    assert largest_result(program.as_text(), MOVES_DATA) <= 4 * len(x)


@each([op for op in OPERATORS if op.kind == "head"], always={"linear_cross_entropy"})
def test_export_with_a_symbolic_width_and_vocabulary(op):
    width, words = export.symbolic_shape("width, words")
    sizes = {op.arguments["x"].shape[-1]: width, 10: words}

    def run(arguments):
        y, pull = jax.vjp(
            lambda x, w: op(arguments | {"x": x, "kernel": w}), arguments["x"], arguments["kernel"]
        )
        return y, pull(jnp.cos(y))

    shapes = jax.tree.map(
        lambda a: jax.ShapeDtypeStruct([sizes.get(n, n) for n in a.shape], a.dtype), op.arguments
    )
    y, gradients = quick_jit(export.export(jax.jit(run))(shapes).call)(op.arguments)
    assert_close(y, op.reference(op.arguments))
    assert_close(gradients, quick_jit(run)(op.arguments)[1])


def half_problem(tokens, hidden, words, dtype=jnp.bfloat16):
    rng = np.random.default_rng(0)
    x, kernel = (
        rng.normal(size=(tokens, hidden)),
        rng.normal(size=(hidden, words)) * 2 / hidden**0.5,
    )
    return x.astype(dtype), kernel.astype(dtype), rng.integers(0, words, tokens)


def plan_loss(plan):
    options = {"accumulate": {"optimize": "speed", "chunk_size": 64}, "store": {}}
    return functools.partial(
        jaxops.linear_cross_entropy, **options.get(plan, {"optimize": "memory"})
    )


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
@pytest.mark.parametrize("dtype", [jnp.bfloat16, case(jnp.float16, always=False)])
@pytest.mark.parametrize(
    ("plan", "sizes"),
    [
        case(plan, sizes, always=plan != "recompute" and sizes == (127, 32, 4100))
        for plan in PLANS
        for sizes in [(127, 32, 4100), (300, 32, 4100), (1000, 32, 4100), (127, 512, 100)]
    ],
)
def test_half_precision_is_no_further_from_float64_than_unfused(plan, sizes, dtype, platform):
    """At these sizes, the logits' gradient is rounded."""
    x, kernel, labels = half_problem(*sizes, dtype)
    with jax.enable_x64():
        truth = jax.value_and_grad(peers.HEAD.stock, (0, 1))(
            np.float64(x), np.float64(kernel), labels
        )
        truth = jax.device_get(jax.tree.leaves(truth))

    def errors(loss):
        found = jax.tree.leaves(jax.jit(jax.value_and_grad(loss, (0, 1)))(x, kernel, labels))
        return np.array(
            [np.linalg.norm(np.float64(a) - b) for a, b in zip(found, truth, strict=True)]
        )

    def unfused(x, kernel, labels):
        # Left alone, the CPU's compiler would skip the rounding of the logits.
        logits = jax.lax.reduce_precision(x @ kernel, 8, jnp.finfo(dtype).nmant)
        return peers.CROSS_ENTROPY.stock(logits, labels)

    with running_like(platform):
        ours = errors(plan_loss(plan))
    assert (ours <= errors(unfused)).all()


@functools.cache
def learning_curve(plan):
    """A bfloat16 model learns to map each of 256 tokens to a random word. None is unfused."""
    table, kernel, labels = half_problem(256, 24, 4096)
    head, optimizer = peers.HEAD.stock if plan is None else plan_loss(plan), optax.adam(0.05)

    def loss(weights):
        table, kernel = (w.astype(jnp.bfloat16) for w in weights)
        return head(jnp.tanh(table), kernel, labels)

    def step(state, _):
        value, gradients = jax.value_and_grad(loss)(state[0])
        updates, moments = optimizer.update(gradients, state[1])
        return (optax.apply_updates(state[0], updates), moments), value

    weights = np.float32(table), np.float32(kernel)
    return np.asarray(jax.lax.scan(step, (weights, optimizer.init(weights)), length=40)[1])


@pytest.mark.parametrize("plan", PLANS)
def test_a_bfloat16_model_converges_like_the_unfused_one(plan):
    assert learning_curve(None)[-1] < learning_curve(None)[0] / 50
    np.testing.assert_allclose(learning_curve(plan), learning_curve(None), 0.02)


@pytest.mark.parametrize(
    ("platform", "ignore_index", "transposed"),
    [
        case("gpu", None, True, always=True),
        case("gpu", 0, False, always=True),
        case("cpu", 0, True, always=False),
    ],
)
def test_stored_rows_of_an_odd_width(platform, ignore_index, transposed):
    rng, words = np.random.default_rng(0), 4099
    x, kernel, bias = (jnp.bfloat16(rng.normal(size=s)) for s in [(1100, 4), (4, words), words])
    labels = rng.integers(3, size=1100)
    options = {"ignore_index": ignore_index, "transposed": transposed, "reduction": "none"}

    def loss(x, kernel, bias):
        kernel = kernel.T if transposed else kernel
        return jaxops.linear_cross_entropy(x, kernel, labels, bias=bias, **options).sum()

    with running_like(platform), one_device():
        found = quick_jit(jax.grad(loss, (0, 1, 2)))(*jax.device_get((x, kernel, bias)))
    x, kernel, bias = map(np.float64, (x, kernel, bias))
    d_z = definitions.softmax(x @ kernel + bias) - (np.arange(words) == labels[:, None])
    d_z *= (labels != ignore_index)[:, None]
    assert_close(jax.tree.map(np.float64, found), (d_z @ kernel.T, x.T @ d_z, d_z.sum(0)), 2**-7)


def _pushed(loss):
    def directional(x, kernel, labels):
        return jax.jvp(lambda *floats: loss(*floats, labels), (x, kernel), (x, kernel))[1]

    return directional


def _per_shard(loss):
    def mean(*arrays):
        return jax.lax.pmean(loss(*arrays), "d")

    mesh = Mesh(four_devices()[:2], "d")
    return jax.shard_map(mean, mesh=mesh, in_specs=(P("d"), P(), P("d")), out_specs=P())


def _per_kernel(loss):
    def total(x, kernel, labels):
        return jax.vmap(loss, (None, 0, None))(x, jnp.stack([kernel, -kernel]), labels).sum()

    return total


@pytest.mark.mesh
@pytest.mark.parametrize(
    "wrap", [case(wrap, always=wrap is _pushed) for wrap in (_pushed, _per_shard, _per_kernel)]
)
def test_a_gpu_rounds_a_summed_gradient_under_transformations(wrap):
    rng = np.random.default_rng(0)
    x, kernel = (rng.normal(0, 0.5, s).astype(jnp.bfloat16) for s in [(512, 8), (8, 300)])
    labels = rng.integers(0, 300, 512, np.int32)

    def run(loss, *floats):
        return quick_jit(jax.value_and_grad(wrap(loss), (0, 1)))(*floats, labels)

    with running_like("gpu"):
        found = run(functools.partial(jaxops.linear_cross_entropy, chunk_size=128), x, kernel)
    expected = run(peers.HEAD.stock, np.float32(x), np.float32(kernel))
    for ours, truth in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
        np.testing.assert_allclose(np.float32(ours), truth, 0, 2**-6 * np.abs(truth).max())
