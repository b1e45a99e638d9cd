"""Walks a head's logits a block of classes at a time, and in each block the tokens that count."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._base.arrays import cast, summed_like
from jaxops._base.chunks import Chunk, Grouping, map_along, walk_chunks
from jaxops._base.types import Tree
from jaxops._heads.linear import Head, Products
from jaxops._heads.options import Options
from jaxops._heads.tuning import Counted


class Tile(NamedTuple):
    """A block of classes, and a chunk of packed tokens or else all tokens.

    Each may overlap the one before it. An array that broadcasts along an axis is left whole.
    """

    grouping: Grouping
    block: Chunk
    rows: Chunk | None = None

    def classes(self, x: Array, axis: int = -1) -> Array:
        if not x.ndim or (x.shape[axis],) != self.grouping.shape:
            return x
        return self.grouping.merge(self.block.take(self.grouping.split(x, axis), axis), axis)

    def tokens(self, x: Array) -> Array:
        return x if self.rows is None or not x.ndim or x.shape[-2] == 1 else self.rows.take(x, -2)

    def without_class_overlap(self, x: Array, axis: int) -> Array:
        grouped = self.block.zero_overlap(self.grouping.split(x, axis), axis)
        return self.grouping.merge(grouped, axis)

    def without_token_overlap(self, x: Array) -> Array:
        return x if self.rows is None else self.rows.zero_overlap(x, -2)

    def head(self, head: Head, products: Products) -> Head:
        kernel = self.classes(head.kernel, products.class_axis)
        return Head(head.x, kernel, jax.tree.map(self.classes, head.bias))

    def add(self, total: Array, part: Array) -> Array:
        """Adds to the rows of this tile's tokens."""
        part = self.tokens(total) + part
        return part if self.rows is None else self.rows.put(total, part, -2)


# `(tile, its part of each head) -> (each head's d_logits, sums per token, sums per class)`
Source = Callable[[Tile, list[Head]], tuple[Sequence[Array], Tree, Tree]]


def logits_by_blocks(head: Head, products: Products, options: Options) -> Array:
    """Computes the logits without a whole copy of a kernel that must be converted or gathered."""
    grouping = Grouping.of((head.kernel.shape[products.class_axis],), options.possible_shards)

    def step(_: None, block: Chunk) -> tuple[None, Array]:
        logits = products.logits(Tile(grouping, block).head(head, products))
        return None, grouping.split(logits, -1)

    return grouping.merge(walk_chunks(step, None, grouping.rows, 2048, -1)[1], -1)


class BlockWalk(NamedTuple):
    """How to multiply a gradient of the logits out. The first three have an entry per head."""

    products: Sequence[Products]
    wanted: Sequence[Head]
    kernel_dtypes: Sequence[np.dtype]
    size: int
    counted: Counted | None
    shards: int

    def pull(self, source: Source, heads: Sequence[Head], zeros: Tree = None) -> tuple[Tree, ...]:
        """Returns the heads' gradients, and the sums per token, from `zeros`, and per class."""
        grouping = Grouping.of((heads[0].kernel.shape[self.products[0].class_axis],), self.shards)
        axes = [Head(None, each.class_axis, -1) for each in self.products], -1

        def step(totals: Tree, block: Chunk) -> tuple[Tree, Tree]:
            totals, finished = self._of_block(source, heads, totals, Tile(grouping, block))
            return totals, map_along(grouping.split, axes, finished)

        d_xs = [
            jnp.zeros_like(head.x, each.wide) if wants.x else None
            for head, each, wants in zip(heads, self.products, self.wanted, strict=True)
        ]
        size = max(self.size // grouping.parts, 1)
        (d_xs, per_token), parts = walk_chunks(step, (d_xs, zeros), grouping.rows, size, axes)
        d_heads, per_class = map_along(grouping.merge, axes, parts)
        d_heads = tuple(d._replace(x=d_x) for d, d_x in zip(d_heads, d_xs, strict=True))
        return d_heads, per_token, per_class

    def _of_block(self, source: Source, heads: Sequence[Head], totals: Tree, tile: Tile) -> Tree:
        """Adds to the `totals` of the tokens, and finishes what belongs to the block's classes."""
        parts = list(map(tile.head, heads, self.products))

        def step(totals: Tree, rows: Chunk | None) -> tuple[Tree, Tree]:
            here = tile._replace(rows=rows)
            its = [part._replace(x=here.tokens(part.x)) for part in parts]
            d_logits, per_token, per_class = source(here, its)
            pull = functools.partial(_pull_head, here)
            found = list(map(pull, d_logits, its, self.products, self.wanted, self.kernel_dtypes))
            totals = jax.tree.map(here.add, totals, ([d.x for d in found], per_token))
            return totals, ([d._replace(x=None) for d in found], per_class)

        if self.counted is None:
            return step(totals, None)
        needed, size = self.counted
        totals, (sums, per_class) = walk_chunks(
            step, totals, parts[0].x.shape[-2], size, None, needed
        )
        return totals, (list(map(_joined, sums, self.kernel_dtypes)), per_class)


def _pull_head(
    tile: Tile, d_logits: Array, head: Head, products: Products, wants: Head, dtype: np.dtype
) -> Head:
    d_x = d_kernel = None
    if wants.x:
        d_x = products.d_x(d_logits, tile.without_class_overlap(head.kernel, products.class_axis))
    if wants.kernel and tile.rows is None:
        d_kernel = products.d_kernel(head.x, d_logits, dtype)
    elif wants.kernel:
        d_kernel = products.d_kernel_of_groups(head.x, d_logits)
    return Head(d_x, d_kernel, summed_like(d_logits, head.bias) if wants.bias else None)


def _joined(d: Head, dtype: np.dtype) -> Head:
    """Sums what `Products.d_kernel_of_groups` gave."""
    if d.kernel is None:
        return d
    return d._replace(kernel=cast(jnp.sum(d.kernel, tuple(range(d.kernel.ndim - 2))), dtype))
