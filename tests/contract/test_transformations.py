import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export

from catalog.definitions import is_float, widen
from catalog.operators import BATCH, OPERATORS
from catalog.probe import Probe, S, T
from jaxops._testing.compiling import quick_jit
from tests.contract.results import results_of, varied
from tests.contract.rows import assert_close, each, every_operator_on_request


@every_operator_on_request
def test_nested_vmap(op):
    """The inner map is over the input, on its last axis; the outer one is over all the rest."""
    run, check = results_of(op)
    inner = {name: -1 if name == op.input else None for name in op.arguments}
    outer = {name: 1 if name == op.input else 0 for name in op.arguments}
    if len(op.arguments) > 1:
        outer[op.input] = None

    def arguments_at(i, j):
        return {
            name: varied(value, i * (outer[name] is not None) + 2 * j * (inner[name] is not None))
            for name, value in op.arguments.items()
        }

    def stacked(items, axes):
        return {
            k: items[0][k] if axes[k] is None else np.stack([d[k] for d in items], axes[k])
            for k in axes
        }

    batch = stacked([stacked([arguments_at(i, j) for j in range(3)], inner) for i in (0, 1)], outer)
    results = jax.device_get(quick_jit(jax.vmap(jax.vmap(run, (inner,)), (outer,)))(batch))
    for index in [(0, 1), (1, 2)]:
        check(jax.tree.map(lambda r, index=index: r[index], results), arguments_at(*index))


@every_operator_on_request
def test_export_with_a_symbolic_batch(op):
    (batch,) = export.symbolic_shape("batch")

    def abstract(value):
        shape = [batch if size == BATCH else size for size in value.shape]
        return jax.ShapeDtypeStruct(shape, value.dtype)

    def run(arguments):
        floats = {name: value for name, value in arguments.items() if is_float(value)}
        y, pull = jax.vjp(lambda floats: op(arguments | floats), floats)
        return y, pull(jnp.cos(y))[0]

    shapes = jax.tree.map(abstract, op.arguments)
    exported = export.export(jax.jit(run), platforms=["cpu", "cuda", "tpu"])(shapes)
    restored = export.deserialize(exported.serialize())
    fewer = jax.tree.map(lambda a: a[:7] if a.shape[:1] == (BATCH,) else a, op.arguments)
    y, gradients = quick_jit(restored.call)(fewer)
    probe = Probe(op, op.reference, fewer)
    probe.weights = np.ones_like(probe.weights)
    assert_close(y, op.reference(fewer))
    assert_close(probe.slopes_from(gradients), [probe.expected(S), probe.expected(T)])


@contextlib.contextmanager
def strict():
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        yield


@every_operator_on_request
def test_strict_promotion_and_debug_nans(op):
    run, check = results_of(op)
    with strict(), jax.debug_nans(True):
        results = quick_jit(run)(op.arguments)
    check(results)


@every_operator_on_request
def test_float64(op):
    run, check = results_of(op)
    arguments = widen(op.arguments)
    with jax.enable_x64():
        y, gradients = results = quick_jit(run)(arguments)
        assert {a.dtype for a in (y, *gradients.values())} == {np.dtype(np.float64)}
        assert_close(y, op.reference(arguments), 1e-13)
        check(jax.device_get(results), arguments, 1e-6)


@every_operator_on_request
@pytest.mark.parametrize(
    ("dtype", "wide"), [(jnp.float32, True), (jnp.bfloat16, False), (jnp.float8_e4m3fn, True)]
)
def test_dtypes_by_eval_shape(op, dtype, wide):
    """The inputs have `dtype` and the parameters the default float type."""
    inputs = {op.input, "up", "kernel", "teacher_logits", "teacher_x", "teacher_kernel"}
    inputs |= {"key", "value"} if op.kind == "attention" else set()
    parameters = widen(op.arguments) if wide else op.arguments
    arguments = {k: v.astype(dtype) if k in inputs else v for k, v in parameters.items()}
    if "bias" in arguments and "kernel" in arguments:
        arguments["bias"] = arguments["bias"].astype(dtype)
    run, _ = results_of(op)
    with jax.enable_x64(wide), strict():
        y, gradients = jax.eval_shape(run, arguments)
    is_loss = op.kind in ("loss", "head")
    assert (y.shape, y.dtype) == (
        op.reference(op.arguments).shape,
        jnp.float32 if is_loss else dtype,
    )
    for name, gradient in gradients.items():
        assert (gradient.shape, gradient.dtype) == (arguments[name].shape, arguments[name].dtype)


@each(op for op in OPERATORS if op.elementwise or "softmax" in op.name)
def test_donation_reuses_the_buffer(op):
    others = {name: value for name, value in op.arguments.items() if name != op.input}
    x = jnp.array(op.arguments[op.input])
    address = x.unsafe_buffer_pointer()
    y = quick_jit(lambda x: op(others | {op.input: x}), donate_argnums=0)(x)
    assert y.unsafe_buffer_pointer() == address
    assert_close(y, op.reference(op.arguments))


@every_operator_on_request
def test_eager_calls_compile_once(op, caplog):
    def as_python(arguments):
        return {name: value if value.shape else value.item() for name, value in arguments.items()}

    changed = {name: varied(value, 1) for name, value in op.arguments.items()}
    op(as_python(op.arguments))
    with jax.log_compiles():
        y = op(as_python(changed))
    assert "Compiling" not in caplog.text
    assert_close(y, op.reference(changed))
