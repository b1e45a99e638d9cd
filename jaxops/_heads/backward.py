"""The backward pass of a fused head that makes its logits again, a block of words at a time."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxops._core.arrays import summed_like, with_rank
from jaxops._core.chunks import Chunk, map_along, walk_chunks
from jaxops._core.dispatch import Dispatched
from jaxops._core.trees import per_leaf
from jaxops._heads.linear import Head, Products
from jaxops._heads.objective import Given
from jaxops._heads.plans import Walk

_LOGITS_PER_BLOCK = 2**24  # Per device.


class _Shards(NamedTuple):
    """Views an axis of `words` as `[parts, words / parts]`, so that a block cuts every shard."""

    words: int
    parts: int

    @classmethod
    def of(cls, words: int, walk: Walk) -> "_Shards":
        return cls(words, math.gcd(words, walk.possible_shards) if isinstance(words, int) else 1)

    @property
    def length(self) -> int:
        return self.words // self.parts

    def split(self, x: Array, axis: int = -1) -> Array:
        """The negative `axis` then runs within a shard."""
        if self.parts == 1:
            return x
        before, after = x.shape[:axis], x.shape[axis:][1:]
        return x.reshape(*before, self.parts, x.shape[axis] // self.parts, *after)

    def join(self, x: Array, axis: int = -1) -> Array:
        if self.parts == 1:
            return x
        before, after = x.shape[: axis - 1], x.shape[axis:][1:]
        return x.reshape(*before, self.parts * x.shape[axis], *after)

    def take(self, x: Array, block: Chunk, axis: int = -1) -> Array:
        if not x.ndim or x.shape[axis] != self.words:  # It is the same for all words.
            return x
        return self.join(block.take(self.split(x, axis), axis), axis)

    def take_head(self, head: Head, products: Products, block: Chunk) -> Head:
        bias = None if head.bias is None else self.take(head.bias, block)
        return Head(head.x, self.take(head.kernel, block, products.word_axis), bias)


def logits_by_words(head: Head, products: Products, walk: Walk) -> Array:
    """For a kernel that must be converted. This way, no converted copy of it exists whole."""
    shards = _Shards.of(head.kernel.shape[products.word_axis], walk)

    def step(_: None, block: Chunk) -> tuple[None, Array]:
        return None, shards.split(products.logits(shards.take_head(head, products, block)))

    return shards.join(walk_chunks(step, None, shards.length, 2048, -1)[1])


def _block_size(walk: Walk, tokens: int, words: int, least: int) -> int:
    if not isinstance(tokens * words, int) or not tokens:
        return least
    fitting = _LOGITS_PER_BLOCK * (walk.devices or 1) // (tokens * len(walk.products))
    size = max(fitting // 128 * 128, least)
    if tokens * words > 2**22:
        size = min(size, max(words // 8 // 128 * 128, 128))
    return size if walk.chunk_size is None else min(size, walk.chunk_size * words // tokens)


@Dispatched
def sweep_vocabulary(
    heads: tuple[Head, ...],
    given: Given,
    saved: Any,
    cotangents: tuple[Any, Any],
    *,
    walk: Walk,
    wanted: tuple[Head, ...],
    wanted_columns: tuple[bool, ...],
    least_words: int = 512,
) -> tuple[tuple[Head, ...], list[Array | None]]:
    """The cotangents of the heads, and of the leaves of `given.columns`.

    `cotangents` are those of the objective's terms and statistics.
    """
    x, words = heads[0].x, heads[0].kernel.shape[walk.products[0].word_axis]
    shards = _Shards.of(words, walk)
    tree: Any
    leaves, tree = jax.tree.flatten(given.columns)
    # What is to get a gradient is given to each word, and the caller sums over them.
    leaves = [
        with_rank(jnp.broadcast_to(leaf, (*leaf.shape[:-1], words)), x.ndim) if flag else leaf
        for leaf, flag in zip(leaves, wanted_columns, strict=True)
    ]

    def pull_head(
        block: Chunk, head: Head, wants: Head, products: Products, d_logits: Array, d_x: Any
    ) -> tuple[Any, Head]:
        axis, d_kernel, d_bias = products.word_axis, None, None
        if wants.x:
            fresh = shards.join(block.only_fresh(shards.split(head.kernel, axis), axis), axis)
            d_x = d_x + products.d_x(d_logits, fresh)
        if wants.kernel:
            d_kernel = shards.split(products.d_kernel(head.x, d_logits, head.kernel.dtype), axis)
        if wants.bias:
            d_bias = shards.split(summed_like(d_logits, head.bias))
        return d_x, Head(None, d_kernel, d_bias)

    def step(d_xs: list[Any], block: Chunk) -> tuple[list[Any], Any]:
        parts = [shards.take_head(*pair, block) for pair in zip(heads, walk.products, strict=True)]
        columns = tree.unflatten(shards.take(leaf, block) for leaf in leaves)
        logits = tuple(map(Products.logits, walk.products, parts))
        d_logits, d_columns = walk.objective.pull(
            logits, Given(given.tokens, columns, None), saved, *cotangents
        )
        each = zip(parts, wanted, walk.products, d_logits, d_xs, strict=True)
        pulled = [pull_head(block, *arguments) for arguments in each]
        d_leaves = [
            shards.split(summed_like(d, leaf)) if flag and d is not None else None
            for d, leaf, flag in zip(
                per_leaf(d_columns, columns), jax.tree.leaves(columns), wanted_columns, strict=True
            )
        ]
        return [d_x for d_x, _ in pulled], ([d_head for _, d_head in pulled], d_leaves)

    d_xs = [
        jnp.zeros_like(head.x, products.wide) if wants.x else None
        for head, wants, products in zip(heads, wanted, walk.products, strict=True)
    ]
    size = _block_size(walk, math.prod(x.shape[:-1]), words, least_words)
    axes = ([Head(None, products.word_axis, -1) for products in walk.products], -1)
    d_xs, parts = walk_chunks(step, d_xs, shards.length, max(size // shards.parts, 1), axes)
    d_heads, d_leaves = map_along(shards.join, axes, parts)
    return tuple(d._replace(x=d_x) for d, d_x in zip(d_heads, d_xs, strict=True)), d_leaves
