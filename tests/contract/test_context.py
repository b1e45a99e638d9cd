"""An operator's result does not depend on the settings and types around it."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.jet import jet
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

from catalog.definitions import is_float
from catalog.operators import BATCH, OPERATORS
from catalog.probe import Probe, S, T
from jaxops._testing.compiling import quick_jit
from tests.contract.meshes import mesh_of, placed, specs_of
from tests.contract.results import results_of
from tests.contract.rows import ONE_PER_MECHANISM, assert_close, each, every_operator_on_request

pytestmark = pytest.mark.slow
WRAPPERS = {"plain": lambda f: f, "jit": jax.jit, "checkpoint": jax.checkpoint}


def check_gradients(op, function, mesh):
    """`function` must be `op` by another route."""
    probe = Probe(function, op.reference, op.arguments)
    arguments = placed(op, mesh, specs_of(op, model=False))
    with jax.set_mesh(mesh):
        gradients = jax.device_get(quick_jit(probe.gradients)(arguments))
    assert_close(probe.slopes_from(gradients), [probe.expected(S), probe.expected(T)])


@pytest.mark.mesh
@each(OPERATORS, always={*ONE_PER_MECHANISM, "embed"})
def test_reduced_arrays_get_one_devices_gradient(op):
    """What has a batch axis is reduced along the mesh's other axis."""

    def reduced(value):
        spec = (
            P("batch", reduced={"model"}) if value.shape[:1] == (BATCH,) else P(reduced={"batch"})
        )
        return jax.reshard(value, spec) if is_float(value) else value

    check_gradients(op, lambda a: op(jax.tree.map(reduced, a)), mesh_of(AxisType.Explicit))


@pytest.mark.mesh
@every_operator_on_request
def test_partly_manual_shard_map(op):
    """Both shards get every argument whole, scaled by a 1 that differs in type between them."""

    def on_shard(arguments):
        one = jnp.float32(jax.lax.axis_index("model") >= 0)
        return jax.lax.pmean(op(arguments | {op.input: one * arguments[op.input]}), "model")

    mapped = jax.shard_map(on_shard, in_specs=P(), out_specs=P(), axis_names={"model"})
    check_gradients(op, mapped, mesh_of(AxisType.Explicit))


@every_operator_on_request
def test_the_transpose_of_a_pullback_is_the_jvp(op):
    probe = Probe(op, op.reference, op.arguments)

    def pushed(floats):
        y, pull = jax.vjp(lambda floats: op(op.arguments | floats), floats)
        (tangent,) = jax.linear_transpose(pull, y)((probe.directions[T],))
        return jnp.sum(probe.weights * jnp.cos(y) * tangent)

    floats = {name: op.arguments[name] for name in probe.directions[T]}
    assert_close(quick_jit(pushed)(floats), probe.expected(T))


@every_operator_on_request
def test_debug_nans_and_infs_without_jit(op):
    run, check = results_of(op)
    with jax.debug_nans(True), jax.debug_infs(True), jax.disable_jit():
        results = run(op.arguments)
    check(results)


@each([op for op in OPERATORS if op.kind == "head"], always={"linear_cross_entropy"})
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_matmul_precision_reaches_the_backward_pass(op, wrapper):
    def loss(x, kernel):
        with jax.default_matmul_precision("highest"):
            return op(op.arguments | {"x": x, "kernel": kernel}).sum()

    gradients = jax.jit(jax.grad(WRAPPERS[wrapper](loss), (0, 1)))
    text = gradients.lower(op.arguments["x"], op.arguments["kernel"]).as_text()
    products = re.findall(r"stablehlo.dot_general.*", text)
    assert len(products) >= 3
    assert all("[HIGHEST, HIGHEST]" in product for product in products)


@each([op for op in OPERATORS if op.elementwise and "key" in op.arguments], always={"dropout"})
@pytest.mark.parametrize("wrapper", ["plain", "jit"])
@pytest.mark.parametrize(
    "setting",
    [
        jax.enable_x64,
        lambda: jax.threefry_partitionable(False),
        lambda: jax.default_prng_impl("rbg"),
    ],
    ids=["x64", "threefry", "rbg"],
)
def test_both_passes_draw_the_same_numbers(op, wrapper, setting):
    def f(x):
        with setting():
            return op(op.arguments | {"x": x, "key": jax.random.PRNGKey(np.uint32(3))})

    # The operators are affine on each side of 0.
    x, f = jnp.asarray(op.arguments["x"]), WRAPPERS[wrapper](f)
    assert_close(jax.vjp(f, x)[1](jnp.ones_like(x))[0], (f(2 * x) - f(x)) / x)


@every_operator_on_request
def test_jet(op):
    probe = Probe(op, op.reference, op.arguments)

    def derivatives(t):
        def moved(t):
            return op(probe.moved(op.arguments, 0 * t, t))

        y, (first, second) = jet(moved, (t,), ([jnp.ones_like(t), jnp.zeros_like(t)],))
        chained = jnp.cos(y) * first, jnp.cos(y) * second - jnp.sin(y) * first**2
        return [jnp.sum(probe.weights * each) for each in chained]

    assert_close(quick_jit(derivatives)(np.float32(0)), [probe.expected(T), probe.expected(T, T)])
