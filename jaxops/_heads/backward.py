"""The backward pass of a fused head that makes its logits again, a block of classes at a time."""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._base.arrays import summed_like, with_rank
from jaxops._base.chunks import Chunk, Grouping, map_along, walk_chunks
from jaxops._base.opaque import Dispatched
from jaxops._base.trees import flatten, per_leaf, sum_of_present
from jaxops._base.types import Tree
from jaxops._heads.linear import Head, Products, sum_of_groups
from jaxops._heads.objective import Given, Objective, is_per_token
from jaxops._heads.options import Options
from jaxops._heads.packing import rows_per_step, sum_over_counted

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
    """Computes the logits without a whole copy of a kernel that must be converted or gathered."""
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


def _joined(d: Head, dtype: np.dtype) -> Head:
    return d if d.kernel is None else d._replace(kernel=sum_of_groups(d.kernel, dtype))


class _Gradients(NamedTuple):
    """A gradient for each head and each leaf of `Given.broadcast`, or None if it is not wanted."""

    heads: Tree
    leaves: Tree


@Dispatched
def sweep_classes(
    heads: tuple[Head, ...],
    given: Given,
    saved: Tree,
    cotangents: tuple[Tree, Tree],
    needed: Array | None,
    *,
    objective: Objective,
    options: Options,
    wanted: tuple[Head, ...],
    wanted_broadcast: tuple[bool, ...],
    kernel_dtypes: tuple[np.dtype, ...],
    least_classes: int = 2048,
    least_tokens: int | None = None,
) -> tuple[tuple[Head, ...], list[Array | None]]:
    """Returns the cotangents of the heads, and of the leaves of `given.broadcast`.

    `cotangents` are those of the objective's terms and statistics. What belongs to a token is
    summed over the blocks, in `totals`. What belongs to a class is finished in its block. With
    `least_tokens`, each block walks packed tokens in chunks, as far as `needed`.
    """
    *leading, classes = shape = options.logits_shape(heads)
    grouping = Grouping.of((classes,), options.possible_shards)
    every_products = options.products(heads)
    leaves, tree = flatten(given.broadcast)
    tokens, rows = math.prod(leading), None
    if needed is not None and least_tokens is not None:
        rows = rows_per_step(shape[:-1], least_tokens, options)
    totals = _Gradients(
        [
            jnp.zeros_like(head.x, products.wide) if wants.x else None
            for head, wants, products in zip(heads, wanted, every_products, strict=True)
        ],
        [
            jnp.zeros_like(leaf) if flag and is_per_token(leaf) else None
            for leaf, flag in zip(leaves, wanted_broadcast, strict=True)
        ],
    )

    def zero_overlap(block: Chunk, array: Array, axis: int) -> Array:
        return grouping.merge(block.zero_overlap(grouping.split(array, axis), axis), axis)

    def pull_head(
        block: Chunk, index: int, head: Head, d_logits: Array, d_x: Array | None
    ) -> tuple[Array | None, Head]:
        wants, products = wanted[index], every_products[index]
        axis, d_kernel, d_bias = products.class_axis, None, None
        if d_x is not None:
            d_x = d_x + products.d_x(d_logits, zero_overlap(block, head.kernel, axis))
        if wants.kernel and rows:
            d_kernel = products.d_kernel_of_groups(head.x, d_logits)
        elif wants.kernel:
            d_kernel = products.d_kernel(head.x, d_logits, kernel_dtypes[index])
        if wants.bias:
            d_bias = summed_like(d_logits, head.bias)
        return d_x, Head(None, d_kernel, d_bias)

    def pull_leaf(
        block: Chunk, flag: bool, leaf: Array, d: Array | None, total: Array | None
    ) -> tuple[Array | None, Array | None]:
        if not flag or d is None:
            return total, None
        if total is None:
            return None, summed_like(d, leaf)
        return total + summed_like(zero_overlap(block, summed_like(d, leaf), -1), total), None

    def pull_block(
        block: Chunk, parts: list[Head], inputs: Tree, totals: _Gradients, chunk: Chunk | None
    ) -> tuple[_Gradients, _Gradients]:
        xs, per_token, taken, saved, cotangents = inputs
        if chunk is not None:
            cotangents = jax.tree.map(lambda d: chunk.zero_overlap(d, -2), cotangents)
        parts = [part._replace(x=x) for part, x in zip(parts, xs, strict=True)]
        # What is to get a gradient is given to each class, so that none counts twice.
        width = block.size * grouping.parts
        taken = [
            with_rank(jnp.broadcast_to(a, (*a.shape[:-1], width)), len(shape)) if flag else a
            for a, flag in zip(taken, wanted_broadcast, strict=True)
        ]
        here = Given(*per_token, *tree.unflatten(taken))
        raws = options.joined(list(map(Products.logits, every_products, parts)))
        logits = objective.read(raws, here, options.classes)
        d_raws, d_given = objective.pull_raw(logits, here, saved, *cotangents)
        of_heads = [
            pull_head(block, i, head, d_raws[options.output_of(i)], totals.heads[i])
            for i, head in enumerate(parts)
        ]
        found = per_leaf(d_given.broadcast, here.broadcast)
        each = zip(wanted_broadcast, taken, found, totals.leaves, strict=True)
        of_leaves = [pull_leaf(block, *arguments) for arguments in each]
        totals, finished = (
            _Gradients([pair[i] for pair in of_heads], [pair[i] for pair in of_leaves])
            for i in range(2)
        )
        return totals, finished

    def step(totals: _Gradients, block: Chunk) -> tuple[_Gradients, _Gradients]:
        pairs = zip(heads, every_products, strict=True)
        pull = functools.partial(
            pull_block, block, [_take_head(*p, grouping, block) for p in pairs]
        )
        taken = [_take(leaf, grouping, block) for leaf in leaves]
        inputs = [head.x for head in heads], given.per_token, taken, saved, cotangents
        if needed is None or rows is None:
            totals, finished = pull(inputs, totals, None)
        else:
            totals, finished = sum_over_counted(pull, inputs, totals, needed, rows)
            finished = finished._replace(heads=list(map(_joined, finished.heads, kernel_dtypes)))
        return totals, map_along(grouping.split, axes, finished)

    if rows:  # Each chunk reads and writes its part of `totals` once per block.
        least_classes *= min(-(-leading[-1] // rows), 4)
    size = _block_size(options, tokens, classes, least_classes)
    axes = _Gradients([Head(None, products.class_axis, -1) for products in every_products], -1)
    totals, parts = walk_chunks(step, totals, grouping.rows, max(size // grouping.parts, 1), axes)
    d_heads, d_leaves = map_along(grouping.merge, axes, parts)
    return (
        tuple(d._replace(x=d_x) for d, d_x in zip(d_heads, totals.heads, strict=True)),
        list(map(sum_of_present, d_leaves, totals.leaves)),
    )
