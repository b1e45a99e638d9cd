"""The backward pass of a fused head that makes its logits again, a block of classes at a time."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._core.arrays import summed_like, with_rank
from jaxops._core.chunks import Chunk, Grouping, map_along, walk_chunks
from jaxops._core.dispatch import Dispatched
from jaxops._core.trees import flatten, per_leaf
from jaxops._core.types import Tree
from jaxops._heads.linear import Head, Products
from jaxops._heads.objective import Given, Objective
from jaxops._heads.options import Options

_LOGITS_PER_BLOCK = 2**24  # Per device.


def _take(x: Array, grouping: Grouping, block: Chunk, axis: int = -1) -> Array:
    """Takes a block of classes from `x`, unless `x` is the same for all classes."""
    if not x.ndim or (x.shape[axis],) != grouping.shape:
        return x
    return grouping.merge(block.take(grouping.split(x, axis), axis), axis)


def _take_head(head: Head, products: Products, grouping: Grouping, block: Chunk) -> Head:
    bias = None if head.bias is None else _take(head.bias, grouping, block)
    return Head(head.x, _take(head.kernel, grouping, block, products.class_axis), bias)


def logits_by_blocks(head: Head, products: Products, options: Options) -> Array:
    """Computes the logits from a kernel that must be converted, without a whole copy of it."""
    grouping = Grouping.of((head.kernel.shape[products.class_axis],), options.possible_shards)

    def step(_: None, block: Chunk) -> tuple[None, Array]:
        return None, grouping.split(
            products.logits(_take_head(head, products, grouping, block)), -1
        )

    return grouping.merge(walk_chunks(step, None, grouping.rows, 2048, -1)[1], -1)


def _block_size(options: Options, tokens: int, classes: int, least: int) -> int:
    if not isinstance(tokens * classes, int) or not tokens:
        return least
    fitting = _LOGITS_PER_BLOCK * (options.devices or 1) // (tokens * options.outputs)
    size = max(fitting // 128 * 128, least)
    if tokens * classes > 2**22:
        size = min(size, max(classes // 8 // 128 * 128, 128))
    return size if options.chunk_size is None else min(size, options.chunk_size * classes // tokens)


@Dispatched
def sweep_classes(
    heads: tuple[Head, ...],
    given: Given,
    saved: Tree,
    cotangents: tuple[Tree, Tree],
    *,
    objective: Objective,
    options: Options,
    wanted: tuple[Head, ...],
    wanted_broadcast: tuple[bool, ...],
    kernel_dtypes: tuple[np.dtype, ...],
    least_classes: int = 2048,
) -> tuple[tuple[Head, ...], list[Array | None]]:
    """Returns the cotangents of the heads, and of the leaves of `given.broadcast`.

    `cotangents` are those of the objective's terms and statistics.
    """
    *leading, classes = shape = options.logits_shape(heads)
    grouping = Grouping.of((classes,), options.possible_shards)
    every_products = options.products(heads)
    leaves, tree = flatten(given.broadcast)
    # What is to get a gradient is given to each class, and the caller sums over them.
    leaves = [
        with_rank(jnp.broadcast_to(leaf, (*leaf.shape[:-1], classes)), len(shape)) if flag else leaf
        for leaf, flag in zip(leaves, wanted_broadcast, strict=True)
    ]

    def pull_head(
        block: Chunk,
        head: Head,
        wants: Head,
        products: Products,
        dtype: np.dtype,
        d_logits: Array,
        d_x: Tree,
    ) -> tuple[Tree, Head]:
        axis, d_kernel, d_bias = products.class_axis, None, None
        if wants.x:
            fresh = grouping.merge(block.only_fresh(grouping.split(head.kernel, axis), axis), axis)
            d_x = d_x + products.d_x(d_logits, fresh)
        if wants.kernel:
            d_kernel = grouping.split(products.d_kernel(head.x, d_logits, dtype), axis)
        if wants.bias:
            d_bias = grouping.split(summed_like(d_logits, head.bias), -1)
        return d_x, Head(None, d_kernel, d_bias)

    def step(d_xs: list[Tree], block: Chunk) -> tuple[list[Tree], Tree]:
        parts = [
            _take_head(*pair, grouping, block) for pair in zip(heads, every_products, strict=True)
        ]
        taken = [_take(leaf, grouping, block) for leaf in leaves]
        here = Given(*given.per_token, *tree.unflatten(taken))
        raws = options.joined(list(map(Products.logits, every_products, parts)))
        logits = objective.read(raws, here, options.classes)
        d_raws, d_given = objective.pull_raw(logits, here, saved, *cotangents)
        d_logits = [d_raws[options.output_of(i)] for i in range(len(heads))]
        each = zip(parts, wanted, every_products, kernel_dtypes, d_logits, d_xs, strict=True)
        pulled = [pull_head(block, *arguments) for arguments in each]
        found = per_leaf(d_given.broadcast, here.broadcast)
        d_leaves = [
            grouping.split(summed_like(d, leaf), -1) if flag and d is not None else None
            for d, leaf, flag in zip(found, taken, wanted_broadcast, strict=True)
        ]
        return [d_x for d_x, _ in pulled], ([d_head for _, d_head in pulled], d_leaves)

    d_xs = [
        jnp.zeros_like(head.x, products.wide) if wants.x else None
        for head, wants, products in zip(heads, wanted, every_products, strict=True)
    ]
    size = _block_size(options, math.prod(leading), classes, least_classes)
    axes = ([Head(None, products.class_axis, -1) for products in every_products], -1)
    d_xs, parts = walk_chunks(step, d_xs, grouping.rows, max(size // grouping.parts, 1), axes)
    d_heads, d_leaves = map_along(grouping.merge, axes, parts)
    return tuple(d._replace(x=d_x) for d, d_x in zip(d_heads, d_xs, strict=True)), d_leaves
