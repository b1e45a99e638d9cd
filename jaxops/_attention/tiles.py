"""Cuts the scores into tiles, and loops over those in which something is visible."""

import math
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._attention.operands import Operands, Rules, numbers_along
from jaxops._base.arrays import summed_like
from jaxops._base.chunks import Chunk, Index, put, put_part, take, take_part
from jaxops._base.trees import replace
from jaxops._base.types import Shape

Carry = TypeVar("Carry")
_LEAST_EDGE, _EDGE = 128, 1024
_SCORES_PER_DEVICE = 2**26
# For each of an array's last four axes, the axis of the scores that it runs along, if any.
AxisOrder = tuple[int | None, ...]
SCORES: AxisOrder = (-4, -3, -2, -1)
QUERIES: AxisOrder = (-2, -4, -3, None)
KEYS: AxisOrder = (-1, -4, -3, None)
KEY_COLUMNS: AxisOrder = (-4, -3, None, -1)


def tile_shape(shape: Shape, devices: int) -> Shape:
    """Suggests a tile for scores of `shape`: once or twice the work that fills a large device."""
    *lanes, queries, keys = shape
    edge, enough = _EDGE, _SCORES_PER_DEVICE * devices

    def edges() -> Shape:
        rows = even_part(queries, edge)
        return rows, even_part(keys, edge * edge // rows)

    def is_too_large() -> bool:
        size = math.prod((*lanes, *edges()))
        return isinstance(size, int) and size > 2 * enough

    if devices == 1 and is_too_large():  # To loop along a sharded axis would gather it.
        room = enough / math.prod(edges())
        for axis, length in reversed(list(enumerate(lanes))):
            divisors = (n for n in range(1, length) if length % n == 0)
            lanes[axis] = next((n for n in divisors if n >= room), length)
            room /= lanes[axis]
    while is_too_large() and edge > _LEAST_EDGE:
        edge //= 2
    return *lanes, *edges()


def even_part(length: int, most: int) -> int:
    """Returns a size of about `most` or less, whose multiples overshoot `length` by little."""
    count = math.ceil(length / most)
    return length if count <= 1 else math.ceil(length / (count * 32)) * 32


class Tile(NamedTuple):
    """A box of the scores: one chunk along each of their axes."""

    chunks: tuple[Chunk, ...]

    @classmethod
    def first(cls, shape: Shape, sizes: Shape) -> "Tile":
        return cls(tuple(map(Chunk, shape, sizes)))

    @property
    def shape(self) -> Shape:
        """The shape of all the scores."""
        return tuple(chunk.length for chunk in self.chunks)

    @property
    def sizes(self) -> Shape:
        return tuple(chunk.size for chunk in self.chunks)

    @property
    def counts(self) -> Shape:
        return tuple(chunk.total for chunk in self.chunks)

    def moved(self, axis: int, number: Index) -> "Tile":
        """Returns the tile that has this number along an axis, and is otherwise the same."""
        axis %= len(self.chunks)
        return Tile(tuple(replace(self.chunks, [axis], [self.chunks[axis].moved(number)])))

    def positions(self, axis: int) -> Array:
        """Returns the numbers of this tile's queries or keys, for an `axis` of -2 or -1."""
        return numbers_along(self.sizes, axis) + self.chunks[axis].start

    def after_overlap(self, axis: int) -> Array | None:
        """Tells which queries or keys no earlier tile had. None means all."""
        return self.chunks[axis].is_new(numbers_along(self.sizes, axis))

    def _along_axes_of(self, x: Array, layout: AxisOrder) -> dict[int, Chunk]:
        axes = enumerate([*range(x.ndim - 4), *layout])
        return {own: self.chunks[i] for own, i in axes if i is not None and x.shape[own] != 1}

    def take(self, x: Array, layout: AxisOrder = SCORES) -> Array:
        """Takes this tile's part of `x`, with the batch and the heads first."""
        x = take(x, self._along_axes_of(x, layout), take_part.reference)
        return jnp.moveaxis(x, -4, -2) if layout in (QUERIES, KEYS) else x

    def put(self, whole: Array, part: Array, layout: AxisOrder = SCORES) -> Array:
        """Undoes `take`."""
        part = jnp.moveaxis(part, -2, -4) if layout in (QUERIES, KEYS) else part
        return put(whole, part, self._along_axes_of(whole, layout), put_part.reference)

    def add(self, whole: Array, part: Array, layout: AxisOrder = SCORES) -> Array:
        """Adds `part` to its place in `whole`, summed over the axes where that has size 1."""
        before = self.take(whole, layout)
        return self.put(whole, before + summed_like(part, before), layout)


class TileLoop:
    """Visits the rows of tiles, and in each row the tiles in which a query sees a key."""

    def __init__(self, operands: Operands, sizes: Shape) -> None:
        shape = operands.inputs.scores_shape
        self._first = Tile.first(shape, sizes)
        self._counts = self._first.counts
        # Columns multiply faster. Turning the keys pays only if several rows of tiles read them.
        self.key_layout = KEY_COLUMNS if self._counts[-2] > 1 else KEYS
        self.keys_and_values = [
            jnp.moveaxis(x, -4, -1) if self.key_layout == KEY_COLUMNS else x
            for x in operands.inputs[1:3]
        ]
        self._visible = None
        if self._counts[-1] > 1 and jax.tree.leaves((operands.rules, operands.inputs.bias)):
            self._visible = self._find_visible(operands.rules, operands.inputs.bias)

    def rows(self, step: Callable[[Carry, Tile], Carry], carry: Carry) -> Carry:
        counts = self._counts[:-1]
        if math.prod(counts) == 1:
            return step(carry, self._first)

        def body(index: Array, carry: Carry) -> Carry:
            row = self._first
            for axis, count in reversed(list(enumerate(counts))):
                if count > 1:  # Unlike `%` and `//`, each of these is one instruction.
                    row = row.moved(axis, lax.rem(index, np.int32(count)))
                    index = lax.div(index, np.int32(count))
            return step(carry, row)

        return lax.fori_loop(np.int32(0), np.int32(math.prod(counts)), body, carry)

    def tiles(self, row: Tile, step: Callable[[Carry, Tile], Carry], carry: Carry) -> Carry:
        if (count := self._counts[-1]) == 1:
            return step(carry, row)
        following = self._following(row)

        def body(state: tuple[Array, Carry]) -> tuple[Array, Carry]:
            number, carry = state
            return following(number), step(carry, row.moved(-1, number))

        with jax.named_scope("visible_tiles"):
            start = following(jnp.int32(-1)), carry
            return lax.while_loop(lambda state: state[0] < count, body, start)[1]

    def _following(self, row: Tile) -> Callable[[Array], Array]:
        """Returns a function from a tile's number to that of the row's next visible one."""
        if self._visible is None:
            return lambda number: number + 1
        # The flags have one entry per tile along the queries and the keys.
        count = self._counts[-1]
        its_row = Chunk(self._counts[-2], 1).moved(row.chunks[-2].number)
        grid = Tile((*row.chunks[:-2], its_row, Chunk(count, count)))
        flags = grid.take(self._visible).reshape(-1, count).any(0)
        numbers = jnp.arange(count, dtype=np.int32)
        return lambda number: jnp.min(numbers, where=flags & (numbers > number), initial=count)

    def _find_visible(self, rules: Rules, bias: Array | None) -> Array:
        """Flags the tiles that may hold a visible score, for each lane with tiles of its own."""
        shape, sizes, counts = self._first.shape, self._first.sizes, self._counts
        together = [axis for axis, count in enumerate(counts[:-2]) if count == 1]
        starts = np.minimum(np.arange(counts[-1]) * sizes[-1], shape[-1] - sizes[-1])
        keys = numbers_along(shape, -1)

        def in_row(number: Array) -> Array:
            strip = Tile.first(shape, (*shape[:-2], sizes[-2], shape[-1])).moved(-2, number)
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
