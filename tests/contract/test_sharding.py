import jax
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh
from jax.sharding import PartitionSpec as P

import jaxops
from catalog.operators import BATCH, WIDTH
from catalog.probe import Probe, S, T
from jaxops._testing.compiling import quick_jit
from tests.contract.meshes import MOVES_DATA, largest_result, mesh_of, placed, specs_of
from tests.contract.results import results_of
from tests.contract.rows import assert_close, every_operator_on_request
from tests.platforms import four_devices


@pytest.mark.mesh
@every_operator_on_request
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def test_a_mesh_changes_nothing_and_gathers_nothing(op, axis_type):
    run, check = results_of(op)
    mesh = mesh_of(axis_type)
    arguments = placed(op, mesh, specs_of(op))
    with jax.set_mesh(mesh):
        compiled = quick_jit(run).lower(arguments).compile()
        results = compiled(arguments)
    hlo = compiled.as_text()
    # Class weights are looked up by label, so that one vector may move. So may a number per token
    # in a head: each shard's best word, or the labels if a chunk has one token per device.
    allowed = BATCH if op.kind == "head" else WIDTH * ("class_weights" in arguments)
    assert largest_result(hlo, MOVES_DATA) <= allowed
    if op.elementwise:
        assert results[0].sharding.is_equivalent_to(arguments[op.input].sharding, 2)
        # Only the gradient of a parameter is summed over devices.
        parameters = [g.size for g in results[1].values() if g.ndim < 2]
        assert largest_result(hlo, r"\ball-reduce(-start)?\(") <= max(parameters, default=0)
    check(jax.device_get(results))


@pytest.mark.mesh
@every_operator_on_request
def test_shard_map(op):
    """Each shard's result is that of the operator on the shard, and gradients add up over them."""
    mesh, specs = mesh_of(AxisType.Auto), specs_of(op, model=op.elementwise)
    out_specs = P("batch", "model" if op.elementwise else None)

    def as_matrix(y):
        return y.reshape(len(y) if y.ndim else 1, -1)

    def shard(arguments, position):
        def part(value, spec):
            for axis, name in enumerate(spec):
                value = value if name is None else np.split(value, 2, axis)[position[name]]
            return value

        return {name: part(value, specs[name]) for name, value in arguments.items()}

    def reference(arguments):
        def block(i, j):
            return as_matrix(op.reference(shard(arguments, {"batch": i, "model": j})))

        return np.block([[block(i, j) for j in range(1 + op.elementwise)] for i in range(2)])

    mapped = jax.shard_map(
        lambda arguments: as_matrix(op(arguments)),
        mesh=mesh,
        in_specs=(specs,),
        out_specs=out_specs,
    )
    probe = Probe(mapped, reference, op.arguments)
    y, gradients = quick_jit(lambda a: (mapped(a), probe.gradients(a)))(placed(op, mesh, specs))
    assert_close(y, reference(op.arguments))
    assert_close(probe.slopes_from(gradients), [probe.expected(S), probe.expected(T)])


@pytest.mark.mesh
@pytest.mark.parametrize("devices", [1, 2])
def test_glu_along_a_sharded_axis(devices):
    x = np.float32(np.random.default_rng(0).normal(size=(3, 8)))
    with jax.set_mesh(Mesh(four_devices()[:devices], "model", axis_types=(AxisType.Explicit,))):
        y = quick_jit(jaxops.glu)(jax.device_put(x, P(None, "model")))
    assert_close(y, x[:, :4] / (1 + np.exp(-np.float64(x[:, 4:]))))


@pytest.mark.mesh
def test_a_split_vocabulary_has_no_gradient_that_jax_could_count_twice():
    def loss(kernel):
        return jaxops.linear_cross_entropy(np.ones((3, 2)), kernel, np.arange(3), axis_name="m")

    def unchecked(f, out_specs):
        mesh = jax.sharding.Mesh(four_devices(), "m")
        options = {"mesh": mesh, "in_specs": jax.P(None, "m"), "check_vma": False}
        return quick_jit(jax.shard_map(f, out_specs=out_specs, **options))(np.zeros((2, 8)))

    np.testing.assert_allclose(unchecked(loss, jax.P()), np.log(8), 1e-6)
    with pytest.raises(ValueError, match="check_vma=True"):
        unchecked(jax.grad(loss), jax.P(None, "m"))
    with pytest.raises(ValueError, match="`axis_name`"):
        jax.pmap(jax.grad(loss), "m", devices=four_devices())(np.zeros((4, 2, 2)))
