"""Dropout's mask: its checked arguments, and how to draw it from them, in either pass."""

import dataclasses
from collections.abc import Callable, Collection, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._base.arrays import cast, keep_weak
from jaxops._base.checks import (
    UNIT_INTERVAL,
    as_array,
    as_axis,
    as_bool,
    as_key,
    as_real,
    as_scalar,
    check_option,
    concrete,
    nan_unless,
    shape_of,
)
from jaxops._base.compiling import always_jit
from jaxops._base.sharding import explicit_sharding
from jaxops._base.types import Axes, Input, Real
from jaxops._math.random import GENERATORS, Generator, bernoulli


def as_switch(deterministic: Input) -> bool | Array:
    """Checks `deterministic`. It becomes a Python bool if concrete, else a boolean scalar."""
    if type(deterministic) is bool:
        return deterministic
    switch = as_array("deterministic", deterministic)
    if switch.shape or not (switch.dtype == bool or jnp.issubdtype(switch.dtype, jnp.integer)):
        raise TypeError(
            "`deterministic` must be True, False or a boolean scalar, got dtype "
            f"{switch.dtype} and shape {switch.shape}."
        )
    known = concrete(switch)
    return switch.astype(bool) if known is None else bool(known)


def needs_key(deterministic: Input, rate: Input) -> bool:
    if as_switch(deterministic) is True:
        return False
    known = rate if type(rate) is float else concrete(as_real("rate", rate))
    return known is None or bool(np.any((known != 0) & (known != 1)))


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Mask:
    """Says how to draw a mask. It holds a key and three numbers, and nothing large."""

    key: Array | None  # None if the rate is the constant 0 or 1.
    rate: Real
    keep: Real | None  # `1 - rate` in Python, which is Flax's number. None for an array.
    deterministic: Array | None = None  # None for the constant False.
    shared_axes: Axes = dataclasses.field(default=(), metadata={"static": True})
    generator: Generator = dataclasses.field(default="jax", metadata={"static": True})

    @classmethod
    def of(cls, key: Array | None, rate: Real) -> "Mask":
        return cls(key, rate, 1.0 - float(rate) if isinstance(rate, float) else None)

    def probabilities(self) -> tuple[Array, Array]:
        """Returns those of dropping and of keeping, as constants of the default dtype."""
        rate = lax.stop_gradient(cast(self.rate, jnp.result_type(float)))
        keep = 1 - rate if self.keep is None else cast(self.keep, rate.dtype)
        if self.deterministic is None:
            return rate, keep
        return jnp.where(self.deterministic, 0, rate), jnp.where(self.deterministic, 1, keep)

    def reciprocal(self, divisor: Array) -> Array:
        """Returns `1 / divisor`, but 0 if nothing is kept and NaN for a bad rate."""
        rate, keep = self.probabilities()
        validity = nan_unless(UNIT_INTERVAL.contains(rate), rate.dtype)
        return validity / jnp.where(keep > 0, divisor, jnp.inf)

    def draw(self, like: Array) -> Array:
        """Returns True where an element of `like` is kept, with size 1 along the shared axes."""
        _, keep = self.probabilities()
        if self.key is None:
            return jnp.full_like(like, keep > 0, bool)
        axes = [None if axis in self.shared_axes else axis for axis in range(like.ndim)]
        shape = tuple(1 if axis is None else like.shape[axis] for axis in axes)
        return bernoulli(self.key, keep, shape, explicit_sharding(like, axes), self.generator)


def check_mask(
    x: Input,
    key: Input | None,
    rate: Input,
    deterministic: Input,
    broadcast_dims: Sequence[int],
    generator: Generator,
) -> Mask | None:
    """Checks the arguments of `dropout`. It returns None if they are known to keep everything."""
    rank = len(shape_of(as_real("x", x)))
    checked_rate, switch = as_scalar("rate", rate, UNIT_INTERVAL), as_switch(deterministic)
    check_option("generator", generator, GENERATORS)
    if not isinstance(broadcast_dims, Collection):
        raise TypeError(f"`broadcast_dims` must be a tuple of axes, got {broadcast_dims!r}.")
    shared = tuple(as_axis("broadcast_dims", axis, rank) for axis in broadcast_dims)
    checked_key = as_key(key) if key is not None or needs_key(switch, checked_rate) else None
    if switch is True or (type(checked_rate) is float and checked_rate == 0):
        return None
    mask = Mask.of(checked_key, checked_rate)
    mask.deterministic = None if isinstance(switch, bool) else switch
    mask.shared_axes, mask.generator = shared, generator
    return mask


def under_mask(
    operator: Callable[[Array, Mask], Array], x: Input, mask: Mask | None, return_mask: bool
) -> Array | tuple[Array, Array]:
    """Compiles and runs `operator(x, mask)`, and returns the drawn mask too if that is asked."""
    x, return_mask = as_real("x", x), as_bool("return_mask", return_mask)
    if mask is not None:
        return _under_mask(x, mask, operator, return_mask)
    y = jnp.asarray(x)
    return (y, jnp.ones_like(y, bool)) if return_mask else y


@always_jit("operator", "return_mask")
def _under_mask(
    x: Array, mask: Mask, operator: Callable[[Array, Mask], Array], return_mask: bool
) -> Array | tuple[Array, Array]:
    y = keep_weak(operator(x, lax.stop_gradient(mask)), x)
    return (y, mask.draw(y) | jnp.zeros_like(y, bool)) if return_mask else y
