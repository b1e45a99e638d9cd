"""The offline benchmark's reader, on programs whose answer is known."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from benchmarks.offline.hlo import Program
from benchmarks.offline.targets import h100_seconds, tpu_seconds
from tests.platforms import cpu_only, four_devices

MATRIX = jax.ShapeDtypeStruct((64, 64), jnp.float32)


def compiled(f, *arguments, stated=None):
    return Program(jax.jit(f).lower(*arguments).compile().as_text(), stated)


def traffic(program):
    return sum(n * program.traffic(step, body) for step, body, n in program.executed())


@cpu_only
def test_products_in_nested_loops():
    def f(x, w):
        return lax.fori_loop(
            0, 5, lambda _, x: lax.fori_loop(0, 3, lambda _, x: jnp.sin(x @ w), x), x
        )

    ((product, runs),) = compiled(f, jnp.ones((8, 64)), MATRIX).products()
    assert (product.dtypes, product.flops, runs) == (("f32", "f32"), 2 * 8 * 64 * 64, 15)


@cpu_only
def test_a_kernel_reads_its_operands_and_writes_its_result():
    assert traffic(compiled(lambda a, b: jnp.sin(a) + b, MATRIX, MATRIX)) == 3 * 4 * 64 * 64


@cpu_only
def test_a_slice_reads_only_its_part():
    assert traffic(compiled(lambda a: jnp.sin(a[:16]), MATRIX)) == 2 * 4 * 16 * 64


@pytest.mark.mesh
@cpu_only
@pytest.mark.parametrize(
    ("collective", "rows"),
    [
        (lambda x: lax.psum(x, "d"), 16),
        (lambda x: lax.all_gather(x, "d", tiled=True), 64),
        (lambda x: lax.psum_scatter(x, "d", tiled=True), 16),
        (lambda x: lax.fori_loop(0, 3, lambda _, x: x + jnp.sin(lax.psum(x, "d")), x), 48),
    ],
)
def test_bytes_in_collectives(collective, rows):
    mapped = jax.shard_map(
        collective, mesh=Mesh(four_devices(), "d"), in_specs=P("d"), out_specs=P("d")
    )
    assert compiled(mapped, MATRIX).collective_bytes() == 4 * 64 * rows


@cpu_only
def test_a_loop_of_unknown_length_is_refused():
    program = compiled(lambda x: lax.while_loop(lambda x: x[0, 0] < 9, jnp.exp, x), MATRIX)
    with pytest.raises(ValueError, match="does not count"):
        list(program.executed())


@cpu_only
def test_a_stated_length_counts_for_the_loop_that_it_names():
    def f(x, n):
        with jax.named_scope("first"):
            x = lax.fori_loop(0, n, lambda _, x: x @ x, x)
        return lax.fori_loop(0, n, lambda _, x: x @ x.T, x)

    program = compiled(f, MATRIX, 1, stated={"first/while": 7, "while": 2})
    assert [runs for _, runs in program.products()] == [7, 2]


@cpu_only
@pytest.mark.parametrize(("branch", "products"), [(0, 1), (1, 2)])
def test_a_stated_branch(branch, products):
    def f(x, flag):
        return lax.cond(flag, lambda: jnp.sin(x @ x) @ x, lambda: x @ x)

    assert len(compiled(f, MATRIX, True, stated={"cond": branch}).products()) == products
    with pytest.raises(ValueError, match="State which branch"):
        compiled(f, MATRIX, True).products()


@pytest.mark.parametrize(
    "update",
    [
        "%done = f32[16,100]{1,0} dynamic-update-slice(%stack, %row, %i, %i)",
        """%start = ((f32[16,100], f32[1,100], s32[]), f32[16,100], u32[]) \
fusion-start(%stack, %row, %i), kind=kLoop, calls=%put
  %done = f32[16,100]{1,0} fusion-done(%start)""",
    ],
)
def test_a_scan_pays_for_the_row_that_it_stacks(update):
    program = Program(f"""%put (a: f32[16,100]) -> f32[16,100] {{
  %a = f32[16,100]{{1,0}} parameter(0)
  %b = f32[1,100]{{1,0}} parameter(1)
  %c = s32[] parameter(2)
  ROOT %d = f32[16,100]{{1,0}} dynamic-update-slice(%a, %b, %c, %c)
}}
ENTRY %main (stack: f32[16,100]) -> f32[16,100] {{
  %stack = f32[16,100]{{1,0}} parameter(0)
  %row = f32[1,100]{{1,0}} parameter(1)
  %i = s32[] parameter(2)
  {update}
}}""")
    assert traffic(program) == pytest.approx(2 * 400, abs=4)  # The index may count too.


def seconds(model, line):
    program = Program(f"""ENTRY %main (a: bf16[4000,4000]) -> bf16[4000,4000] {{
  %a = bf16[4000,4000]{{1,0}} parameter(0)
  ROOT %b = bf16[4000,4000]{{1,0}} {line}
}}""")
    ((step, body, _),) = program.executed()
    return model(program, step, body)


def test_the_models_of_time():
    assert seconds(h100_seconds, "negate(%a)") == pytest.approx(2e-6 + 64e6 / 3e12)
    product = "dot(%a, %a), lhs_contracting_dims={1}, rhs_contracting_dims={0}"
    assert seconds(h100_seconds, product) == pytest.approx(2e-6 + 128e9 / 8e14)
    assert seconds(tpu_seconds, 'negate(%a), backend_config={"estimated_cycles":"1500"}') == 1e-6


@pytest.mark.parametrize(
    ("kernel", "mask", "share"),
    [("Softmax", "NO_MASK", 1), ("Softmax", "CAUSAL", 0.5), ("SoftmaxBackward", "CAUSAL", 1.25)],
)
def test_the_arithmetic_of_cudnn(kernel, mask, share):
    line = f'custom-call(%a), custom_call_target="__cudnn$fmha{kernel}", "mask_type": "{mask}", '
    line += '"intermediate_tensor_shape": {"dimensions": ["2", "3", "500", "7000"]}'
    flops = share * 4 * 2 * 3 * 500 * 7000 * 4000
    assert seconds(h100_seconds, line) == pytest.approx(2e-6 + flops / 3e14)
