"""Sorts the tokens that count before the ignored ones, so that a loop can stop early.

Packed tokens have the shape `[*groups, rows]`. No group straddles a shard, so no token changes its
device, and all groups loop for as long as the fullest one needs.

A loop of traced length has no transpose. So the reference form of each pass visits every row, and
only the platforms' variants stop early. Both give the same, since the rows left out have no weight.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._base.arrays import with_rank
from jaxops._base.chunks import Grouping, largest_in_batch
from jaxops._base.sharding import automatic_axis_sizes
from jaxops._base.types import Tree
from jaxops._heads.linear import Head
from jaxops._heads.objective import LossInputs, Operands, is_per_token
from jaxops._heads.options import Options


def skips_tokens(
    skippable: Array | None, heads: Sequence[Head], inputs: LossInputs, options: Options
) -> bool:
    """Tells whether packing is possible, and saves more than it costs."""
    if skippable is None:
        return False
    *leading, classes = options.logits_shape(heads)
    tokens, hidden = math.prod(leading), heads[0].x.shape[-1]
    if not isinstance(tokens * hidden * classes, int) or options.classes.axis_name is not None:
        return False
    if jax.sharding.get_abstract_mesh().manual_axes and options.devices != 1:
        return False
    shared = jax.tree.leaves(([head.bias for head in heads], inputs.broadcast))
    if any(math.prod(a.shape[:-1]) != 1 and not is_per_token(a) for a in shared):
        return False  # Each token would need a copy of its sequence's vector.
    is_large = classes > 2 * hidden and tokens * classes > 2**22
    return is_large or (options.chunk_size or tokens) < tokens


def _grouping(options: Options, x: Array) -> Grouping:
    """Makes as few groups as it safely can, since a single full one keeps all of them busy."""
    shape, devices, known = x.shape[:-1], options.possible_shards, options.token_shards
    groups = Grouping.of(shape, devices, options.chunk_size).groups
    if known is not None:
        groups = (*groups[: len(shape) - len(known)], *map(math.gcd, groups[-len(known) :], known))
    elif devices in groups[:-1] and len(automatic_axis_sizes(x)) < 2:
        groups = (*groups[:-1], 1)  # The batch can take the mesh's only axis.
    return Grouping(shape, groups)


def _over_groups(f: Callable[..., Array], rows: Array, *others: Array) -> Array:
    """Maps `f` over the groups. `rows` has no axis after them."""
    return functools.reduce(lambda g, _: jax.vmap(g), rows.shape[:-1], f)(rows, *others)


def _permuted(order: Array, array: Array) -> Array:
    return array.at[order].get(mode="promise_in_bounds", unique_indices=True)


def _inverse(order: Array) -> Array:
    numbers = jnp.arange(order.size, dtype=order.dtype)
    return jnp.zeros_like(order).at[order].set(numbers, unique_indices=True)


def repeat_first_row(tree: Tree, needed: Array) -> Tree:
    """Puts each group's first row after its `needed` rows, where a pass may have left zeros."""

    def fill(array: Array) -> Array:
        row = lax.broadcasted_iota(jnp.int32, array.shape, array.ndim - 2)
        return jnp.where(row < needed, array, lax.stop_gradient(array[..., :1, :]))

    return jax.tree.map(fill, tree)


class Packing(NamedTuple):
    """Each token's place among the rows of its group, and how many rows the loop must visit."""

    grouping: Grouping
    places: Array
    needed: Array

    @classmethod
    def of(
        cls, skippable: Array | None, heads: Sequence[Head], inputs: LossInputs, options: Options
    ) -> "Packing | None":
        if skippable is None or not skips_tokens(skippable, heads, inputs, options):
            return None
        grouping = _grouping(options, heads[0].x)
        skippable = grouping.split(skippable, -2)[..., 0]
        counted, skipped = (jnp.cumsum(flags, -1, jnp.int32) for flags in (~skippable, skippable))
        places = jnp.where(skippable, counted[..., -1:] + skipped, counted) - 1
        return cls(grouping, places, jnp.maximum(largest_in_batch(counted[..., -1]), 1))

    def pack(
        self, heads: Sequence[Head], inputs: LossInputs
    ) -> tuple[tuple[Head, ...], LossInputs]:
        order = _over_groups(_inverse, self.places)

        def packed(array: Array) -> Array:
            return _over_groups(_permuted, order, self.grouping.split(array, -2))

        def shared(array: Array) -> Array:
            if is_per_token(array):
                return repeat_first_row(
                    packed(jnp.broadcast_to(array, (*self.grouping.shape, 1))), self.needed
                )
            return with_rank(array.ravel(), order.ndim + 1) if array.ndim else array

        per_token, broadcast = Operands.of(heads, inputs)
        per_token = repeat_first_row(jax.tree.map(packed, per_token), self.needed)
        heads, found = Operands(per_token, jax.tree.map(shared, broadcast)).with_kernels_of(heads)
        return heads, found._replace(weights=jax.tree.map(packed, inputs.weights))

    def unpack(self, array: Array) -> Array:
        """Restores the order of the tokens. A sum over them stays as it is."""
        if not array.ndim:
            return array
        return self.grouping.merge(_over_groups(_permuted, self.places, array), -2)
