"""Draws stacks of transformations, and compares jaxops with plain JAX in float64.

For a long run: `python -m pytest tests/contract/test_differential.py --programs 1000`.
"""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from catalog import samples
from catalog.operators import OPERATORS
from jaxops._testing.compiling import quick_jit
from tests.contract.rows import case
from tests.platforms import four_devices

# These peers compute another function, or draw other numbers.
ROWS = [
    op
    for op in OPERATORS
    if op.peers and op.label not in ("hard_sigmoid", "dropout(fast)", "rrelu")
]
FACTORS = np.float32([1, -0.5])  # They round nothing.


def scaled(inputs, factor, chosen):
    return [
        x * factor.astype(x.dtype) if flag else x for x, flag in zip(inputs, chosen, strict=True)
    ]


def mixed(stacked):
    return [y[0] + 2 * y[1] for y in stacked]


def score(outputs):
    return sum(
        jnp.sum(jnp.sin(y.astype(jnp.promote_types(y.dtype, "float32")) + 1)) for y in outputs
    )


# Each takes a function from a list of arrays to a list of arrays, and which inputs to act on.
def jit(f, _):
    return jax.jit(f)


def checkpoint(f, _):
    return jax.checkpoint(f)


def cond(f, _):
    def branching(xs):
        # JAX cannot map a condition over explicitly sharded results.
        explicit = jax.sharding.get_abstract_mesh().explicit_axes
        return lax.cond(jnp.sum(abs(FACTORS if explicit else xs[0])) >= 0, f, lambda xs: f(xs), xs)

    return branching


def scan(f, chosen):
    return lambda xs: mixed(lax.map(lambda factor: f(scaled(xs, factor, chosen)), FACTORS))


def vmap(f, chosen):
    return lambda xs: mixed(jax.vmap(lambda factor: f(scaled(xs, factor, chosen)))(FACTORS))


def _of_some(f, xs, chosen):
    some = {i: x for i, x in enumerate(xs) if chosen[i]}
    return lambda some: f([some.get(i, x) for i, x in enumerate(xs)]), some


def grad(f, chosen):
    def gradients(xs):
        g, some = _of_some(f, xs, chosen)
        return list(jax.grad(lambda some: score(g(some)))(some).values())

    return gradients


def jvp(f, chosen):
    def tangents(xs):
        g, some = _of_some(f, xs, chosen)
        return jax.jvp(g, (some,), (jax.tree.map(lambda x: jnp.sign(x) * (abs(x) > 0.5), some),))[1]

    return tangents


def shard_map(f, chosen):
    def on_shard(xs):
        factor = 1 - 1.5 * lax.axis_index("model")
        return lax.pmean(
            [y + 0 * factor.astype(y.dtype) for y in f(scaled(xs, factor, chosen))], "model"
        )

    return jax.shard_map(on_shard, in_specs=P(), out_specs=P(), axis_names={"model"})


def draw_stack(rng, derivatives, may_shard):
    stack = list(rng.choice([jit, checkpoint, cond, scan, vmap], rng.integers(4)))
    stack += list(rng.choice([grad, grad, jvp], rng.integers(derivatives + 1)))
    stack += [shard_map] * (may_shard and rng.random() < 0.4)
    return list(rng.permutation(stack))


def draw_arguments(rng, op, dtype):
    rows, width = int(rng.choice([2, 6, 34])), int(rng.choice([4, 10, 70]))
    shape = (rows, width, int(rng.choice([3, 12, 131]))) if op.kind == "head" else (rows, width)
    inputs, constants = jax.device_get(
        samples.drawn(op.peers.arguments((rows, 256) if op.name == "group_norm" else shape, dtype))
    )
    off_the_kinks = [np.where(np.float64(x) % 0.5 == 0, 0.3, x).astype(dtype) for x in inputs]
    return off_the_kinks, constants


@pytest.mark.mesh
@pytest.mark.parametrize("seed", [case(seed, always=seed < 6) for seed in range(24)])
def test_a_random_program(seed):
    rng = np.random.default_rng(seed)
    kind = rng.choice(["elementwise", "rows", "loss", "head"])
    op = rng.choice([op for op in ROWS if op.kind == kind])
    dtype = str(rng.choice(["float32", "float32", "float64", "bfloat16"]))
    axis_type = rng.choice([None, AxisType.Auto, AxisType.Explicit])
    # XLA's CPU compiler aborts on a bfloat16 `psum` in a partly manual `shard_map`.
    half = dtype == "bfloat16"
    stack = draw_stack(rng, 1 if half else 2, axis_type is not None and not half)
    if (
        axis_type == AxisType.Explicit
        and not op.elementwise
        and sum(f in (grad, jvp) for f in stack) > 1
    ):
        stack = [f for f in stack if f is not shard_map]  # A limit; see docs/switching.md.
    wide = dtype == "float64" or "key" in op.arguments or rng.random() < 0.3
    with jax.enable_x64(wide):
        inputs, constants = draw_arguments(rng, op, dtype)
    choices = [rng.permutation([True, *(rng.random(len(inputs) - 1) < 0.5)]) for _ in stack]
    print(
        op.label, dtype, axis_type, [f.__name__ for f in stack], choices, [x.shape for x in inputs]
    )

    def run(function, inputs, constants, axis_type):
        def f(xs):
            return [function(*xs, *constants)]

        for transform, chosen in zip(stack, choices, strict=True):
            f = transform(f, chosen)
        context = contextlib.nullcontext()
        if axis_type is not None:
            mesh = Mesh(np.reshape(four_devices(), (2, 2)), ("batch", "model"), (axis_type,) * 2)
            specs = [
                P("batch") if x.shape == inputs[0].shape and (i == 0 or op.kind != "head") else P()
                for i, x in enumerate(inputs)
            ]
            inputs = [
                jax.device_put(x, NamedSharding(mesh, spec))
                for x, spec in zip(inputs, specs, strict=True)
            ]
            context = jax.set_mesh(mesh)
        with context:
            return jax.device_get(quick_jit(f)(inputs))

    with jax.enable_x64(wide):
        found = run(op.ours, inputs, constants, axis_type)
    with jax.enable_x64():
        as_wide = [
            [np.float64(a) if a.dtype == dtype else a for a in arrays]
            for arrays in (inputs, constants)
        ]
        expected = run(op.peers.stock, *as_wide, axis_type and AxisType.Auto)
    tolerance = {"float64": 1e-9, "float32": 2e-4, "bfloat16": 0.06}[dtype]
    for result, truth in zip(found, expected, strict=True):
        scale = max(np.abs(truth).max(), 1e-2)
        np.testing.assert_allclose(np.float64(result), truth, 0, tolerance * scale, equal_nan=False)
