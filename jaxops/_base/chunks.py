"""Loops over an axis in chunks, without moving data between devices, however it is sharded."""

import math
import operator
from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._base.arrays import cast, only_where
from jaxops._base.opaque import Dispatched
from jaxops._base.sharding import likely_devices, vary_like
from jaxops._base.types import Function, Shape, Tree

Carry = TypeVar("Carry")
Index = Array | np.int32
_TILE = 128  # Chunks stay multiples of it, or an accelerator would copy the array to slice it.


class Grouping(NamedTuple):
    """Views some axes of an array as `[*groups, rows]`, where no group straddles a shard.

    A slice of the rows then takes a little from every shard. Which axes are sharded is not known
    while tracing, so each gets as many groups as it could have shards. The methods take the last
    of the axes as a negative `axis`, which is then that of the rows.
    """

    shape: Shape
    groups: Shape

    @classmethod
    def of(cls, shape: Shape, devices: int, most: int | None = None) -> "Grouping":
        """Makes no more than `most` groups in all. The first axes are served first."""
        groups: list[int] = []
        for n in shape:
            shards = math.gcd(n, devices) if isinstance(n, int) and n else 1
            room = shards if most is None else min(shards, most // math.prod(groups))
            groups.append(max(g for g in range(1, room + 1) if shards % g == 0))
        return cls(shape, tuple(groups))

    @property
    def parts(self) -> int:
        return math.prod(self.groups)

    @property
    def rows(self) -> int:
        return math.prod(self._rests(self.shape))

    def _rests(self, shape: Shape) -> Shape:
        return tuple(n // g for n, g in zip(shape, self.groups, strict=True))

    def split(self, x: Array, axis: int) -> Array:
        rank, end = len(self.shape), x.ndim + axis + 1
        start = end - rank
        before, rests, after = x.shape[:start], self._rests(x.shape[start:end]), x.shape[end:]
        paired = [n for pair in zip(self.groups, rests, strict=True) for n in pair]
        x = x.reshape(*before, *paired, *after)
        x = jnp.moveaxis(x, range(start, start + 2 * rank, 2), range(start, end))
        # XLA copies an array into another layout if a product meets an axis of size 1.
        return x.reshape(*before, *(n for n in self.groups if n > 1), math.prod(rests), *after)

    def merge(self, x: Array, axis: int) -> Array:
        """Undoes `split`. If one axis was split, `x` may hold only some of the rows."""
        rank, start = len(self.shape), x.ndim + axis - sum(n > 1 for n in self.groups)
        before, after = x.shape[:start], x.shape[axis:][1:]
        rests = (x.shape[axis],) if rank == 1 else self._rests(self.shape)
        x = x.reshape(*before, *self.groups, *rests, *after)
        x = jnp.moveaxis(x, range(start, start + rank), range(start, start + 2 * rank, 2))
        return x.reshape(*before, *map(operator.mul, self.groups, rests), *after)


def _corner(x: Array, starts: Mapping[int, Index]) -> list[Index]:
    return [starts.get(axis, np.int32(0)) for axis in range(x.ndim)]


@Dispatched
def take_part(x: Array, starts: Mapping[int, Index], *, shape: Shape) -> Array:
    return lax.dynamic_slice(x, _corner(x, starts), shape, allow_negative_indices=False)


@Dispatched
def put_part(whole: Array, part: Array, starts: Mapping[int, Index]) -> Array:
    corner = _corner(whole, starts)
    return lax.dynamic_update_slice(whole, part, corner, allow_negative_indices=False)


@Dispatched
def empty_like(x: Array) -> Array:
    """Returns an array of the type of `x`, whose contents are unspecified. It is not sharded."""
    return x


class Chunk(NamedTuple):
    """One of the pieces of equal `size` that cover an axis of this `length`.

    The last piece ends where the axis does, so it may overlap the one before it.
    """

    length: int
    size: int
    number: Index = np.int32(0)
    start: Index = np.int32(0)

    @property
    def total(self) -> int:
        """The number of pieces."""
        return 1 if self.size == self.length else math.ceil(self.length / self.size)

    @property
    def may_overlap(self) -> bool:
        divides = isinstance(self.length, int) and self.length % (self.size or 1) == 0
        return not (divides or self.size == self.length)

    def moved(self, number: Index) -> "Chunk":
        """Returns the piece that has this number."""
        if self.size == self.length:
            return self
        start = number if self.size == 1 else number * self.size
        if self.may_overlap:
            start = lax.min(start, cast(self.length - self.size, np.int32))
        return self._replace(number=number, start=start)

    def is_new(self, positions: Array) -> Array | None:
        """Tells which of its positions, counted from 0, no earlier piece had. None means all."""
        return positions >= self.number * self.size - self.start if self.may_overlap else None

    def zero_overlap(self, part: Array, axis: int) -> Array:
        """Returns `part` with zeros in the overlap, so that a sum counts each position once."""
        positions = lax.broadcasted_iota(jnp.int32, part.shape, axis % part.ndim)
        return only_where(part, self.is_new(positions), 0)

    def take(self, x: Array, axis: int) -> Array:
        return take(x, {axis % x.ndim: self})

    def put(self, whole: Array, part: Array, axis: int) -> Array:
        return put(whole, part, {axis % whole.ndim: self})


def _starts(chunks: Mapping[int, Chunk]) -> dict[int, Index]:
    return {axis: chunk.start for axis, chunk in chunks.items()}


def take(x: Array, chunks: Mapping[int, Chunk], slicer: Function = take_part) -> Array:
    """Slices `x` along the axes for which there is a chunk."""
    shape = tuple(chunks[axis].size if axis in chunks else n for axis, n in enumerate(x.shape))
    return x if shape == x.shape else slicer(x, _starts(chunks), shape=shape)


def put(
    whole: Array, part: Array, chunks: Mapping[int, Chunk], slicer: Function = put_part
) -> Array:
    """Returns `whole` with `part` in the place that `take` reads."""
    return part if part.shape == whole.shape else slicer(whole, part, _starts(chunks))


def map_along(f: Function, axes: Tree, *trees: Tree) -> Tree:
    """Maps `f(*leaves, axis)` over `trees`. `axes` is a prefix of them."""

    def on_branch(axis: int, *branches: Tree) -> Tree:
        return jax.tree.map(lambda *leaves: f(*leaves, axis), *branches)

    return jax.tree.map(on_branch, axes, *trees, is_leaf=lambda axis: axis is None)


def scan_chunks(
    step: Callable[[Carry, Chunk], tuple[Carry, Tree]],
    carry: Carry,
    length: int,
    most: int,
    axes: Tree = None,
    needed: Array | None = None,
) -> tuple[Carry, Tree]:
    """Scans over equal chunks of at most `most`. The last overlaps, so nothing is padded.

    The parts that `step` returns are joined along `axes`, a tree prefix of them, and summed
    where it has None. With `needed`, the loop stops once it has covered that many positions, and
    leaves zeros in the rest. It then has no gradient.
    """
    count = (length + most - 1) // most
    if not isinstance(length, int):
        size = jax.core.min_dim(length, most)
    elif count <= 1:
        return step(carry, Chunk(length, length))
    else:
        tile = _TILE if most % _TILE == 0 else 1
        size = math.ceil(length / (count * tile)) * tile

    chunk_at = Chunk(length, size).moved

    def blank(part: Array, axis: int | None) -> Array:
        joined = None if axis is None else axis % part.ndim
        shape = [length if i == joined else n for i, n in enumerate(part.shape)]
        zeros = vary_like(jnp.zeros(shape, part.dtype), part)
        is_whole = likely_devices(part) == 1 and not jax.sharding.get_abstract_mesh().manual_axes
        is_filled = axis is not None and needed is None
        return empty_like(zeros) if is_whole and is_filled else zeros

    def body(index: Array, state: tuple[Carry, Tree]) -> tuple[Carry, Tree]:
        def join(whole: Array, part: Array, axis: int | None) -> Array:
            return whole + part if axis is None else chunk_at(index).put(whole, part, axis)

        carry, parts = traced_step(state[0], index)
        return carry, map_along(join, axes, state[1], parts)

    traced_step = jax.jit(lambda carry, index: step(carry, chunk_at(index)), inline=True)
    # This first step only shows the types of the parts. It is traced once, and never computed.
    state = carry, map_along(blank, axes, traced_step(carry, jnp.zeros((), jnp.int32))[1])
    if needed is None:
        indices = lax.iota(jnp.int32, count)
        return lax.scan(lambda state, i: (body(i, state), None), state, indices)[0]

    def next_step(pair: Tree) -> Tree:
        return pair[0] + 1, body(*pair)

    with jax.named_scope(f"needed_chunks_of_{size}"):
        first = jnp.zeros((), jnp.int32)
        return lax.while_loop(lambda pair: pair[0] * size < needed, next_step, (first, state))[1]


@jax.custom_batching.custom_vmap
def largest_in_batch(counts: Array) -> Array:
    """Returns the largest count or flag, over all items of a `vmap` too.

    A loop or a branch that depends on a mapped number would copy all that it carries.
    """
    return jnp.max(counts, initial=0)


@largest_in_batch.def_vmap
def _of_all_items(_: int, __: object, counts: Array) -> tuple[Array, bool]:
    return largest_in_batch(counts), False
