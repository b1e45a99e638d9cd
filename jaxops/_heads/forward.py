"""The forward pass of a fused head, a chunk of tokens at a time."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.arrays import cast, summed_like, with_rank
from jaxops._core.autodiff import floats_only
from jaxops._core.chunks import Chunk, Grouping, walk_chunks
from jaxops._core.dispatch import Dispatched
from jaxops._core.types import Function
from jaxops._heads.backward import logits_by_words
from jaxops._heads.linear import Head, Products
from jaxops._heads.objective import Given, Summary
from jaxops._heads.plans import Plan, Walk


class Swept(NamedTuple):
    """The objective's summary, and the gradients of the losses that the plan keeps."""

    summary: Summary
    d_x: Any
    d_logits: Any
    d_kernel: Any = None
    d_bias: Any = None


def _tokens_per_chunk(plan: Plan, hidden: int, words: int, heads: int) -> int:
    return max(2**24 // (max(words, 2 * hidden) * heads), 256, min(hidden // 4, 1024))


def _chunk_size(walk: Walk, heads: tuple[Head, ...], plan: Plan, suggest: Function) -> int | None:
    """Over all devices. None means all tokens at once."""
    if walk.chunk_size is not None:
        return walk.chunk_size
    if plan == "store" and all(each.backward == each.wide for each in walk.products):
        return None  # The gradient then takes the place of the logits.
    tokens, hidden = math.prod(heads[0].x.shape[:-1]), heads[0].x.shape[-1]
    words = heads[0].kernel.shape[walk.products[0].word_axis]
    if not isinstance(hidden * words, int):
        return 256
    devices = walk.devices or 1
    size = suggest(plan, hidden, words, len(heads))
    if isinstance(tokens, int) and tokens * words > 2**22:
        size = min(size, max(tokens // (2 * devices) // 128 * 128, 128))
    return size * devices


def _slopes(walk: Walk, terms: Any, shares: Any) -> Any:
    """The slope of each token's loss in its terms."""
    losses, pull = jax.vjp(lambda terms: walk.objective.finish(terms, shares), terms)
    return floats_only(pull(jnp.ones_like(losses))[0])


def _for_chunk(array: Array, grouping: Grouping, chunk: Chunk) -> Array:
    """What a chunk needs of an array that broadcasts to the logits, without broadcasting it."""
    if not array.ndim:
        return array
    rows = lax.collapse(array, 0, array.ndim - 1)
    numbers = jnp.arange(rows.shape[0], dtype=jnp.int32).reshape(*array.shape[:-1], 1)
    numbers = grouping.split(jnp.broadcast_to(numbers, (*grouping.shape, 1)))
    if rows.shape[0] == 1:
        return with_rank(rows, numbers.ndim)
    return rows.at[chunk.take(numbers, -2)[..., 0]].get(mode="promise_in_bounds")


@Dispatched
def sweep_tokens(
    heads: tuple[Head, ...],
    given: Given,
    *,
    walk: Walk,
    plan: Plan,
    wanted: tuple[Head, ...],
    differentiated: bool,
    tokens_per_chunk: Function = _tokens_per_chunk,
) -> Swept:
    """Under "accumulate" and "store", exactly one head has `wanted` gradients."""
    size = _chunk_size(walk, heads, plan, tokens_per_chunk)
    grouping = Grouping.of(heads[0].x.shape[:-1], 1 if size is None else walk.possible_shards, size)
    rows = grouping.rows if size is None else size // math.prod(grouping.groups)
    per_token = jax.tree.map(
        grouping.split, ([head.x for head in heads], given.tokens, given.shares)
    )
    broadcast = ([head.bias for head in heads], given.columns)
    index = next((i for i, flags in enumerate(wanted) if any(flags)), 0)
    head, wants, products = heads[index], wanted[index], walk.products[index]

    def logits_of(head: Head, products: Products, wants: Head) -> Array:
        if head.kernel.dtype != products.forward and (plan == "recompute" or not any(wants)):
            return logits_by_words(head, products, walk)
        return products.logits(head)

    def step(sums: Head, chunk: Chunk) -> tuple[Head, Swept]:
        xs, tokens, shares = jax.tree.map(lambda a: chunk.take(a, -2), per_token)
        biases, columns = jax.tree.map(lambda a: _for_chunk(a, grouping, chunk), broadcast)
        parts = list(map(Head, xs, (head.kernel for head in heads), biases))
        logits, here = (
            tuple(map(logits_of, parts, walk.products, wanted)),
            Given(tokens, columns, None),
        )
        summary = walk.objective.summarize(logits, here, walk.classes, differentiated)
        if plan == "recompute":
            return sums, Swept(summary, None, None)
        d_terms = _slopes(walk, summary.terms, shares)
        d_logits = walk.objective.pull(logits, here, summary.saved, d_terms, None)[0][index]
        if plan == "store":
            return sums, Swept(summary, None, cast(d_logits, products.backward))
        d_x = products.d_x(d_logits, head.kernel) if wants.x else None
        if wants.kernel:
            x = chunk.only_fresh(xs[index], -2)
            sums = sums._replace(kernel=products.add_d_kernel(sums.kernel, x, d_logits))
        if wants.bias:
            d_bias = summed_like(chunk.only_fresh(d_logits, -2), biases[index])
            sums = sums._replace(bias=sums.bias + d_bias.reshape(sums.bias.shape))
        return sums, Swept(summary, d_x, None)

    def start(array: Array, flag: bool) -> Array | None:
        return jnp.zeros_like(array, products.wide) if flag and plan == "accumulate" else None

    sums = Head(None, start(head.kernel, wants.kernel), start(head.bias, wants.bias))
    sums, swept = walk_chunks(step, sums, grouping.rows, rows or 1, -2)
    return jax.tree.map(grouping.merge, swept)._replace(d_kernel=sums.kernel, d_bias=sums.bias)
