"""Variants for GPUs and TPUs, where products must be large, and passes over memory few."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._attention.attend import AttentionPass, attention_backward, attention_forward
from jaxops._attention.operands import Method, Operands
from jaxops._base.arrays import cast, inverse_power_of_two, row_peak, row_sum
from jaxops._base.compiling import logger
from jaxops._base.sharding import visible_devices
from jaxops._base.types import Axes, Tree
from jaxops._heads.backward import sweep_classes
from jaxops._heads.forward import sweep_tokens
from jaxops._heads.linear import product
from jaxops._heads.stored import in_order, multiply_out
from jaxops._math.moments import Span, Standardizer, measure_rows, moments_around


def _measure_narrow_groups(x: Array, epsilon: Array, span: Span) -> Standardizer:
    """Takes two passes, of two reductions each: XLA fuses no more than that down a column."""
    z = cast(x, epsilon.dtype)
    peak = jnp.maximum(span.reduce(row_peak, jnp.abs(z)), jnp.sqrt(lax.stop_gradient(epsilon)))
    mean = span.reduce(row_sum, lax.stop_gradient(z) * (1 / span.size(z)))
    pivot = lax.reduce_precision(mean, 8, jnp.finfo(x.dtype).nmant)  # Exact for a constant row.
    unit = inverse_power_of_two(peak)
    drift, variance = moments_around(z, Standardizer(unit, pivot * unit, None, unit), span)
    unit = jnp.where((variance == 0) & (drift == 0), 1, unit)  # Or `epsilon` could underflow.
    return Standardizer(unit, pivot * unit, drift, lax.rsqrt(variance + epsilon * unit * unit))


@measure_rows.variant("gpu", "tpu")
def _measure_rows(x: Array, epsilon: Array, *, span: Span, centre: bool) -> Standardizer:
    if span.groups and x.dtype.itemsize == 2:
        return _measure_narrow_groups(x, epsilon, span)
    return measure_rows.plain(x, epsilon, span=span, centre=centre)


@product.variant("gpu", "tpu")
def _product(
    a: Array, b: Array, *, axes: tuple[Axes, Axes], precision: lax.PrecisionLike, dtype: np.dtype
) -> Array:
    return lax.dot_general(a, b, (axes, ((), ())), precision, dtype)


@in_order.variant("gpu", "tpu")
def _in_order(*arrays: Array | None) -> tuple[Array | None, ...]:
    is_alone = visible_devices(*jax.tree.leaves(arrays)) in (None, 1)
    return arrays if is_alone else lax.optimization_barrier(arrays)


for _sweep in (sweep_tokens, sweep_classes, multiply_out):
    _skipping = functools.partial(_sweep.plain, least_tokens=1024)
    _sweep.variant("tpu")(_skipping)
    _sweep.variant("gpu")(
        _skipping if _sweep is sweep_classes else functools.partial(_skipping, pads=True)
    )


def _attention(
    step: AttentionPass, operands: Operands, *arrays: Tree, method: Method, **options: Any
) -> Tree:
    """Multiplies half precision as it is."""
    if (dtype := operands.inputs.query.dtype).itemsize == 2:
        method = method._replace(dtype=dtype)
    return step.in_tiles(operands, *arrays, method=method, **options)


def _attention_on_gpu(step: AttentionPass, *arrays: Tree, method: Method, **options: Any) -> Tree:
    if method.cudnn is None:
        return _attention(step, *arrays, method=method, **options)
    logger.debug("%s runs on cuDNN.", step.plain.__name__)
    return step.on_cudnn(*arrays, method=method, **options)


for _step in (attention_forward, attention_backward):
    _step.variant("tpu")(functools.partial(_attention, _step))
    _step.variant("gpu")(functools.partial(_attention_on_gpu, _step))
