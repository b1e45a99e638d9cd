"""What the H100's and the TPU's compilers state exactly. Each needs its extra installed."""

import functools

import jax
import jax.numpy as jnp
import pytest

import jaxops
from benchmarks import attention, core_operators, heads, llama
from benchmarks.offline.__main__ import compile_for
from benchmarks.offline.targets import TARGETS
from benchmarks.work import Work
from catalog import peers
from catalog.operators import BY_NAME
from catalog.samples import Sample

SHAPE = TOKENS, HIDDEN, WORDS = 8192, 512, 32768


@pytest.fixture(params=TARGETS)
def target(request):
    target = TARGETS[request.param]
    if not target.is_installed or jax.config.jax_platforms != "cpu":
        pytest.skip(f"needs the extra {target.extra}, and JAX_PLATFORMS=cpu")
    return target


def against_stock(target, work, label):
    (function,) = (f for name, f in work.ours.items() if name.startswith(label + " "))
    return *compile_for(target, work, function), compile_for(target, work, work.stock)[1]


@pytest.mark.parametrize(
    ("variant", "products", "share"),
    [("", 3, 1 / 2), ("(logging)", 3, 1 / 2), ("(memory)", 4, 1 / 4)],
)
def test_a_bfloat16_head_multiplies_in_bfloat16(target, variant, products, share):
    work = heads.head(peers.HEAD, SHAPE, "bfloat16")
    program, ours, stock = against_stock(target, work, "linear_cross_entropy" + variant)
    assert [product.dtypes for product, _ in program.products()] == [("bf16", "bf16")] * products
    assert ours["temporary_bytes"] <= share * stock["temporary_bytes"]


def test_a_heads_float32_sum_does_not_outlive_its_backward_pass(target):
    """Stock's attention puts the peak in the layers, after the head and before the tied table."""
    _, ours, stock = against_stock(target, llama.step("default", "checkpointed"), "step")
    assert ours["temporary_bytes"] <= 1.01 * stock["temporary_bytes"]


@pytest.mark.parametrize("layout", heads.LAYOUTS)
def test_the_head_on_four_devices(target, layout):
    work = heads.on_mesh(layout, (4 * TOKENS, HIDDEN, WORDS), "bfloat16")
    _, ours, stock = against_stock(target, work, "linear_cross_entropy")
    assert ours["temporary_bytes"] <= stock["temporary_bytes"]
    assert 0 < ours["collective_bytes"] <= 2 * stock["collective_bytes"]


@pytest.mark.parametrize("label", ["softplus", "dropout", "softmax", "cross_entropy", "rms_norm"])
def test_an_operator_stores_no_float32_copy(target, label):
    op = BY_NAME[label]
    work = Work.of(op.peers, [op], "", (16384, 1024), "bfloat16")
    assert compile_for(target, work, op.ours)[1]["temporary_bytes"] < 4 * 16384 * 1024


def _scanned(f):
    return lambda q, *others: jax.lax.scan(lambda q, _: (f(q, *others), None), q, length=3)[0]


def _mapped(f):
    def run(*arrays):
        return jax.vmap(f, 1, 1)(*(x.reshape(-1, 2, *x.shape[1:]) for x in arrays))

    return run


def _in_shard_map(f):
    return jax.shard_map(f, in_specs=jax.P("d"), out_specs=jax.P("d"))


@pytest.mark.parametrize("devices", [1, 4])
@pytest.mark.parametrize(
    "wrap", [jax.jit, jax.checkpoint, _scanned, _mapped, _in_shard_map], ids=lambda f: f.__name__
)
def test_cudnn_runs_once_each_way_on_its_own_shard(target, wrap, devices):
    """The mask is whole on every device, as that of Flax's `make_causal_mask` is."""
    if target is not TARGETS["h100"]:
        pytest.skip("cuDNN is NVIDIA's")
    mesh, batch, length = target.mesh(d=devices), 24, 256
    attend = functools.partial(jaxops.dot_product_attention, implementation="cudnn")

    def loss(q, k, v, mask):
        return jnp.float32(
            wrap(lambda q, k, v, mask: attend(q, k, v, mask=mask))(q, k, v, mask)
        ).sum()

    def abstract(shape, dtype, *axes):
        return jax.ShapeDtypeStruct(shape, dtype, sharding=jax.NamedSharding(mesh, jax.P(*axes)))

    q, k = (abstract((batch, length, heads, 64), jnp.bfloat16, "d") for heads in (4, 2))
    mask = abstract((batch, 1, length, length), bool)
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        program, facts = target.compile(jax.grad(loss, (0, 1, 2)), q, k, k, mask)
    calls = [(step, body) for step, body, _ in program.executed() if "__cudnn$fmha" in step.text]
    assert len(calls) == 2
    assert {body[name].results[0].shape[0] for step, body in calls for name in step.operands} == {
        batch // devices
    }
    assert facts["collective_bytes"] == 0


def kernels_of(target, work):
    if target is not TARGETS["h100"]:
        pytest.skip("cuDNN is NVIDIA's")
    program, facts = compile_for(target, work, *work.ours.values())
    return [step for step, *_ in program.executed() if "__cudnn$fmha" in step.text], facts


@pytest.mark.parametrize("rule", ["", "causal", "causal window lengths", "learned bias", "packed"])
@pytest.mark.parametrize(("length", "width"), [(2047, 64), (2048, 256)])
def test_each_kind_of_call_takes_one_kernel_each_way(target, rule, length, width):
    work = attention.on_cudnn((2, length, 4, width), 2, rule, implementation="cudnn")
    kernels, _ = kernels_of(target, work)
    is_dense = rule in ("learned bias", "packed")
    assert ["Bias" in step.text for step in kernels] == [is_dense] * 2


@pytest.mark.parametrize("sizes", [{"d": 1, "m": 4}, {"d": 2, "m": 2}, {"d": 1, "m": 3}], ids=str)
@pytest.mark.parametrize(
    ("batch", "heads", "key_heads"), [(4, 16, 1), (4, 16, 2), (2, 12, 3), (3, 6, 6), (1, 6, 2)]
)
def test_cudnn_compiles_however_the_mesh_divides_the_heads(target, sizes, batch, heads, key_heads):
    """The arrays are split before they are cut into heads, as a projection's result is."""
    mesh = target.mesh(**sizes)

    def split(attend):
        def run(q, k, v, padding):
            sharding = jax.NamedSharding(mesh, jax.P("d", None, "m"))
            flat = (jax.lax.collapse(x, 2) for x in (q, k, v))
            arrays = (jax.lax.with_sharding_constraint(x, sharding) for x in flat)
            return attend(*(x.reshape(*x.shape[:2], -1, 48) for x in arrays), padding)

        return run

    work = attention.on_cudnn((batch, 256, heads, 48), key_heads, "causal", implementation="cudnn")
    work = work._replace(ours={"": split(*work.ours.values())}, mesh=sizes)
    assert len(kernels_of(target, work)[0]) == 2


@pytest.mark.parametrize("operator", ["relu", "hard_sigmoid", "softplus(keep=output)"])
def test_an_mlp_keeps_one_wide_array_a_block(target, operator):
    if target is not TARGETS["h100"]:
        pytest.skip("only a GPU packs bits")
    program, ours, stock = against_stock(target, core_operators.work(operator, "an MLP"), "core")
    assert ours["temporary_bytes"] <= 0.66 * stock["temporary_bytes"]
    results = [{r.dtype for r in step.results} for step, *_ in program.executed() if step.is_fusion]
    packing = [dtypes for dtypes in results if "u8" in dtypes]
    assert packing == [{"u8", "bf16"}] * 4 * ("keep" not in operator)  # One kernel with the value.


@pytest.mark.parametrize("axes", [("d", "m"), (None, ("d", "m"))], ids=str)
@pytest.mark.parametrize("width", [2048, 100])
def test_bits_need_no_collective(target, axes, width):
    op, x = BY_NAME["leaky_relu"], Sample((1004, width), "bfloat16", axes=axes)
    work = Work({}, op.peers.baselines, [x], [], mesh={"d": 2, "m": 2})
    assert compile_for(target, work, op.ours)[1]["collective_bytes"] == 0
