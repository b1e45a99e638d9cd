"""Cuts the scores into tiles, and walks over those in which something is visible."""

import math
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._attention.operands import Operands, Rules, numbers_along
from jaxops._base.arrays import cast, summed_like
from jaxops._base.types import Shape

Carry = TypeVar("Carry")
_EDGE = 1024


def tile_shape(shape: Shape) -> Shape:
    """Suggests a tile for scores of `shape`: all lanes, and enough work to fill a large device."""
    *lanes, queries, keys = shape
    rows = even_part(queries, _EDGE)
    return *lanes, rows, even_part(keys, _EDGE * _EDGE // rows)


def even_part(length: int, most: int) -> int:
    """Returns a size of about `most` or less, whose multiples overshoot `length` by little."""
    count = math.ceil(length / most)
    return length if count <= 1 else math.ceil(length / (count * 32)) * 32


class Tile(NamedTuple):
    """A box of `sizes` in scores of `shape`, and its number along each axis.

    The last tile along an axis ends where the axis does, so it may overlap the one before it.
    """

    shape: Shape
    sizes: Shape
    numbers: tuple[Array | int, ...]

    @classmethod
    def whole(cls, shape: Shape) -> "Tile":
        return cls(shape, shape, (0,) * len(shape))

    @property
    def counts(self) -> Shape:
        pairs = zip(self.shape, self.sizes, strict=True)
        return tuple(1 if n == size else math.ceil(n / size) for n, size in pairs)

    def at_keys(self, number: Array | int) -> "Tile":
        return self._replace(numbers=(*self.numbers[:-1], number))

    def _start(self, axis: int) -> Array | np.int32:
        length, size = self.shape[axis], self.sizes[axis]
        if size == length:
            return np.int32(0)
        return jnp.minimum(cast(self.numbers[axis], np.int32) * size, length - size)

    def positions(self, axis: int) -> Array:
        """Returns the numbers of this tile's queries or keys, for an `axis` of -2 or -1."""
        return numbers_along(self.sizes, axis) + self._start(axis)

    def after_overlap(self, axis: int) -> Array | None:
        """Tells which queries or keys no earlier tile had. None means all."""
        if self.shape[axis] == self.sizes[axis] or self.shape[axis] % self.sizes[axis] == 0:
            return None
        return self.positions(axis) >= cast(self.numbers[axis], np.int32) * self.sizes[axis]

    def _window(self, x: Array, along: int | None) -> tuple[list[Array | np.int32], list[int]]:
        axes: list[int | None] = list(range(x.ndim))
        if along is not None:
            axes = [*axes[:-4], along, *axes[-4:-2], None]
        cuts = [
            (np.int32(0), n) if i is None or n == 1 else (self._start(i), self.sizes[i])
            for i, n in zip(axes, x.shape, strict=True)
        ]
        return [start for start, _ in cuts], [size for _, size in cuts]

    def take(self, x: Array, along: int | None = None) -> Array:
        """Takes this tile's part of an array that broadcasts to the scores.

        With `along`, `x` is laid out like the queries (-2) or the keys (-1). Its part then has the
        lanes first, like the scores.
        """
        starts, sizes = self._window(x, along)
        if tuple(sizes) != x.shape:
            x = lax.dynamic_slice(x, starts, sizes, allow_negative_indices=False)
        return x if along is None else jnp.moveaxis(x, -4, -2)

    def put(self, whole: Array, part: Array, along: int | None = None) -> Array:
        """Undoes `take`."""
        part = part if along is None else jnp.moveaxis(part, -2, -4)
        if part.shape == whole.shape:
            return part
        starts, _ = self._window(whole, along)
        return lax.dynamic_update_slice(whole, part, starts, allow_negative_indices=False)

    def add(self, whole: Array, part: Array, along: int | None = None) -> Array:
        """Adds `part` to its place in `whole`, summed over the axes where that has size 1."""
        before = self.take(whole, along)
        return self.put(whole, before + summed_like(part, before), along)


class Walk:
    """Visits the rows of tiles, and in each row the tiles in which a query sees a key."""

    def __init__(self, operands: Operands, sizes: Shape) -> None:
        shape = operands.inputs.scores_shape
        self._first = Tile(shape, sizes, (0,) * len(shape))
        self._counts = self._first.counts
        self._visible = None
        if self._counts[-1] > 1 and jax.tree.leaves((operands.rules, operands.inputs.bias)):
            self._visible = self._find_visible(operands.rules, operands.inputs.bias)

    def rows(self, step: Callable[[Carry, Tile], Carry], carry: Carry) -> Carry:
        counts = self._counts[:-1]
        if math.prod(counts) == 1:
            return step(carry, self._first)

        def body(index: Array, carry: Carry) -> Carry:
            numbers = (index // math.prod(counts[i + 1 :]) % n for i, n in enumerate(counts))
            return step(carry, self._first._replace(numbers=(*numbers, 0)))

        return lax.fori_loop(np.int32(0), np.int32(math.prod(counts)), body, carry)

    def tiles(self, row: Tile, step: Callable[[Carry, Tile], Carry], carry: Carry) -> Carry:
        if (count := self._counts[-1]) == 1:
            return step(carry, row)
        order, length = jnp.arange(count, dtype=np.int32), jnp.int32(count)
        if self._visible is not None:
            # The flags have one entry per tile along the queries and the keys.
            grid = Tile(
                (*row.shape[:-2], *self._counts[-2:]), (*row.sizes[:-2], 1, count), row.numbers
            )
            flags = grid.take(self._visible).reshape(-1, count).any(0)
            order, length = jnp.argsort(~flags, stable=True), flags.sum(dtype=np.int32)
        with jax.named_scope("visible_tiles"):
            return lax.fori_loop(
                np.int32(0), length, lambda i, c: step(c, row.at_keys(order[i])), carry
            )

    def _find_visible(self, rules: Rules, bias: Array | None) -> Array:
        """Flags the tiles that may hold a visible score, for each lane that is walked apart."""
        shape, sizes, counts = self._first.shape, self._first.sizes, self._counts
        together = [axis for axis, count in enumerate(counts[:-2]) if count == 1]
        starts = np.minimum(np.arange(counts[-1]) * sizes[-1], shape[-1] - sizes[-1])
        keys = numbers_along(shape, -1)

        def in_row(number: Array) -> Array:
            strip = Tile(
                shape, (*shape[:-2], sizes[-2], shape[-1]), (*[0] * len(sizes[2:]), number, 0)
            )
            its, its_bias = jax.tree.map(strip.take, (rules, bias))
            # The widest bounds stand for all, so that they need no pass over the strip.
            its = its._replace(
                first=jax.tree.map(lambda first: first.min(-2, keepdims=True), its.first),
                last=jax.tree.map(lambda last: last.max(-2, keepdims=True), its.last),
            )
            seen = jnp.any(its.allow(keys, its_bias), (*together, -2), keepdims=True)
            seen = jnp.broadcast_to(seen, (*seen.shape[:-1], shape[-1]))[..., 0, :]
            return seen[..., starts[:, None] + np.arange(sizes[-1])].any(-1)

        return jnp.moveaxis(lax.map(in_row, jnp.arange(counts[-2], dtype=np.int32)), 0, -2)
