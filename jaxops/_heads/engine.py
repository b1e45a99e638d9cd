"""Runs an objective on the logits of one or more heads, with its gradient rule."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.arrays import cast, with_rank, working_dtype
from jaxops._core.autodiff import apply_rule, floats_only
from jaxops._core.dispatch import Dispatched
from jaxops._core.opaque import batched_by
from jaxops._core.sharding import unsharded_along, vary_together, visible_devices
from jaxops._heads.backward import sweep_vocabulary
from jaxops._heads.forward import Swept, sweep_tokens
from jaxops._heads.linear import Head, Products
from jaxops._heads.objective import Given, Objective, check_differentiable
from jaxops._heads.options import Options
from jaxops._heads.plans import Plan, Walk, choose_plan


def fused(
    objective: Objective, heads: tuple[Head, ...], given: Given, options: Options, summed: bool
) -> tuple[Array, Any]:
    """The losses in the shape of the tokens, or their sum, and the objective's statistics."""
    heads = tuple(
        head if head.bias is None else head._replace(bias=with_rank(head.bias, head.x.ndim))
        for head in heads
    )
    tree: Any
    leaves, tree = jax.tree.flatten((heads, given))
    losses, statistics = fused_head(
        *tree.unflatten(vary_together(leaves)), objective=objective, options=options, summed=summed
    )
    results = losses if summed else losses[..., 0], jax.tree.map(lambda s: s[..., 0], statistics)
    if options.axis_name is None:
        return results
    # Every shard has found the same. This tells `shard_map` so, without a rounding.
    first = lax.axis_index(options.axis_name) == 0
    return lax.psum(jax.tree.map(lambda r: jnp.where(first, r, 0), results), options.axis_name)


def _batch(dims: Any, *arguments: Any, summed: bool, **static: Any) -> Any:
    """A mapped axis is one more axis of tokens, so that a shared kernel gets one gradient."""
    (heads, given), (head_dims, given_dims) = arguments, dims
    if jax.tree.leaves([dim.kernel for dim in head_dims]):
        return None
    its_dims = [dim.x for dim in head_dims], given_dims.tokens, given_dims.shares
    xs, tokens, shares = jax.vmap(lambda *trees: trees, its_dims)(
        [head.x for head in heads], given.tokens, given.shares
    )

    def lifted(array: Array, dim: int | None) -> Array:
        """In the rank of the new logits, without a copy for each index of the mapped axis."""
        if dim is None:
            return with_rank(array, xs[0].ndim)
        array = jnp.moveaxis(array, dim, 0)
        return lax.expand_dims(array, range(1, 1 + xs[0].ndim - array.ndim))

    biases, columns = jax.tree.map(
        lifted,
        ([head.bias for head in heads], given.columns),
        ([dim.bias for dim in head_dims], given_dims.columns),
    )
    heads = tuple(map(Head, xs, (head.kernel for head in heads), biases))
    losses, statistics = fused_head(heads, Given(tokens, columns, shares), summed=False, **static)
    return jnp.sum(losses, tuple(range(1, losses.ndim))) if summed else losses, statistics


@batched_by(_batch)
def fused_head(
    heads: tuple[Head, ...], given: Given, *, objective: Objective, options: Options, summed: bool
) -> tuple[Array, Any]:
    wide = working_dtype(*(leaf.dtype for leaf in jax.tree.leaves(heads)))
    pairs = zip(heads, options.transposed, strict=True)
    products = tuple(Products.of(head, flag, options.precision, wide) for head, flag in pairs)
    devices = visible_devices(*jax.tree.leaves(heads))
    walk = Walk(
        objective, products, options.classes, summed, options.optimize, options.chunk_size, devices
    )
    shapes = jax.tree.map(jax.typeof, heads)

    def finish(terms: Any, shares: Any) -> Array:
        losses = objective.finish(terms, shares)
        return jnp.sum(losses) if summed else losses

    def forward(wanted: Any, heads: tuple[Head, ...], given: Given) -> tuple[Any, Any]:
        check_differentiable(wanted[1])
        plan = choose_plan(walk, shapes, *wanted)
        # If the hidden axis is split over devices, every chunk would gather it again.
        whole = tuple(
            head._replace(kernel=unsharded_along(head.kernel, int(each.transposed)))
            for head, each in zip(heads, products, strict=True)
        )
        differentiated = any(jax.tree.leaves(wanted))
        swept = sweep_tokens(
            whole, given, walk=walk, plan=plan, wanted=wanted[0], differentiated=differentiated
        )
        terms, statistics, _ = swept.summary
        needs_heads = plan != "accumulate" or statistics is not None
        kept = (whole if plan == "store" else heads) if needs_heads else None
        return (finish(terms, given.shares), statistics), (kept, given, swept)

    def backward(wanted: Any, saved: Any, cotangents: Any) -> tuple[Any, Given]:
        (heads, given, swept), (d_losses, d_statistics) = saved, cotangents
        d_terms = d_shares = None
        if d_losses is not None:
            pull = jax.vjp(finish, swept.summary.terms, given.shares)[1]
            d_terms, d_shares = floats_only(pull(d_losses))
        plan = choose_plan(walk, shapes, *wanted)
        if plan != "recompute" and not jax.tree.leaves(d_statistics):
            d_losses = walk.classes.across_shards(d_losses)
            return _from_kept(plan, products, heads, wanted[0], swept, d_losses), Given(
                None, None, d_shares
            )
        tree: Any
        flags, tree = jax.tree.flatten(wanted[1].columns)
        d_summary = jax.tree.map(walk.classes.across_shards, (d_terms, d_statistics))
        d_heads, d_columns = sweep_vocabulary(
            heads,
            given,
            swept.summary.saved,
            d_summary,
            walk=walk,
            wanted=wanted[0],
            wanted_columns=tuple(flags),
        )
        return d_heads, Given(None, tree.unflatten(d_columns), d_shares)

    return apply_rule(forward, backward, heads, given)


@Dispatched
def in_order(first: Any, then: Any) -> tuple[Any, Any]:
    """Returns its arguments. A back end may finish `first` before anything uses `then`."""
    return first, then


def _from_kept(
    plan: Plan,
    products: tuple[Products, ...],
    heads: Any,
    wanted: tuple[Head, ...],
    swept: Swept,
    cotangent: Array,
) -> tuple[Head | None, ...]:
    """The cotangent arrives before anything is rounded, so a float16 loss scale works."""

    def of_head(index: int) -> Head:
        if plan == "accumulate":
            return jax.tree.map(
                lambda d: cotangent * d, Head(swept.d_x, swept.d_kernel, swept.d_bias)
            )
        head, wants, each = heads[index], wanted[index], products[index]
        scaled = cotangent * cast(swept.d_logits, each.wide)
        d_x = each.scaled_d_x(cotangent, swept.d_logits, head.kernel) if wants.x else None
        # A kernel that was gathered is freed after `d_x`, and its gradient can take its place.
        d_x, rounded = in_order(
            jax.tree.map(lambda d: cast(d, head.x.dtype), d_x), cast(scaled, each.backward)
        )
        d_kernel = each.d_kernel(head.x, rounded, head.kernel.dtype) if wants.kernel else None
        return Head(d_x, d_kernel, scaled if wants.bias else None)

    return tuple(of_head(i) if any(wants) else None for i, wants in enumerate(wanted))
