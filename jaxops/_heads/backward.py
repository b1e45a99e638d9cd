"""The backward pass of a fused head, a block of classes at a time.

It starts from a stored gradient of the logits, or computes the logits again.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._base.arrays import cast, summed_like, with_rank
from jaxops._base.chunks import Chunk, Grouping, map_along, scan_chunks
from jaxops._base.opaque import Dispatched, in_order
from jaxops._base.trees import flatten, per_leaf
from jaxops._base.types import Tree
from jaxops._heads.linear import Head, LogitGradient, Products
from jaxops._heads.objective import LossInputs, Objective, is_per_token
from jaxops._heads.options import Options
from jaxops._heads.plans import DEFAULT_TUNING, EarlyStop, Tuning

_SUMS_PER_BLOCK = 2**25


class Block(NamedTuple):
    """A block of classes, and a chunk of packed tokens or else all tokens.

    Each may overlap the one before it. An array that broadcasts along an axis is left whole.
    """

    grouping: Grouping
    columns: Chunk
    rows: Chunk | None = None

    def classes(self, x: Array, axis: int = -1) -> Array:
        if not x.ndim or (x.shape[axis],) != self.grouping.shape:
            return x
        return self.grouping.merge(self.columns.take(self.grouping.split(x, axis), axis), axis)

    def tokens(self, x: Array) -> Array:
        return x if self.rows is None or not x.ndim or x.shape[-2] == 1 else self.rows.take(x, -2)

    def without_class_overlap(self, x: Array, axis: int) -> Array:
        grouped = self.columns.zero_overlap(self.grouping.split(x, axis), axis)
        return self.grouping.merge(grouped, axis)

    def without_token_overlap(self, x: Array) -> Array:
        return x if self.rows is None else self.rows.zero_overlap(x, -2)

    def head(self, head: Head, products: Products) -> Head:
        kernel = self.classes(head.kernel, products.class_axis)
        return Head(head.x, kernel, jax.tree.map(self.classes, head.bias))

    def add(self, total: Array, part: Array) -> Array:
        """Adds to the rows of this block's tokens."""
        part = self.tokens(total) + part
        return part if self.rows is None else self.rows.put(total, part, -2)


# `(block, its part of each head) -> (each head's d_logits, sums per token, sums per class)`
Source = Callable[[Block, list[Head]], tuple[Sequence[Array], Tree, Tree]]


def logits_by_blocks(head: Head, products: Products, options: Options) -> Array:
    """Computes the logits without a whole copy of a kernel that must be converted or gathered."""
    grouping = Grouping.of((head.kernel.shape[products.class_axis],), options.possible_shards)

    def step(_: None, columns: Chunk) -> tuple[None, Array]:
        logits = products.logits(Block(grouping, columns).head(head, products))
        return None, grouping.split(logits, -1)

    return grouping.merge(scan_chunks(step, None, grouping.rows, 2048, -1)[1], -1)


class BlockLoop(NamedTuple):
    """A loop over blocks of classes, from the logits' gradient to those of the heads.

    The first three fields have an entry for each head.
    """

    products: Sequence[Products]
    wanted: Sequence[Head]
    kernel_dtypes: Sequence[np.dtype]
    size: int
    stop: EarlyStop | None
    shards: int

    def gradients(
        self, source: Source, heads: Sequence[Head], zeros: Tree = None
    ) -> tuple[Tree, ...]:
        """Returns the heads' gradients, and `source`'s sums per token and per class."""
        grouping = Grouping.of((heads[0].kernel.shape[self.products[0].class_axis],), self.shards)
        axes = [Head(None, each.class_axis, -1) for each in self.products], -1

        def step(totals: Tree, columns: Chunk) -> tuple[Tree, Tree]:
            totals, finished = self._of_block(source, heads, totals, Block(grouping, columns))
            return totals, map_along(grouping.split, axes, finished)

        d_xs = [
            jnp.zeros_like(head.x, each.wide) if wants.x else None
            for head, each, wants in zip(heads, self.products, self.wanted, strict=True)
        ]
        size = max(self.size // grouping.parts, 1)
        (d_xs, per_token), parts = scan_chunks(step, (d_xs, zeros), grouping.rows, size, axes)
        d_heads, per_class = map_along(grouping.merge, axes, parts)
        d_heads = tuple(d._replace(x=d_x) for d, d_x in zip(d_heads, d_xs, strict=True))
        return d_heads, per_token, per_class

    def _of_block(self, source: Source, heads: Sequence[Head], totals: Tree, block: Block) -> Tree:
        """Adds to the `totals` of the tokens, and finishes what belongs to the block's classes."""
        parts = list(map(block.head, heads, self.products))

        def step(totals: Tree, rows: Chunk | None) -> tuple[Tree, Tree]:
            here = block._replace(rows=rows)
            its = [part._replace(x=here.tokens(part.x)) for part in parts]
            d_logits, per_token, per_class = source(here, its)
            pull = functools.partial(_head_vjp, here)
            found = list(map(pull, d_logits, its, self.products, self.wanted, self.kernel_dtypes))
            totals = jax.tree.map(here.add, totals, ([d.x for d in found], per_token))
            return totals, ([d._replace(x=None) for d in found], per_class)

        if self.stop is None:
            return step(totals, None)
        needed, size = self.stop
        totals, (sums, per_class) = scan_chunks(
            step, totals, parts[0].x.shape[-2], size, None, needed
        )
        return totals, (list(map(_joined, sums, self.kernel_dtypes)), per_class)


def _head_vjp(
    block: Block, d_logits: Array, head: Head, products: Products, wants: Head, dtype: np.dtype
) -> Head:
    d_x = d_kernel = None
    if wants.x:
        d_x = products.d_x(d_logits, block.without_class_overlap(head.kernel, products.class_axis))
    if wants.kernel and block.rows is None:
        d_kernel = products.d_kernel(head.x, d_logits, dtype)
    elif wants.kernel:
        d_kernel = products.d_kernel_of_groups(head.x, d_logits)
    return Head(d_x, d_kernel, summed_like(d_logits, head.bias) if wants.bias else None)


def _joined(d: Head, dtype: np.dtype) -> Head:
    """Sums what `Products.d_kernel_of_groups` gave."""
    if d.kernel is None:
        return d
    return d._replace(kernel=cast(jnp.sum(d.kernel, tuple(range(d.kernel.ndim - 2))), dtype))


@Dispatched
def backward_from_stored(
    gradient: LogitGradient,
    head: Head,
    needed: Array | None,
    *,
    options: Options,
    products: Products,
    wants: Head,
    dtype: np.dtype,
    tuning: Tuning = DEFAULT_TUNING,
) -> Head:
    """Returns a head's gradients from the stored one of its logits. The kernel's is in `dtype`."""
    *tokens, hidden = head.x.shape
    d_bias = summed_like(gradient.scaled(gradient.body), head.bias) if wants.bias else None
    if gradient.body.shape[-1] <= 2 * hidden:  # The factor goes to the smaller array.
        gradient = LogitGradient(gradient.scaled(gradient.body))
    stop, d_x, d_kernel = tuning.early_stop(needed, tuple(tokens), options), None, None

    def d_x_of(part: LogitGradient) -> Array:
        rounded = head.x.dtype if part.factor is None else None
        return cast(part.scaled(products.d_x(part.body, head.kernel, rounded)), head.x.dtype)

    def step(_: None, chunk: Chunk) -> tuple[None, Array]:
        return None, d_x_of(jax.tree.map(lambda a: chunk.take(a, -2) if a.ndim else a, gradient))

    if wants.x and stop:
        d_x = scan_chunks(step, None, tokens[-1], stop.size, -2, stop.needed)[1]
    elif wants.x:
        d_x = d_x_of(gradient)
    body, x = gradient.body, products.narrowed(gradient.scaled(head.x))
    if options.devices not in (None, 1):  # The kernel's gradient can take a gathered one's place.
        d_x, body = in_order(d_x, body)

    def source(block: Block, _: object) -> tuple[list[Array], None, None]:
        return [block.without_token_overlap(block.classes(block.tokens(body)))], None, None

    if wants.kernel and stop:  # By blocks, so that the sum over the chunks is small.
        size = max(_SUMS_PER_BLOCK // (hidden or 1) // 128 * 128, 128)
        only_kernel, shards = [Head(False, True, False)], options.possible_shards
        loop = BlockLoop([products], only_kernel, [dtype], size, stop, shards)
        d_kernel = loop.gradients(source, [Head(x, head.kernel, None)])[0][0].kernel
    elif wants.kernel:
        d_kernel = products.d_kernel(x, body, dtype)
    return Head(d_x, d_kernel, d_bias)


@Dispatched
def backward_recomputing(
    heads: tuple[Head, ...],
    inputs: LossInputs,
    residuals: Tree,
    cotangents: tuple[Tree, Tree],
    needed: Array | None,
    *,
    objective: Objective,
    options: Options,
    wanted: tuple[Head, ...],
    wanted_broadcast: tuple[bool, ...],
    kernel_dtypes: tuple[np.dtype, ...],
    tuning: Tuning = DEFAULT_TUNING,
) -> tuple[tuple[Head, ...], list[Array | None]]:
    """Recomputes the logits, and returns the cotangents of the heads and `inputs.broadcast`.

    `cotangents` are those of the objective's terms and statistics.
    """
    shape, products = options.logits_shape(heads), options.products(heads)
    leaves, tree = flatten(inputs.broadcast)
    live = [i for i, flag in enumerate(wanted_broadcast) if flag]
    zeros = {i: jnp.zeros_like(leaves[i]) for i in live if is_per_token(leaves[i])}

    def source(block: Block, parts: list[Head]) -> tuple[list[Array], Tree, Tree]:
        raws = options.joined(list(map(Products.logits, products, parts)))
        taken = [block.classes(block.tokens(leaf)) for leaf in leaves]
        for i in live:  # Each class gets a copy, so that none counts twice.
            each = jnp.broadcast_to(taken[i], (*taken[i].shape[:-1], raws[0].shape[-1]))
            taken[i] = with_rank(each, len(shape))
        per_token, its_residuals, d = jax.tree.map(
            block.tokens, (inputs.per_token, residuals, cotangents)
        )
        here = LossInputs(*per_token, *tree.unflatten(taken))
        logits = objective.read(raws, here, options.classes)
        d = jax.tree.map(block.without_token_overlap, d)
        d_raws, d_inputs = objective.vjp_to_logits(logits, here, its_residuals, *d)
        found = per_leaf(d_inputs.broadcast, here.broadcast)
        sums = {
            i: jnp.zeros_like(taken[i]) if (d := found[i]) is None else summed_like(d, taken[i])
            for i in live
        }
        per_token = {
            i: summed_like(block.without_class_overlap(sums.pop(i), -1), zeros[i]) for i in zeros
        }
        return [d_raws[options.output_of(i)] for i in range(len(parts))], per_token, sums

    stop = tuning.early_stop(needed, shape[:-1], options)
    size = tuning.block_size(options, shape, stop)
    loop = BlockLoop(products, wanted, kernel_dtypes, size, stop, options.possible_shards)
    d_heads, per_token, per_class = loop.gradients(source, heads, zeros)
    return d_heads, [(per_token | per_class).get(i) for i in range(len(leaves))]
