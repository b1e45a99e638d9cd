"""Each variant alone, against the reference form of the operator that calls it."""

import functools
import re

import jax
import numpy as np
import pytest

import jaxops
import jaxops.linen
from benchmarks.offline.hlo import Program
from catalog import peers, samples
from catalog.activations import ACTIVATIONS
from catalog.operators import BY_NAME
from jaxops._testing.compiling import quick_jit
from tests.contract.results import results_of
from tests.contract.rows import assert_close, case
from tests.platforms import VARIANTS, cpu_only, cpu_variants, four_devices

pytestmark = cpu_only
CALLERS = {
    "softplus": "exp_nonpositive log1p_unit_interval nan_if_invalid",
    "glu": "logistic_gate",
    "swiglu": "swish_gate",
    "silu": "silu_value",
    "gelu": "cubic_decay",
    "tanh_shrink": "x_minus_tanh",
    "dropout": "uniform_draws successes",
    "softmax": "softmax_value softmax_forward softmax_vjp",
    "log_softmax": "log_softmax_forward log_softmax_backward cotangent_sum exponentials",
    "layer_norm": "weighted_sum norm_sums",
    "nll_loss": "before_a_sum",
    "relu": "above_zero",
    "hard_sigmoid": "clipped_sum",
    "cross_entropy": "rival_sum computed_once",
    "linear_cross_entropy": "add_outer_products",
}
CALLER_OF = {name: BY_NAME[label] for label, names in CALLERS.items() for name in names.split()}


# The others change only a head that is large, sharded or in half precision.
HEADS = dict.fromkeys(
    ["take_part", "put_part", "product", "empty_like"],
    ((64, 8, 4096), "bfloat16", {"chunk_size": 16}),
)
HEADS["in_order"] = (8, 4, 8), "float32", {"optimize": "speed"}
HEADS["head_forward"] = HEADS["backward_recomputing"] = (
    (2048, 2, 4096),
    "float32",
    {"ignore_index": 0},
)
HEADS["backward_from_stored"] = (2048, 2, 4096), "float32", {"ignore_index": 0, "optimize": "speed"}


def program_that_calls(name):
    """A function and its arguments."""
    if name in CALLER_OF:
        return results_of(CALLER_OF[name])[0], [CALLER_OF[name].arguments]
    if name == "softmax_backward":  # In float32 it has nothing to compute again.
        x = samples.drawn(samples.Sample((8, 4), "bfloat16"))
        return lambda x: jax.vjp(jaxops.softmax, x)[1](x), [x]
    if name in ("kept_in_memory", "stays_rounded"):
        x = samples.drawn(samples.Sample((8, 4), "bfloat16"))
        return lambda x: jax.vjp(functools.partial(jaxops.softplus, keep="output"), x)[1](x), [x]
    if name == "two_sums":
        x = samples.drawn(samples.Sample((2, 3, 5, 4)))
        return lambda x: jax.vjp(lambda x: jaxops.group_norm(x, 2), x)[1](jax.numpy.cos(x)), [x]
    if name == "measure_rows":  # An accelerator's variant serves only groups in half precision.
        x = samples.drawn(samples.Sample((2, 3, 5, 4), "bfloat16"))
        return jax.grad(lambda s, x: jaxops.group_norm(x, 2, s).sum()), [np.ones(4, "f"), x]
    if name == "measure_part":
        norm = jaxops.linen.LayerNorm(use_scale=False, use_bias=False)
        return lambda x: norm.apply({}, x, mask=x > -3), [BY_NAME["layer_norm"].arguments["x"]]
    shape, dtype, options = HEADS[name]
    inputs, labels = samples.drawn(peers.HEAD.arguments(shape, dtype))
    loss = functools.partial(jaxops.linear_cross_entropy, **{"optimize": "memory"} | options)
    if name == "backward_from_stored":
        return jax.value_and_grad(lambda *a: loss(*a, reduction="none").mean(), (0, 1)), [
            *inputs,
            *labels,
        ]
    if name == "empty_like":
        alone = jax.NamedSharding(jax.sharding.Mesh(jax.devices()[:1], "d"), jax.P())
        inputs = jax.device_put(inputs, alone)
    if name == "in_order":
        inputs = jax.device_put(
            inputs, jax.NamedSharding(jax.sharding.Mesh(four_devices(), "d"), jax.P("d"))
        )
        labels = jax.device_get(labels)
    return jax.value_and_grad(loss, (0, 1)), [*inputs, *labels]


@pytest.mark.mesh
@pytest.mark.parametrize(
    ("name", "platform"),
    [
        case(*key, always=key[1] == "gpu" and key[0] not in HEADS)
        for key in VARIANTS
        if "attention" not in key[0]  # Its own tests run each variant against the definition.
    ],
)
def test_a_variant_agrees_with_the_reference_form(name, platform, monkeypatch):
    monkeypatch.setattr("jaxops._heads.plans._LOGITS_PER_BLOCK", 1)

    def run(variants):
        f, arguments = program_that_calls(name)
        with cpu_variants(variants):
            lowered = quick_jit(f).lower(*arguments)
        return lowered.as_text(), jax.tree.map(np.float32, lowered.compile()(*arguments))

    (program, results), (reference, expected) = run({name: VARIANTS[name, platform]}), run({})
    assert program != reference
    assert_close(results, expected, 2e-6)


@pytest.mark.parametrize(
    "label", [*(row.label for row in ACTIVATIONS), "swiglu", "geglu", "dropout", "dropout(fast)"]
)
def test_an_elementwise_operator_is_one_pass_each_way(label, pytestconfig):
    """A gated unit may store its gate, and a dropout its mask, a byte an element."""
    if pytestconfig.getoption("--variants") not in (None, "cpu"):
        pytest.skip("about the CPU's own variants")
    op, shape = BY_NAME[label], (256, 256)
    inputs, constants = samples.abstract(op.peers.arguments(shape, "float32"))

    def large_floats(f, *arguments):
        program = Program(jax.jit(f).lower(*arguments).compile().as_text())
        results = (r for step, _, _ in program.executed() for r in step.results)
        return sum(r.dtype == "f32" and r.size >= np.prod(shape) for r in results)

    def gradient(inputs, constants, g):
        return jax.vjp(lambda x: op.ours(x, *inputs[1:], *constants), inputs[0])[1](g)

    assert large_floats(op.ours, *inputs, *constants) == 1
    assert large_floats(gradient, inputs, constants, inputs[0]) <= len(inputs)


@pytest.mark.parametrize("label", ["softplus", "log_sigmoid", "gelu", "silu", "mish", "elu"])
def test_an_activation_avoids_a_tpus_coarse_functions(label):
    step = jax.jit(jax.value_and_grad(BY_NAME[label].ours))
    program = jax.export.export(step, platforms=["tpu"])(np.float32(1)).mlir_module()
    assert not re.search(r"stablehlo\.(log|exponential|tanh)", program)
