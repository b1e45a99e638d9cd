"""The forward pass of a fused head, a chunk of tokens at a time."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._base.arrays import cast, in_float16, resized, summed_like, with_rank
from jaxops._base.chunks import Chunk, Grouping, scan_chunks
from jaxops._base.opaque import Dispatched, in_order
from jaxops._base.types import Tree
from jaxops._heads.backward import logits_by_blocks
from jaxops._heads.linear import Head, LogitGradient, Products, add_corrections, with_bias
from jaxops._heads.objective import LossInputs, Objective, Operands, Summary
from jaxops._heads.options import Options
from jaxops._heads.plans import DEFAULT_TUNING, Plan, Tuning, gradient_dtype
from jaxops._math.logits import Logits


class ForwardResults(NamedTuple):
    """The per-token results of the loss, and the gradients that the plan keeps."""

    summary: Summary
    d_heads: Tree = None
    d_logits: Tree = None


def _for_chunk(array: Array, grouping: Grouping, chunk: Chunk) -> Array:
    """Slices an array that broadcasts to the logits, without expanding it first."""
    if not array.ndim:
        return array
    rows = lax.collapse(array, 0, array.ndim - 1)
    numbers = jnp.arange(rows.shape[0], dtype=jnp.int32).reshape(*array.shape[:-1], 1)
    numbers = grouping.split(jnp.broadcast_to(numbers, (*grouping.shape, 1)), -2)
    if rows.shape[0] == 1:
        return with_rank(rows, numbers.ndim)
    return rows.at[chunk.take(numbers, -2)[..., 0]].get(mode="promise_in_bounds")


def _stored(body: Array, dtype: np.dtype) -> LogitGradient:
    if dtype != np.float16:
        return LogitGradient(cast(body, dtype))
    body, factor = in_float16(body)
    return LogitGradient(body, jnp.broadcast_to(factor, (*body.shape[:-1], 1)))


def _zero_sums(head: Head, products: Products, wants: Head) -> Head:
    pairs = zip(head[1:], wants[1:], strict=True)
    return Head(None, *(jnp.zeros_like(a, products.wide) if flag else None for a, flag in pairs))


def _accumulated(
    chunk: Chunk, gradient: LogitGradient, head: Head, products: Products, wants: Head, sums: Head
) -> tuple[Array | None, Head]:
    """Returns a chunk's gradient of `x`, and adds the other two to their sums."""
    d_x = gradient.scaled(products.d_x(gradient.body, head.kernel)) if wants.x else None
    if wants.kernel:
        x = chunk.zero_overlap(gradient.scaled(head.x), -2)
        sums = sums._replace(kernel=products.add_d_kernel(sums.kernel, x, gradient.body))
    if wants.bias:
        d_bias = summed_like(chunk.zero_overlap(gradient.scaled(gradient.body), -2), head.bias)
        sums = sums._replace(bias=sums.bias + d_bias.reshape(sums.bias.shape))
    return d_x, sums


@Dispatched
def head_forward(
    heads: tuple[Head, ...],
    inputs: LossInputs,
    needed: Array | None,
    *,
    objective: Objective,
    options: Options,
    plan: Plan,
    wanted: tuple[Head, ...],
    needs_masked: bool,
    tuning: Tuning = DEFAULT_TUNING,
) -> ForwardResults:
    """Computes the loss of every token, and the gradients that the plan keeps as residuals.

    `wanted` flags the operands that are being differentiated. `needed` counts the rows of packed
    tokens to visit. A masked token's loss may be left out, unless `needs_masked` is set.
    """
    *tokens, classes = shape = options.logits_shape(heads)
    hidden = heads[0].x.shape[-1]
    every_products, width = options.products(heads), classes + options.padding
    dtype = None if plan == "recompute" else gradient_dtype(options, heads, wanted)
    sums_kernel = any(wants.kernel for wants in wanted[: options.outputs])
    size: int | None = tuning.chunk_size(options, plan, shape, hidden, sums_kernel)
    if plan == "store" and dtype == every_products[0].wide and options.chunk_size is None:
        size = None  # All at once, since the gradient takes the place of the logits.
    if needed is None:
        grouping = Grouping.of(shape[:-1], 1 if size is None else options.possible_shards, size)
    else:
        grouping = Grouping(shape[:-1], (*tokens[:-1], 1))
    rows = grouping.rows if size is None else size // grouping.parts
    stop = tuning.early_stop(needed, shape[:-1], options)
    operands = Operands.of(heads, inputs)
    per_token = jax.tree.map(lambda a: grouping.split(a, -2), operands.per_token)
    output = next((options.output_of(i) for i, wants in enumerate(wanted) if any(wants)), 0)
    # The label's part is added by index. That takes passes over `x`, and communicates on a mesh.
    is_alone = options.devices in (None, 1) and options.classes.axis_name is None
    is_narrow = isinstance(hidden * classes, int) and classes > 4 * hidden
    is_factored = plan == "accumulate" and is_alone and is_narrow and dtype != np.float16

    def product_of(head: Head, products: Products, wants: Head) -> Array:
        converts = head.kernel.dtype != products.forward and (plan == "recompute" or not any(wants))
        if converts or options.gathers_by_blocks:
            return logits_by_blocks(head._replace(bias=None), products, options)
        return products.logits(head._replace(bias=None))

    def step(sums: Tree, chunk: Chunk) -> tuple[Tree, ForwardResults]:
        parts, here = Operands(
            jax.tree.map(lambda a: chunk.take(a, -2), per_token),
            jax.tree.map(lambda a: _for_chunk(a, grouping, chunk), operands.broadcast),
        ).with_kernels_of(heads)
        unbiased = options.joined(list(map(product_of, parts, every_products, wanted)))

        def read(after: Array | None = None) -> list[Logits]:
            its = unbiased if after is None else in_order(after, unbiased)[1]
            raws = map(with_bias, its, (part.bias for part in parts))
            return objective.read([resized(z, classes, -1) for z in raws], here, options.classes)

        if dtype is None:
            return sums, ForwardResults(objective.summarize(read(), here))
        if tuning.fuses_gradient and objective.has_fused_gradient:
            form = dtype if is_factored else None
            summary, gradient = objective.fused_value_and_grad(
                read, here, form, width, needs_masked
            )
        else:
            summary = objective.summarize(logits := read(), here)
            d_raws, _ = objective.vjp_to_logits(logits, here, summary.residuals, here.weights, None)
            gradient = LogitGradient(d_raws[output])
        gradient = gradient._replace(body=resized(gradient.body, width, -1))
        summary = summary if summary.statistics else Summary(summary.terms)
        if plan == "store":
            return sums, ForwardResults(summary, None, _stored(gradient.body, dtype))
        pull = functools.partial(_accumulated, chunk, gradient)
        d_xs, sums = zip(*map(pull, parts, every_products, wanted, sums), strict=True)
        return sums, ForwardResults(summary, d_xs, gradient.at_label)

    sums = tuple(map(_zero_sums, heads, every_products, wanted)) if plan == "accumulate" else None
    needed, rows = (stop.needed, min(rows, stop.size)) if stop else (None, rows)
    sums, results = scan_chunks(step, sums, grouping.rows, rows or 1, -2, needed)
    results = jax.tree.map(lambda a: grouping.merge(a, -2), results)
    if sums is None:
        return results
    d_heads = tuple(d._replace(x=d_x) for d, d_x in zip(sums, results.d_heads, strict=True))
    if (at_label := results.d_logits) is not None:
        add = functools.partial(
            add_corrections, inputs.labels, at_label, objective.rank_one(inputs)
        )
        d_heads = tuple(map(add, d_heads, heads, every_products))
    return ForwardResults(results.summary, d_heads)
