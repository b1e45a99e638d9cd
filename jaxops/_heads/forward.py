"""The forward pass of a fused head, a chunk of tokens at a time."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._base.arrays import cast, summed_like, with_rank
from jaxops._base.chunks import Chunk, Grouping, walk_chunks
from jaxops._base.opaque import Dispatched
from jaxops._base.types import Function, Tree
from jaxops._heads.backward import logits_by_blocks
from jaxops._heads.linear import Head, Products, first_classes
from jaxops._heads.objective import Given, Objective, Summary
from jaxops._heads.options import Options
from jaxops._heads.packing import rows_per_step
from jaxops._heads.plans import Plan, stored_classes, stored_dtype


class ForwardResults(NamedTuple):
    """The objective's summary, and the gradients of the losses that the plan keeps."""

    summary: Summary
    d_heads: Tree = None
    d_logits: Array | None = None


def _tokens_per_chunk(plan: Plan, hidden: int, classes: int, heads: int) -> int:
    """Suggests a size that pays for reading the kernel, and for updating its gradient."""
    least = {"accumulate": 2048 // heads, "store": 1024}.get(plan, 256)
    return max(least, 2**26 // (max(classes, 2 * hidden) * heads) // 128 * 128)


def _chunk_size(
    options: Options, heads: Sequence[Head], wanted: Sequence[Head], plan: Plan, suggest: Function
) -> int | None:
    """Returns how many tokens a chunk has over all devices, or None for all at once."""
    if options.chunk_size is not None:
        return options.chunk_size
    if plan == "store" and all(each.backward == each.wide for each in options.products(heads)):
        return None  # The gradient then takes the place of the logits.
    *leading, classes = options.logits_shape(heads)
    tokens, hidden, devices = math.prod(leading), heads[0].x.shape[-1], options.devices or 1
    if not isinstance(hidden * classes, int):
        return 256
    size = suggest(plan, hidden, classes, options.outputs)
    if isinstance(tokens, int) and tokens * classes > 2**22:
        size = min(size, max(tokens // (2 * devices) // 128 * 128, 128))
        if plan == "accumulate" and not any(wants.kernel for wants in wanted[: options.outputs]):
            size = min(size, max(tokens // (8 * devices) // 128 * 128, 256))  # No sum to pay for.
    return size * devices


def _for_chunk(array: Array, grouping: Grouping, chunk: Chunk) -> Array:
    """Takes what a chunk needs of an array that broadcasts to the logits, without a broadcast."""
    if not array.ndim:
        return array
    rows = lax.collapse(array, 0, array.ndim - 1)
    numbers = jnp.arange(rows.shape[0], dtype=jnp.int32).reshape(*array.shape[:-1], 1)
    numbers = grouping.split(jnp.broadcast_to(numbers, (*grouping.shape, 1)), -2)
    if rows.shape[0] == 1:
        return with_rank(rows, numbers.ndim)
    return rows.at[chunk.take(numbers, -2)[..., 0]].get(mode="promise_in_bounds")


@Dispatched
def sweep_tokens(
    heads: tuple[Head, ...],
    given: Given,
    needed: Array | None,
    *,
    objective: Objective,
    options: Options,
    plan: Plan,
    wanted: tuple[Head, ...],
    tokens_per_chunk: Function = _tokens_per_chunk,
    least_tokens: int | None = None,
    pads: bool = False,
) -> ForwardResults:
    """Summarizes all rows. Under "accumulate" and "store", one output has `wanted` gradients.

    Packed tokens come with the `needed` rows. With `least_tokens`, the walk stops there. With
    `pads`, the kernels are padded to the width of the stored rows, once and not in every chunk.
    """
    size = _chunk_size(options, heads, wanted, plan, tokens_per_chunk)
    shape = heads[0].x.shape[:-1]
    if needed is None:
        grouping = Grouping.of(shape, 1 if size is None else options.possible_shards, size)
    else:
        grouping = Grouping(shape, (*shape[:-1], 1))
    rows = grouping.rows if size is None else size // grouping.parts
    if least_tokens is None:
        needed = None  # The plain form walks every row.
    elif needed is not None:
        rows = min(rows, rows_per_step(shape, least_tokens, options))
    every_products, classes = options.products(heads), options.logits_shape(heads)[-1]
    width = stored_classes(options, heads, wanted) if plan == "store" else classes
    if pads:
        heads = tuple(
            each.padded(head, width) for each, head in zip(every_products, heads, strict=True)
        )
    per_token = [head.x for head in heads], given.per_token
    per_token = jax.tree.map(lambda a: grouping.split(a, -2), per_token)
    broadcast = [head.bias for head in heads], given.broadcast
    output = next((options.output_of(i) for i, wants in enumerate(wanted) if any(wants)), 0)

    def logits_of(head: Head, products: Products, wants: Head) -> Array:
        converts = head.kernel.dtype != products.forward and (plan == "recompute" or not any(wants))
        if converts or options.gathers_by_blocks:
            return first_classes(logits_by_blocks(head, products, options), classes, -1)
        return first_classes(products.logits(head), classes, -1)

    def pull_head(
        chunk: Chunk, d_logits: Array, head: Head, products: Products, wants: Head, sums: Head
    ) -> tuple[Array | None, Head]:
        d_x = products.d_x(d_logits, head.kernel) if wants.x else None
        if wants.kernel:
            x = chunk.zero_overlap(head.x, -2)
            sums = sums._replace(kernel=products.add_d_kernel(sums.kernel, x, d_logits))
        if wants.bias:
            d_bias = summed_like(chunk.zero_overlap(d_logits, -2), head.bias)
            sums = sums._replace(bias=sums.bias + d_bias.reshape(sums.bias.shape))
        return d_x, sums

    def step(sums: Tree, chunk: Chunk) -> tuple[Tree, ForwardResults]:
        xs, tokens = jax.tree.map(lambda a: chunk.take(a, -2), per_token)
        biases, shared = jax.tree.map(lambda a: _for_chunk(a, grouping, chunk), broadcast)
        parts = list(map(Head, xs, (head.kernel for head in heads), biases))
        here = Given(*tokens, *shared)
        raws = options.joined(list(map(logits_of, parts, every_products, wanted)))
        logits = objective.read(raws, here, options.classes)
        summary = objective.summarize(logits, here)
        if plan == "recompute":
            return sums, ForwardResults(summary)
        d_logits = objective.pull_raw(logits, here, summary.saved, here.weights, None)[0][output]
        if plan == "store":
            rounded = cast(d_logits, stored_dtype(options, heads, wanted))
            return sums, ForwardResults(summary, None, first_classes(rounded, width, -1))
        pull = functools.partial(pull_head, chunk, d_logits)
        d_xs, sums = zip(*map(pull, parts, every_products, wanted, sums), strict=True)
        return sums, ForwardResults(summary, d_xs)

    def zeros(head: Head, products: Products, wants: Head) -> Head:
        pairs = zip(head[1:], wants[1:], strict=True)
        return Head(
            None, *(jnp.zeros_like(a, products.wide) if flag else None for a, flag in pairs)
        )

    sums = tuple(map(zeros, heads, every_products, wanted)) if plan == "accumulate" else None
    sums, results = walk_chunks(step, sums, grouping.rows, rows or 1, -2, needed)
    results = jax.tree.map(lambda a: grouping.merge(a, -2), results)
    if sums is None:
        return results
    pairs = zip(sums, results.d_heads, strict=True)
    return results._replace(d_heads=tuple(d._replace(x=d_x) for d, d_x in pairs))
