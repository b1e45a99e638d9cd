"""The gated units."""

import jax.numpy as jnp
from jax import Array

from jaxops._core.sharding import explicit_sharding, visible_devices
from jaxops._math.halves import join_halves, split_halves
from jaxops._math.logistic import Logistic, Swish, logistic_gate, swish_gate


@logistic_gate.variant("cpu")
def _logistic_gate(logistic: Logistic) -> tuple[Array, Array]:
    # XLA stores a quotient that has several uses. A gated unit's three results share this one.
    lesser = logistic.e / (1 + logistic.e)
    return jnp.abs(logistic.right.astype(lesser.dtype) - lesser), lesser * (1 - lesser)


@swish_gate.variant("cpu")
def _swish_gate(swish: Swish) -> tuple[Array, Array]:
    value, slope = _logistic_gate(swish.logistic)
    return value * swish.x, value + slope * swish.growth


def _may_be_sharded(x: Array, axis: int) -> bool:
    return explicit_sharding(x, [axis]) is not None or visible_devices(x) not in (None, 1)


# XLA fuses a concatenation along any axis but the last, so the halves get an axis of their own.
# That reshape would move a sharded axis.
@split_halves.variant("cpu")
def _split_halves(x: Array, *, axis: int) -> list[Array]:
    if _may_be_sharded(x, axis):
        return split_halves.plain(x, axis=axis)
    paired = x.reshape(*x.shape[:axis], 2, x.shape[axis] // 2, *x.shape[axis + 1 :])
    return list(jnp.unstack(paired, axis=axis))


@join_halves.variant("cpu")
def _join_halves(first: Array, second: Array, *, axis: int) -> Array:
    if _may_be_sharded(first, axis):
        return join_halves.plain(first, second, axis=axis)
    shape = first.shape
    return jnp.stack([first, second], axis).reshape(
        *shape[:axis], 2 * shape[axis], *shape[axis + 1 :]
    )
