"""The softmax of the stand-ins for Flax: the textbook formula, with our results at the edges.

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
    with_rank,
    working_dtype,
)
from jaxops._base.compiling import always_jit, operator_scope
from jaxops._base.settings import is_plain
from jaxops._base.types import Axes, Function, Input
from jaxops._math.denominators import fusible_softmax


def _formula(x: Array, where: Array | None, axes: Axes) -> Array:
    z = only_where(cast(x, working_dtype(x.dtype)), where, -jnp.inf)
    return cast(only_where(fusible_softmax(z, axes), where, 0), x.dtype)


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
