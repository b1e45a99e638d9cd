"""Walks an axis in chunks without moving data between devices, however the axis is sharded."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.primitives import opaque

Carry = TypeVar("Carry")


class Grouping(NamedTuple):
    """Views the leading axes of an array as `[*groups, rows]`, where no group straddles a shard.

    A slice of the rows then takes a little from every shard. Which axes are sharded is not known
    while tracing, so each gets as many groups as it could have shards.
    """

    shape: tuple[int, ...]
    groups: tuple[int, ...]

    @classmethod
    def of(cls, shape: tuple[int, ...], devices: int) -> "Grouping":
        groups = (math.gcd(n, devices) if isinstance(n, int) and n else 1 for n in shape)
        return cls(shape, tuple(groups))

    @property
    def rows(self) -> int:
        return math.prod(self._rests)

    @property
    def _rests(self) -> tuple[int, ...]:
        return tuple(n // g for n, g in zip(self.shape, self.groups, strict=True))

    def split(self, x: Array) -> Array:
        rank, trailing = len(self.shape), x.shape[len(self.shape) :]
        paired = [n for pair in zip(self.groups, self._rests, strict=True) for n in pair]
        x = jnp.moveaxis(x.reshape(*paired, *trailing), range(0, 2 * rank, 2), range(rank))
        # XLA copies an array into another layout if a product meets an axis of size 1.
        return x.reshape(*(n for n in self.groups if n > 1), self.rows, *trailing)

    def merge(self, x: Array) -> Array:
        """Undoes `split`, for an array without trailing axes."""
        rank = len(self.shape)
        x = x.reshape(*self.groups, *self._rests)
        return jnp.moveaxis(x, range(rank), range(0, 2 * rank, 2)).reshape(self.shape)


class Chunk(NamedTuple):
    """`size` positions from `start`. `fresh` is False at those that the chunk before covered."""

    start: Any
    size: int
    fresh: Array

    def take(self, x: Array, axis: int) -> Array:
        return lax.dynamic_slice_in_dim(
            x, self.start, self.size, axis, allow_negative_indices=False
        )

    def only_fresh(self, x: Array, axis: int) -> Array:
        others = [i for i in range(x.ndim) if i != axis % x.ndim]
        return jnp.where(lax.expand_dims(self.fresh, others), x, 0)

    def add(self, total: Array, part: Array, axis: int) -> Array:
        updated = self.take(total, axis) + self.only_fresh(part, axis)
        return lax.dynamic_update_slice_in_dim(
            total, updated, self.start, axis, allow_negative_indices=False
        )


def fold_chunks(
    step: Callable[[Carry, Chunk], Carry], carry: Carry, length: int, most: int
) -> Carry:
    """Folds `step` over equal chunks of at most `most`. The last overlaps, so nothing is padded."""
    count = (length + most - 1) // most
    if isinstance(length, int):
        if count <= 1:
            return step(carry, Chunk(0, length, jnp.ones(length, bool)))
        size = (length + count - 1) // count
    else:
        size = jax.core.min_dim(length, most)

    def body(carry: Carry, index: Array) -> tuple[Carry, None]:
        if isinstance(length, int) and length % size == 0:
            return step(carry, Chunk(index * size, size, jnp.ones(size, bool))), None
        start = jnp.minimum(index * size, length - size)
        fresh = start + lax.iota(index.dtype, size) >= index * size
        return step(carry, Chunk(start, size, fresh)), None

    # Under `grad`, JAX would hoist chunk-sized constants out of the loop and keep them in memory.
    return opaque(lambda: lax.scan(body, carry, lax.iota(jnp.int32, count))[0])
