"""Runs an objective on the logits of one or more heads, with its gradient rule."""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._base.arrays import cast, mapped_axis_first, with_rank
from jaxops._base.autodiff import apply_rule
from jaxops._base.compiling import logger
from jaxops._base.opaque import batched_by
from jaxops._base.settings import is_plain
from jaxops._base.sharding import unsharded_along, vary_together, visible_devices
from jaxops._base.trees import any_leaf, flatten
from jaxops._base.types import Tree
from jaxops._heads.backward import sweep_classes
from jaxops._heads.forward import sweep_tokens
from jaxops._heads.linear import Head, Products
from jaxops._heads.objective import Given, Objective
from jaxops._heads.options import Options
from jaxops._heads.packing import Packing, repeat_first_row
from jaxops._heads.plans import choose_plan
from jaxops._heads.stored import multiply_out


def fused(
    objective: Objective,
    heads: tuple[Head, ...],
    given: Given,
    options: Options,
    skippable: Array | None = None,
) -> tuple[Array, Tree]:
    """Returns each token's loss, or their sum, and the objective's statistics.

    A `skippable` token has weights of 0 that need no gradient. Its statistics are arbitrary.
    """
    heads = tuple(
        head if head.bias is None else head._replace(bias=with_rank(head.bias, head.x.ndim))
        for head in heads
    )
    leaves, tree = flatten((heads, given, skippable))
    devices, (weight, *_) = visible_devices(*jax.tree.leaves(heads)), jax.tree.leaves(given.weights)
    options = options._replace(devices=devices, one_loss_per_token=weight.shape[-1] == 1)
    results = fused_head(
        *tree.unflatten(vary_together(leaves)), objective=objective, options=options
    )
    if (axis_name := options.classes.axis_name) is None:
        return results
    # Every shard has found the same. This tells `shard_map` so, without a rounding.
    first = lax.axis_index(axis_name) == 0
    return lax.psum(jax.tree.map(lambda r: jnp.where(first, r, 0), results), axis_name)


def _prepared(head: Head, products: Products, options: Options) -> Head:
    """Does to the kernel, once, what every chunk of tokens would otherwise do again."""
    if options.gathers_by_blocks:
        return head
    kernel = head.kernel if options.optimize == "memory" else cast(head.kernel, products.operand)
    return head._replace(kernel=unsharded_along(kernel, int(products.transposed)))


def _batch(
    dims: Tree,
    heads: tuple[Head, ...],
    given: Given,
    skippable: Array | None,
    *,
    objective: Objective,
    options: Options,
) -> tuple[Array, Tree] | None:
    """Makes a mapped axis one more axis of tokens, so that a shared kernel gets one gradient."""
    head_dims, given_dims, skippable_dim = dims
    if jax.tree.leaves([dim.kernel for dim in head_dims]):
        return None
    xs, per_token, skippable = jax.vmap(
        lambda *trees: trees, ([d.x for d in head_dims], given_dims.per_token, skippable_dim)
    )([head.x for head in heads], given.per_token, skippable)

    def lifted(array: Array, dim: int | None) -> Array:
        rank = xs[0].ndim
        return with_rank(array, rank) if dim is None else mapped_axis_first(array, dim, rank)

    biases, broadcast = jax.tree.map(
        lifted,
        ([head.bias for head in heads], given.broadcast),
        ([dim.bias for dim in head_dims], given_dims.broadcast),
    )
    heads = tuple(map(Head, xs, (head.kernel for head in heads), biases))
    each = options._replace(summed=False, devices=visible_devices(*jax.tree.leaves(heads)))
    losses, statistics = fused_head(
        heads, Given(*per_token, *broadcast), skippable, objective=objective, options=each
    )
    return jnp.sum(losses, tuple(range(1, losses.ndim))) if options.summed else losses, statistics


@batched_by(_batch)
def fused_head(
    heads: tuple[Head, ...],
    given: Given,
    skippable: Array | None,
    *,
    objective: Objective,
    options: Options,
) -> tuple[Array, Tree]:
    if is_plain():
        raws = options.joined(list(map(Products.logits, options.products(heads), heads)))
        summary = objective.summarize(objective.read(raws, given, options.classes), given)
        return _weighed(given.weights, summary.terms, options), summary.statistics
    label = f"{type(objective).__name__} on logits of shape {options.logits_shape(heads)}"
    if (packing := Packing.of(skippable, heads, given, options)) is None:
        return _with_rule(heads, given, None, objective, options, label)
    logger.debug("%s skips the tokens that do not count.", label)
    results = _with_rule(*packing.pack(heads, given), packing.needed, objective, options, label)
    return jax.tree.map(packing.unpack, results)


def _weighed(weights: Tree, terms: Tree, options: Options) -> Array:
    losses = Given(weights).weigh(terms)
    return jnp.sum(losses) if options.summed else losses


def _with_rule(
    heads: tuple[Head, ...],
    given: Given,
    needed: Array | None,
    objective: Objective,
    options: Options,
    label: str,
) -> tuple[Array, Tree]:
    shapes, products = jax.tree.map(jax.typeof, heads), options.products(heads)
    kernel_dtypes = tuple(head.kernel.dtype for head in heads)
    static = {"objective": objective, "options": options}
    weigh = functools.partial(_weighed, options=options)

    def forward(
        wanted: Tree, heads: tuple[Head, ...], given: Given, needed: Array | None
    ) -> tuple[Tree, Tree]:
        wanted[1].check_wanted()
        plan, reason = choose_plan(options, shapes, wanted[0], wanted[1], needed is not None)
        if any_leaf(wanted):
            logger.debug("The gradient of %s takes the plan %r, because %s.", label, plan, reason)
        else:
            logger.debug("The value of %s needs no plan: it walks the tokens once.", label)
        whole = tuple(_prepared(*pair, options) for pair in zip(heads, products, strict=True))
        found = sweep_tokens(whole, given, needed, **static, plan=plan, wanted=wanted[0])
        if needed is not None:
            found = found._replace(
                summary=found.summary._replace(saved=repeat_first_row(found.summary.saved, needed))
            )
        terms, _, statistics = found.summary
        needs_heads = plan != "accumulate" or statistics is not None
        kept = (whole if plan == "store" else heads) if needs_heads else None
        return (weigh(given.weights, terms), statistics), (kept, given, needed, found)

    def backward(wanted: Tree, saved: Tree, cotangents: Tree) -> tuple[Tree, Given, None]:
        (heads, given, needed, found), (d_losses, d_statistics) = saved, cotangents
        d_weights = d_terms = None
        if d_losses is not None:
            d_weights, d_terms = jax.vjp(weigh, given.weights, found.summary.terms)[1](d_losses)
        plan, _ = choose_plan(options, shapes, wanted[0], wanted[1], needed is not None)
        if plan != "recompute" and not jax.tree.leaves(d_statistics):
            d_losses = options.classes.across_shards(d_losses)
            if plan == "accumulate":  # It scales before it rounds, for float16's sake.
                return jax.tree.map(lambda d: d_losses * d, found.d_heads), Given(d_weights), None
            pull = functools.partial(multiply_out, found.d_logits, d_losses, options=options)
            d_heads = tuple(
                pull(head, needed, products=each, wants=wants, dtype=dtype) if any(wants) else None
                for head, each, wants, dtype in zip(
                    heads, products, wanted[0], kernel_dtypes, strict=True
                )
            )
            return d_heads, Given(d_weights), None
        flags, tree = flatten(wanted[1].broadcast)
        d_summary = jax.tree.map(options.classes.across_shards, (d_terms, d_statistics))
        d_heads, d_leaves = sweep_classes(
            heads,
            given,
            found.summary.saved,
            d_summary,
            needed,
            **static,
            wanted=wanted[0],
            wanted_broadcast=tuple(flags),
            kernel_dtypes=kernel_dtypes,
        )
        return d_heads, Given(d_weights, None, *tree.unflatten(d_leaves)), None

    return apply_rule(forward, backward, heads, given, needed)
