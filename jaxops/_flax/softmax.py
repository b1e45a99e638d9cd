"""The softmax of the stand-ins for Flax: stock's formula, with the results of ours at the edges.

An accurate slope near 1 takes two more sums. In hand-written attention on a GPU, those stop XLA
from fusing the softmax with its neighbours, and the model takes half as long again.
"""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array

from jaxops import nn
from jaxops._activations.softmax import broadcast_to_mask, check_logits
from jaxops._base.arrays import (
    cast,
    keep_weak,
    only_where,
    row_peak,
    row_sum,
    with_rank,
    working_dtype,
)
from jaxops._base.compiling import always_jit, operator_scope
from jaxops._base.opaque import with_slope
from jaxops._base.settings import is_plain
from jaxops._base.types import Axes, Function, Input


def _bound(z: Array) -> float:
    """Returns a finite number above half of any other, to stand for half of infinity."""
    return 0.75 * float(jnp.finfo(z.dtype).max)


def _halved(z: Array) -> Array:
    return jnp.minimum(0.5 * z, _bound(z))


@with_slope(lambda z, _: jnp.ones_like(z))
def _centred(z: Array, half_peak: Array) -> Array:
    return jnp.minimum(2 * (_halved(z) - half_peak), 0)


def _formula(x: Array, where: Array | None, axes: Axes) -> Array:
    z = only_where(cast(x, working_dtype(x.dtype)), where, -jnp.inf)
    e = jnp.exp(_centred(z, jnp.maximum(row_peak(_halved(z), axes), -_bound(z))))
    total = row_sum(e, axes)
    return cast(only_where(e / jnp.where(total == 0, 1, total), where, 0), x.dtype)


@always_jit("axes")
def _softmax(x: Array, where: Array | None, axes: Axes) -> Array:
    where = None if where is None else with_rank(where, x.ndim)
    formula: Function = functools.partial(_formula, axes=axes)
    if x.dtype != working_dtype(x.dtype):  # The backward pass then keeps `x`, and no float32.
        formula = jax.checkpoint(formula, prevent_cse=False)
    with operator_scope("softmax"):
        return keep_weak(formula(x, where), x)


def softmax(x: Input, axis: int | Sequence[int] | None = -1, where: Input | None = None) -> Array:
    """Computes a softmax. A fully masked row gives zeros, and entries of `+inf` share the mass."""
    floats = jnp.bfloat16, jnp.float16, jnp.float32, jnp.float64
    if is_plain() or getattr(x, "dtype", None) not in floats:
        return nn.softmax(x, axis, where)
    x, where = broadcast_to_mask(x, where)
    return _softmax(*check_logits(x, axis, where))
