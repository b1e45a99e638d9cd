"""Moves the tokens that count to the front, so that a loop can stop before the others.

Packed tokens have the shape `[*groups, rows]`. No group straddles a shard, so no token changes its
device, and all groups walk as far as the fullest needs.

A loop of traced length has no transpose. So the plain form of each sweep walks every row, and only
the platforms' variants stop early. Both give the same, since the rows left out have no weight.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._base.arrays import with_rank
from jaxops._base.chunks import Chunk, Grouping, walk_chunks
from jaxops._base.sharding import automatic_axis_sizes
from jaxops._base.types import Shape, Tree
from jaxops._heads.linear import Head
from jaxops._heads.objective import Given, is_per_token
from jaxops._heads.options import Options


def _pays(options: Options, heads: Sequence[Head], given: Given) -> bool:
    """Whether packing is possible, and saves more than it costs."""
    *leading, classes = options.logits_shape(heads)
    tokens, hidden = math.prod(leading), heads[0].x.shape[-1]
    if not isinstance(tokens * hidden * classes, int) or options.classes.axis_name is not None:
        return False
    if jax.sharding.get_abstract_mesh().manual_axes and options.devices != 1:
        return False
    shared = jax.tree.leaves(([head.bias for head in heads], given.broadcast))
    if any(math.prod(a.shape[:-1]) != 1 and not is_per_token(a) for a in shared):
        return False  # Each token would need a copy of its sequence's vector.
    is_large = classes > 2 * hidden and tokens * classes > 2**22
    return is_large or (options.chunk_size or tokens) < tokens


def _grouping(options: Options, x: Array) -> Grouping:
    """Makes as few groups as it safely can, since a single full one keeps all of them walking."""
    shape, devices, known = x.shape[:-1], options.possible_shards, options.token_shards
    groups = Grouping.of(shape, devices, options.chunk_size).groups
    if known is not None:
        groups = (*groups[: len(shape) - len(known)], *map(math.gcd, groups[-len(known) :], known))
    elif devices in groups[:-1] and len(automatic_axis_sizes(x)) < 2:
        groups = (*groups[:-1], 1)  # The batch can take the mesh's only axis.
    return Grouping(shape, groups)


@jax.custom_batching.custom_vmap
def _largest(counts: Array) -> Array:
    return jnp.max(counts)


@_largest.def_vmap
def _largest_of_batch(_: int, __: object, counts: Array) -> tuple[Array, bool]:
    """A loop whose length is mapped would copy all that it carries at every step."""
    return _largest(counts), False


def _over_groups(f: Callable[..., Array], rows: Array, *others: Array) -> Array:
    """Maps `f` over the groups. `rows` has no axis after them."""
    return functools.reduce(lambda g, _: jax.vmap(g), rows.shape[:-1], f)(rows, *others)


def _permuted(order: Array, array: Array) -> Array:
    return array.at[order].get(mode="promise_in_bounds", unique_indices=True)


def _inverse(order: Array) -> Array:
    numbers = jnp.arange(order.size, dtype=order.dtype)
    return jnp.zeros_like(order).at[order].set(numbers, unique_indices=True)


def repeat_first_row(tree: Tree, needed: Array) -> Tree:
    """Puts each group's first row after its `needed` rows, where a sweep may have left zeros."""

    def fill(array: Array) -> Array:
        row = lax.broadcasted_iota(jnp.int32, array.shape, array.ndim - 2)
        return jnp.where(row < needed, array, lax.stop_gradient(array[..., :1, :]))

    return jax.tree.map(fill, tree)


class Packing(NamedTuple):
    """Each token's place among the rows of its group, and how many rows must be walked."""

    grouping: Grouping
    places: Array
    needed: Array

    @classmethod
    def of(
        cls, skippable: Array | None, heads: Sequence[Head], given: Given, options: Options
    ) -> "Packing | None":
        if skippable is None or not _pays(options, heads, given):
            return None
        grouping = _grouping(options, heads[0].x)
        skippable = grouping.split(skippable, -2)[..., 0]
        counted, skipped = (jnp.cumsum(flags, -1, jnp.int32) for flags in (~skippable, skippable))
        places = jnp.where(skippable, counted[..., -1:] + skipped, counted) - 1
        return cls(grouping, places, jnp.maximum(_largest(counted[..., -1]), 1))

    def pack(self, heads: Sequence[Head], given: Given) -> tuple[tuple[Head, ...], Given]:
        order = _over_groups(_inverse, self.places)

        def packed(array: Array) -> Array:
            return _over_groups(_permuted, order, self.grouping.split(array, -2))

        def shared(array: Array) -> Array:
            if is_per_token(array):
                return repeat_first_row(
                    packed(jnp.broadcast_to(array, (*self.grouping.shape, 1))), self.needed
                )
            return with_rank(array.ravel(), order.ndim + 1) if array.ndim else array

        xs, tokens = repeat_first_row(
            jax.tree.map(packed, ([h.x for h in heads], given.tokens)), self.needed
        )
        biases, broadcast = jax.tree.map(shared, ([h.bias for h in heads], given.broadcast))
        heads = tuple(map(Head, xs, (head.kernel for head in heads), biases))
        return heads, Given(jax.tree.map(packed, given.weights), tokens, *broadcast)

    def unpack(self, array: Array) -> Array:
        """Restores the order of the tokens. A sum over them stays as it is."""
        if not array.ndim:
            return array
        return self.grouping.merge(_over_groups(_permuted, self.places, array), -2)


def rows_per_step(tokens: Shape, least: int, options: Options) -> int:
    """Returns a chunk's size in each group: small, since the needed rows are rounded up to it."""
    groups = math.prod(tokens[:-1])
    if options.chunk_size is not None:
        return options.chunk_size // groups
    return max(least * (options.devices or 1) // groups, tokens[-1] // 16, 128) // 128 * 128


def sum_over_counted(
    step: Callable[[Tree, Tree, Chunk], tuple[Tree, Tree]],
    inputs: Tree,
    totals: Tree,
    needed: Array,
    size: int,
) -> tuple[Tree, Tree]:
    """Calls `step(inputs, totals, chunk)` on chunks of packed rows, up to `needed`.

    It returns the chunk's new totals, and arrays to be summed over the chunks. An input that is
    the same for all tokens reaches it whole.
    """
    rows = max(array.shape[-2] for array in jax.tree.leaves(inputs) if array.ndim)

    def on_chunk(totals: Tree, chunk: Chunk) -> tuple[Tree, Tree]:
        def take(array: Array) -> Array:
            return chunk.take(array, -2) if array.ndim and array.shape[-2] == rows else array

        parts, sums = step(jax.tree.map(take, inputs), jax.tree.map(take, totals), chunk)
        return jax.tree.map(lambda whole, part: chunk.put(whole, part, -2), totals, parts), sums

    return walk_chunks(on_chunk, totals, rows, size, needed=needed)
