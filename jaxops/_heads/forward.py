"""The forward pass of a fused head, a chunk of tokens at a time."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.arrays import cast, summed_like, with_rank
from jaxops._core.chunks import Chunk, Grouping, walk_chunks
from jaxops._core.dispatch import Dispatched
from jaxops._core.types import Function, Tree
from jaxops._heads.backward import logits_by_blocks
from jaxops._heads.linear import Head, Products
from jaxops._heads.objective import Given, Objective, Summary
from jaxops._heads.options import Options
from jaxops._heads.plans import Plan


class Swept(NamedTuple):
    """The objective's summary, and the gradients of the losses that the plan keeps."""

    summary: Summary
    d_x: Tree = None
    d_logits: Tree = None
    d_kernel: Tree = None
    d_bias: Tree = None


def _tokens_per_chunk(plan: Plan, hidden: int, classes: int, heads: int) -> int:
    """Suggests a size that pays for reading the kernel, and for updating its gradient."""
    least = {"accumulate": 2048 // heads, "store": 1024}.get(plan, 256)
    return max(least, 2**26 // (max(classes, 2 * hidden) * heads) // 128 * 128)


def _chunk_size(
    options: Options, heads: Sequence[Head], plan: Plan, suggest: Function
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
    size = suggest(plan, hidden, classes, len(heads))
    if isinstance(tokens, int) and tokens * classes > 2**22:
        size = min(size, max(tokens // (2 * devices) // 128 * 128, 128))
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
    *,
    objective: Objective,
    options: Options,
    plan: Plan,
    wanted: tuple[Head, ...],
    differentiated: bool,
    tokens_per_chunk: Function = _tokens_per_chunk,
) -> Swept:
    """Summarizes all rows. Under "accumulate" and "store", one head has `wanted` gradients."""
    size = _chunk_size(options, heads, plan, tokens_per_chunk)
    shards = 1 if size is None else options.possible_shards
    grouping = Grouping.of(heads[0].x.shape[:-1], shards, size)
    rows = grouping.rows if size is None else size // grouping.parts
    per_token = [head.x for head in heads], given.per_token
    per_token = jax.tree.map(lambda a: grouping.split(a, -2), per_token)
    broadcast = [head.bias for head in heads], given.broadcast
    index = next((i for i, flags in enumerate(wanted) if any(flags)), 0)
    every_products = options.products(heads)
    head, wants, products = heads[index], wanted[index], every_products[index]

    def logits_of(head: Head, products: Products, wants: Head) -> Array:
        if head.kernel.dtype != products.forward and (plan == "recompute" or not any(wants)):
            return logits_by_blocks(head, products, options)
        return products.logits(head)

    def step(sums: Head, chunk: Chunk) -> tuple[Head, Swept]:
        xs, tokens = jax.tree.map(lambda a: chunk.take(a, -2), per_token)
        biases, shared = jax.tree.map(lambda a: _for_chunk(a, grouping, chunk), broadcast)
        parts, here = (
            map(Head, xs, (head.kernel for head in heads), biases),
            Given(*tokens, *shared),
        )
        raws = list(map(logits_of, parts, every_products, wanted))
        logits = objective.read(raws, here, options.classes, differentiated=differentiated)
        summary = objective.summarize(logits, here)
        if plan == "recompute":
            return sums, Swept(summary)
        d_logits = objective.pull_raw(logits, here, summary.saved, here.weights, None)[0][index]
        if plan == "store":
            return sums, Swept(summary, d_logits=cast(d_logits, products.backward))
        d_x = products.d_x(d_logits, head.kernel) if wants.x else None
        if wants.kernel:
            x = chunk.only_fresh(xs[index], -2)
            sums = sums._replace(kernel=products.add_d_kernel(sums.kernel, x, d_logits))
        if wants.bias:
            d_bias = summed_like(chunk.only_fresh(d_logits, -2), biases[index])
            sums = sums._replace(bias=sums.bias + d_bias.reshape(sums.bias.shape))
        return sums, Swept(summary, d_x)

    def start(array: Array, flag: bool) -> Array | None:
        return jnp.zeros_like(array, products.wide) if flag and plan == "accumulate" else None

    sums = Head(None, start(head.kernel, wants.kernel), start(head.bias, wants.bias))
    sums, swept = walk_chunks(step, sums, grouping.rows, rows or 1, -2)
    swept = jax.tree.map(lambda a: grouping.merge(a, -2), swept)
    return swept._replace(d_kernel=sums.kernel, d_bias=sums.bias)
