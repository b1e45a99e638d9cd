"""Checks every operator on JAX's default device, at the precision that users get by default."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jaxops
from benchmarks import attention
from benchmarks.work import Work
from catalog import samples
from catalog.activations import ACTIVATIONS, BY_LABEL
from catalog.operators import BATCH, OPERATORS
from catalog.probe import Probe, S, T
from catalog.ulps import allowed_ulps, every_number, exact, sweep, ulps, value_and_slope

# By default a GPU multiplies float32 numbers as TF32, and a TPU as bfloat16.
_PRODUCT_ERRORS = {"cpu": 1e-4, "gpu": 1e-2, "tpu": 5e-2}


class Check(NamedTuple):
    """It passes if `error()` is at most `bound`."""

    name: str
    error: Callable
    bound: float


def _relative_error(found, expected, floor=0.0):
    """The worst over all arrays, each relative to its largest expected entry or to `floor`."""
    pairs = zip(*map(jax.tree.leaves, jax.device_get((found, expected))), strict=True)
    pairs = [(np.float64(a), np.float64(b)) for a, b in pairs]
    return np.max([abs(a - b).max() / max(abs(b).max(), floor) for a, b in pairs])


def _against_definition(op, mesh=None):
    """A small float32 call with all its options. On a mesh, the batch is split."""

    def placed(array):
        spec = PartitionSpec("batch" if array.shape[:1] == (BATCH,) else None)
        return jax.device_put(array, NamedSharding(mesh, spec if array.ndim else PartitionSpec()))

    probe = Probe(op, op.reference, op.arguments)
    arguments = op.arguments if mesh is None else jax.tree.map(placed, op.arguments)
    y, gradients = jax.jit(lambda a: (op(a), probe.gradients(a)))(arguments)
    expected = op.reference(op.arguments), [probe.expected(S), probe.expected(T)]
    return _relative_error((y, probe.slopes_from(gradients)), expected, floor=1.0)


def _against_stock(work, mesh=None):
    """A call in half precision, against stock JAX in float32. On a mesh, the batch is split."""
    (ours,) = work.ours.values()
    arguments = jax.device_get(samples.drawn(work.arguments()))
    wide = jax.tree.map(lambda a: np.float32(a) if a.dtype.itemsize == 2 else a, arguments)
    with jax.default_matmul_precision("highest"):
        expected = jax.jit(work.program(work.stock))(*wide)
    if mesh is not None:
        split = NamedSharding(mesh, PartitionSpec("batch"))
        inputs = [*jax.device_put(arguments[0][:3], split), *arguments[0][3:]]
        arguments = inputs, *arguments[1:]
    return _relative_error(jax.jit(work.program(ours))(*arguments), expected)


def compute_capability():
    """That of a CUDA device, or 0. It does not ask jaxops, whose answer is being checked."""
    device = jax.devices()[0]
    return float(device.compute_capability) if "cuda" in device.client.platform_version else 0


def _attention_calls(batch, small, dtype):
    """One of each kind. A GPU that has cuDNN must take it, or ours could pass in its place."""
    implementation = "cudnn" if compute_capability() >= 8 else None
    length, width = (32, 16) if small else (1024, 64)

    def call(rule, length=length, width=width, key_heads=None):
        sizes = batch, length, 4, width
        return attention.on_cudnn(sizes, key_heads, rule, dtype, implementation)

    def with_dropout(*arrays, dropout_rng, **options):
        options |= {"dropout_key": dropout_rng, "broadcast_dropout": True}
        return jaxops.dot_product_attention(*arrays, **options, implementation=implementation)

    yield from map(call, ("packed", "causal window", "causal lengths", "bias", "learned bias"))
    yield call("", length - 1)
    yield call("causal", length - 1, key_heads=2)
    yield attention.like_flax((batch, length, 4, width), dtype, "padded", 0.1, with_dropout)
    if int(compute_capability()) == 9:
        yield call("causal", width=256, key_heads=1)


def _share_of_allowed_ulps(row, dtype):
    x = sweep(row, dtype, 20_000) if dtype == np.float32 else every_number(dtype)
    with np.errstate(invalid="ignore"):
        x = x[~np.isnan(x)]
    errors = map(ulps, value_and_slope(row.function, x), exact(row, x))
    return max(
        error.max() / bound for error, bound in zip(errors, allowed_ulps(dtype), strict=True)
    )


def checks(small, dtype):
    """All of them. With `small`, the large calls are small enough for a CPU."""
    count = max(n for n in (1, 2, 4, 8) if n <= jax.device_count())
    mesh = Mesh(jax.devices()[:count], "batch")
    rows, head = ((64, 256), (64, 32, 4099)) if small else ((4096, 4096), (2048, 512, 16387))
    for op in OPERATORS:
        bound = _PRODUCT_ERRORS[
            jax.default_backend() if op.kind in ("head", "attention") else "cpu"
        ]
        yield Check(f"{op.label} float32", functools.partial(_against_definition, op), bound)
        if count > 1 and (op.kind != "elementwise" or "key" in op.arguments):
            on_mesh = functools.partial(_against_definition, op, mesh)
            yield Check(f"{op.label} on {count} devices", on_mesh, bound)
        if op.label in BY_LABEL or op.peers is None or op.label == "dropout(fast)":
            continue  # The last has masks of its own.
        work = Work.of(op.peers, [op], "", head if op.kind == "head" else rows, dtype)
        yield Check(f"{op.label} {dtype}", functools.partial(_against_stock, work), 2**-7)
    for work in _attention_calls(count, small, dtype):
        for where in (None, mesh)[:count]:
            name = next(iter(work.ours)) + f" on {count} devices" * (where is not None)
            yield Check(name, functools.partial(_against_stock, work, where), 2**-6)
    for row in ACTIVATIONS:
        for its in (jnp.dtype(dtype).type, np.float32):
            share = functools.partial(_share_of_allowed_ulps, row, its)
            yield Check(f"{row.label} {its.__name__} ulps", share, 1.0)
