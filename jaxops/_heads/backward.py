"""The backward pass of a fused head: from a stored gradient of its logits, or from new logits."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._base.arrays import cast, summed_like, with_rank
from jaxops._base.chunks import Chunk, walk_chunks
from jaxops._base.opaque import Dispatched, in_order
from jaxops._base.trees import flatten, per_leaf
from jaxops._base.types import Tree
from jaxops._heads.blocks import BlockWalk, Tile
from jaxops._heads.linear import Head, LogitGradient, Products
from jaxops._heads.objective import Given, Objective, is_per_token
from jaxops._heads.options import Options
from jaxops._heads.tuning import PLAIN, Tuning

_SUMS_PER_BLOCK = 2**25


@Dispatched
def multiply_out(
    gradient: LogitGradient,
    head: Head,
    needed: Array | None,
    *,
    options: Options,
    products: Products,
    wants: Head,
    dtype: np.dtype,
    tuning: Tuning = PLAIN,
) -> Head:
    """Returns a head's gradients from the stored one of its logits. The kernel's is in `dtype`."""
    *tokens, hidden = head.x.shape
    d_bias = summed_like(gradient.scaled(gradient.body), head.bias) if wants.bias else None
    if gradient.body.shape[-1] <= 2 * hidden:  # The factor goes to the smaller array.
        gradient = LogitGradient(gradient.scaled(gradient.body))
    counted, d_x, d_kernel = tuning.counted(needed, tuple(tokens), options), None, None

    def d_x_of(part: LogitGradient) -> Array:
        rounded = head.x.dtype if part.factor is None else None
        return cast(part.scaled(products.d_x(part.body, head.kernel, rounded)), head.x.dtype)

    def step(_: None, chunk: Chunk) -> tuple[None, Array]:
        return None, d_x_of(jax.tree.map(lambda a: chunk.take(a, -2) if a.ndim else a, gradient))

    if wants.x and counted:
        d_x = walk_chunks(step, None, tokens[-1], counted.size, -2, counted.needed)[1]
    elif wants.x:
        d_x = d_x_of(gradient)
    body, x = gradient.body, products.narrowed(gradient.scaled(head.x))
    if options.devices not in (None, 1):  # The kernel's gradient can take a gathered one's place.
        d_x, body = in_order(d_x, body)

    def source(tile: Tile, _: object) -> tuple[list[Array], None, None]:
        return [tile.without_token_overlap(tile.classes(tile.tokens(body)))], None, None

    if wants.kernel and counted:  # By blocks, so that the sum over the chunks is small.
        size = max(_SUMS_PER_BLOCK // (hidden or 1) // 128 * 128, 128)
        only_kernel, shards = [Head(False, True, False)], options.possible_shards
        walk = BlockWalk([products], only_kernel, [dtype], size, counted, shards)
        d_kernel = walk.pull(source, [Head(x, head.kernel, None)])[0][0].kernel
    elif wants.kernel:
        d_kernel = products.d_kernel(x, body, dtype)
    return Head(d_x, d_kernel, d_bias)


@Dispatched
def recompute(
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
    tuning: Tuning = PLAIN,
) -> tuple[tuple[Head, ...], list[Array | None]]:
    """Makes the logits again, for the cotangents of the heads and of `given.broadcast`'s leaves.

    `cotangents` are those of the objective's terms and statistics.
    """
    shape, products = options.logits_shape(heads), options.products(heads)
    leaves, tree = flatten(given.broadcast)
    live = [i for i, flag in enumerate(wanted_broadcast) if flag]
    zeros = {i: jnp.zeros_like(leaves[i]) for i in live if is_per_token(leaves[i])}

    def source(tile: Tile, parts: list[Head]) -> tuple[list[Array], Tree, Tree]:
        raws = options.joined(list(map(Products.logits, products, parts)))
        taken = [tile.classes(tile.tokens(leaf)) for leaf in leaves]
        for i in live:  # Each class gets a copy, so that none counts twice.
            each = jnp.broadcast_to(taken[i], (*taken[i].shape[:-1], raws[0].shape[-1]))
            taken[i] = with_rank(each, len(shape))
        per_token, its_saved, d = jax.tree.map(tile.tokens, (given.per_token, saved, cotangents))
        here = Given(*per_token, *tree.unflatten(taken))
        logits = objective.read(raws, here, options.classes)
        d = jax.tree.map(tile.without_token_overlap, d)
        d_raws, d_given = objective.pull_raw(logits, here, its_saved, *d)
        found = per_leaf(d_given.broadcast, here.broadcast)
        sums = {
            i: jnp.zeros_like(taken[i]) if (d := found[i]) is None else summed_like(d, taken[i])
            for i in live
        }
        per_token = {
            i: summed_like(tile.without_class_overlap(sums.pop(i), -1), zeros[i]) for i in zeros
        }
        return [d_raws[options.output_of(i)] for i in range(len(parts))], per_token, sums

    counted = tuning.counted(needed, shape[:-1], options)
    size = tuning.block_size(options, shape, counted)
    walk = BlockWalk(products, wanted, kernel_dtypes, size, counted, options.possible_shards)
    d_heads, per_token, per_class = walk.pull(source, heads, zeros)
    return d_heads, [(per_token | per_class).get(i) for i in range(len(leaves))]
