"""What a head multiplies and holds, read from programs that are compiled and never run."""

import functools
import re

import jax
import pytest
from jax import lax

import jaxops
from catalog import peers
from jaxops._testing.residuals import saved_bytes
from tests.operators.head_shapes import array, head_arrays, temporary_bytes
from tests.platforms import cpu_only, four_devices, variants_of

pytestmark = [cpu_only, pytest.mark.slow]
MIB = 2**20
PLANS = {
    "accumulate": {"optimize": "speed", "chunk_size": 128},
    "store": {},
    "recompute": {"optimize": "memory", "chunk_size": 128},
}


def training_step(loss=jaxops.linear_cross_entropy, **options):
    return jax.value_and_grad(functools.partial(loss, **options), (0, 1))


def products(f, *arrays):
    """The operands' dtypes and the precision of each distinct product that a GPU is given."""
    text = jax.jit(f).trace(*arrays).lower(lowering_platforms=("cuda",)).as_text()
    pattern = r"dot_general.*precision = \[(\w+).*: \(tensor<(\w*)x(\w+)>, tensor<(\w*)x(\w+)>\)"
    return [(a, b, precision) for precision, _, a, _, b in set(re.findall(pattern, text))]


@pytest.mark.parametrize("plan", PLANS)
@pytest.mark.parametrize(
    ("precision", "lowered"),
    [(None, "DEFAULT"), ("tensorfloat32", "HIGH"), (lax.Precision.HIGH, "HIGH")],
)
def test_a_precision_for_float32_leaves_bfloat16_products_alone(plan, precision, lowered):
    arrays = head_arrays(256, 64, 4096, "bfloat16")
    expected = [("bf16", "bf16", lowered)] * (4 if plan == "recompute" else 3)
    assert products(training_step(precision=precision, **PLANS[plan]), *arrays) == expected
    if isinstance(precision, str):
        with jax.default_matmul_precision(precision):
            assert products(training_step(**PLANS[plan]), *arrays) == expected


@pytest.mark.parametrize("plan", PLANS)
def test_a_float16_head_multiplies_in_float16(plan):
    with variants_of("gpu"):
        found = products(training_step(**PLANS[plan]), *head_arrays(256, 64, 4096, "float16"))
    assert found == [("f16", "f16", "DEFAULT")] * (4 if plan == "recompute" else 3)


@pytest.mark.parametrize("plan", PLANS)
@pytest.mark.parametrize(
    ("dtype", "words", "precision"),
    [("bfloat16", 4096, "highest"), ("bfloat16", 4088, None), ("float16", 4096, "highest")],
)
def test_the_backward_products_that_must_be_float32(plan, dtype, words, precision):
    step = training_step(precision=precision, **PLANS[plan])
    found = products(step, *head_arrays(256, 64, words, dtype))
    assert sum(left == right == "f32" for left, right, _ in found) == 2
    assert {lowered for *_, lowered in found} == {(precision or "default").upper()}


@pytest.mark.parametrize(
    ("loss", "shared", "mapped"),
    [
        (
            jaxops.linear_cross_entropy,
            {"class_weights": array(128000), "label_smoothing": array()},
            {},
        ),
        (jaxops.linear_cross_entropy, {}, {"bias": array(64, 128000), "softcap": array(64)}),
        (jaxops.linear_log_probs, {}, {"temperature": array(64)}),
        (jaxops.linear_log_probs, {}, {"where": array(64, 128000, dtype="bool")}),
    ],
)
def test_no_option_gives_each_mapped_sequence_a_kernel_gradient(loss, shared, mapped):
    def total(x, kernel, labels, shared, mapped):
        return jax.vmap(lambda x, y, own: loss(x, kernel, y, **shared, **own))(
            x, labels, mapped
        ).sum()

    arrays = array(64, 256, 1024), array(1024, 128000), array(64, 256, dtype="int32")
    assert (
        temporary_bytes(jax.grad(total, (0, 1)), *arrays, shared, mapped) < 400 * MIB
    )  # The kernel has 500.


def test_a_teachers_kernel_is_never_converted_whole():
    loss = functools.partial(jaxops.linear_distillation_loss, optimize="memory")
    student = array(16384, 1024), array(1024, 128000)
    teacher = array(16384, 4096), array(4096, 128000, dtype="bfloat16")
    assert temporary_bytes(jax.grad(loss), *student, *teacher) < 1000 * MIB


@pytest.mark.parametrize("sizes", [(4096, 4096, 4096), (65536, 4096, 1000), (1024, 1024, 3000)])
def test_a_small_vocabulary_needs_no_more_memory_than_the_tuned_loss(sizes):
    ours, tuned = (
        temporary_bytes(training_step(loss), *head_arrays(*sizes))
        for loss in (jaxops.linear_cross_entropy, peers.HEAD.tuned)
    )
    assert ours <= tuned


def test_optimize_memory_saves_nothing_of_the_logits_size():
    x, kernel, labels = head_arrays(4096, 512, 32768, "bfloat16")
    loss = functools.partial(jaxops.linear_cross_entropy, optimize="memory")
    inputs = 2 * (x.size + kernel.size)
    assert saved_bytes(loss, x, kernel, constants=[labels]) < inputs + 128 * 4096


def test_no_more_than_4_gib_of_logits_are_stored():
    x, kernel, labels = head_arrays(65536, 512, 65536, "bfloat16")
    assert saved_bytes(jaxops.linear_log_probs, x, kernel, constants=[labels]) < 2**32


@pytest.mark.mesh
@pytest.mark.parametrize(("transposed", "whole"), [(False, "[{}, {?}]"), (True, "[{?}, {}]")])
def test_a_kernel_split_along_its_hidden_axis_is_gathered_before_the_chunks(transposed, whole):
    """Only the lowered program shows it, since the CPU's compiler would do this unasked."""
    loss = functools.partial(jaxops.linear_cross_entropy, chunk_size=256, transposed=transposed)
    with jax.set_mesh(jax.sharding.Mesh(four_devices(), "d", (jax.sharding.AxisType.Auto,))):
        text = jax.jit(loss).lower(*head_arrays(4096, 512, 512)).as_text()
    assert re.search(rf"sharding_constraint.*{re.escape(whole)}.*<512x512xf32>", text)


LARGE, FEW_TOKENS, SMALL = (8192, 1024, 32768), (512, 1024, 32768), (4096, 4096, 4096)


@pytest.mark.parametrize(
    ("plan", "sizes", "dtype", "options"),
    [
        ("accumulate", LARGE, "float32", {}),
        ("accumulate", LARGE, "bfloat16", {}),
        ("accumulate", LARGE, "float32", {"optimize": "speed", "chunk_size": 64}),
        ("accumulate", LARGE, "float32", {"optimize": "memory", "wanted": 0}),
        ("accumulate", LARGE, "float32", {"reduction": "none", "wanted": 0}),
        ("store", FEW_TOKENS, "float32", {}),
        ("store", (4096, 1024, 32768), "bfloat16", {}),
        ("store", SMALL, "float32", {}),
        ("store", LARGE, "bfloat16", {"reduction": "none"}),
        ("store", LARGE, "float32", {"reduction": "none", "optimize": "speed"}),
        ("recompute", LARGE, "float32", {"reduction": "none"}),
        ("recompute", LARGE, "float32", {"optimize": "memory"}),
        ("recompute", SMALL, "float32", {"optimize": "memory"}),
        ("recompute", FEW_TOKENS, "float16", {}),
        ("recompute", FEW_TOKENS, "float32", {"chunk_size": 64}),
        ("recompute", (2**17, 1024, 32768), "bfloat16", {"reduction": "none"}),
    ],
)
def test_the_choice_of_plan(plan, sizes, dtype, options, caplog):
    """`wanted` names the arguments to differentiate."""
    caplog.set_level("DEBUG", "jaxops")
    options = dict(options)
    wanted = options.pop("wanted", (0, 1))
    step = jax.grad(lambda *a: jaxops.linear_cross_entropy(*a, **options).sum(), wanted)
    jax.eval_shape(step, *head_arrays(*sizes, dtype))
    assert f"takes the plan {plan!r}, because " in caplog.text


@pytest.mark.mesh
@pytest.mark.parametrize("trained", [(0, 1), (0,)])
def test_memory_never_gathers_a_kernel_that_is_split_along_the_hidden_axis(trained):
    split = jax.NamedSharding(jax.sharding.Mesh(four_devices(), "d"), jax.P("d"))
    arrays = [a.update(sharding=split) for a in head_arrays(256, 2048, 65536)]
    loss = functools.partial(jaxops.linear_cross_entropy, optimize="memory")
    step = jax.jit(jax.value_and_grad(loss, trained), out_shardings=(None, split))
    held = step.lower(*arrays).compile().memory_analysis().temp_size_in_bytes
    assert held < 4 * arrays[1].size / 2
