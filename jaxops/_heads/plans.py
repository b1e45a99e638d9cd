"""Chooses how a head gets its gradients.

| plan | the forward pass keeps | the backward pass | products |
| --- | --- | --- | --- |
| accumulate | the gradients of `x` and kernel, summed chunk by chunk | scales them | 3 |
| store | the logits' gradient, in bfloat16 where that is allowed | multiplies it out | 3 |
| recompute | a few numbers per token | makes the logits again, by words | 4 |

What is kept has a type, so the choice is made while tracing, before the platform is known.
"""

import math
from typing import Literal, NamedTuple

import jax

from jaxops._heads.linear import Head, Products
from jaxops._heads.objective import Given, Objective
from jaxops._math.classes import Classes

Plan = Literal["accumulate", "store", "recompute"]
_MOST_STORED_BYTES = 2**32  # Per device.


class Walk(NamedTuple):
    """All that is static about a call. `devices` is None if no mesh tells."""

    objective: Objective
    products: tuple[Products, ...]
    classes: Classes
    summed: bool
    optimize: str | None
    chunk_size: int | None
    devices: int | None

    @property
    def possible_shards(self) -> int:
        return self.devices or jax.device_count()


def choose_plan(
    walk: Walk, heads: tuple[Head, ...], wanted: tuple[Head, ...], given: Given
) -> Plan:
    """`wanted` and `given` tell which gradients are asked for."""
    live = [i for i, head in enumerate(wanted) if any(head)]
    if len(live) != 1 or any(jax.tree.leaves(given.columns)):
        return "recompute"
    head, wants, products = heads[live[0]], wanted[live[0]], walk.products[live[0]]
    if wants.bias and math.prod(head.bias.shape[:-1]) != 1:  # A bias for each sequence.
        return "recompute"
    copies_kernel = head.kernel.dtype != products.backward
    tokens, hidden = math.prod(head.x.shape[:-1]), head.x.shape[-1]
    words = head.kernel.shape[products.word_axis]
    is_static = all(isinstance(size, int) for size in (tokens, hidden, words))
    if is_static and walk.optimize != "memory" and walk.chunk_size is None:
        # Chunks need room for parts of `x` and of the kernel, and a float32 gradient of all `x`.
        few_logits = words <= 4 * hidden and tokens * words <= 2**25
        if few_logits or (words <= 2 * hidden and head.x.dtype != products.wide):
            return "store"
    if not (wants.kernel or copies_kernel) and (walk.summed or not wants.bias):
        return "accumulate"
    if walk.optimize == "memory":
        return "recompute"
    if not is_static:
        return "accumulate" if walk.summed else "recompute"
    speed, rounds = walk.optimize == "speed", products.backward != products.wide
    stored_bytes = tokens * words * products.backward.itemsize // (walk.devices or 1)
    # Unrounded, the logits' gradient is worth storing only while it is smaller than the kernel.
    small = (rounds or tokens < hidden) and stored_bytes <= _MOST_STORED_BYTES
    may_store = (walk.chunk_size or tokens) >= tokens and (speed or (small and not copies_kernel))
    # A narrow kernel's gradient is summed in an array of twice its size, which each chunk reads.
    enough = min(max(8192, 4 * hidden), 16 * hidden)
    many_tokens = tokens >= (hidden if head.kernel.dtype == products.wide else enough)
    # On a mesh, accumulating adds up the kernel's gradient across devices once per chunk.
    if may_store and not (walk.summed and many_tokens and walk.devices in (None, 1)):
        return "store"
    return "accumulate" if walk.summed and (many_tokens or speed) else "recompute"
