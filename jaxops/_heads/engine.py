"""Runs a loss on the logits of one or more heads, and defines its VJP."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._base.arrays import cast, mapped_axis_first, with_rank
from jaxops._base.autodiff import apply_rule
from jaxops._base.compiling import logger
from jaxops._base.opaque import Platform, batched_by, in_order
from jaxops._base.settings import is_plain
from jaxops._base.sharding import unsharded_along, vary_together, varying_axes, visible_devices
from jaxops._base.trees import any_leaf, flatten
from jaxops._base.types import Shape, Tree
from jaxops._heads.backward import backward_from_stored, backward_recomputing
from jaxops._heads.forward import head_forward
from jaxops._heads.linear import Head, Products
from jaxops._heads.objective import LossInputs, Objective, Operands
from jaxops._heads.options import Options
from jaxops._heads.packing import Packing, repeat_first_row, skips_tokens
from jaxops._heads.plans import TUNINGS, Plan, Tuning, choose_plan, likely_tuning, padding_for


def use_tuning(platform: Platform, tuning: Tuning) -> None:
    """Makes the passes run with this tuning on a platform."""
    TUNINGS[platform] = tuning
    for step in (head_forward, backward_from_stored, backward_recomputing):
        step.variant(platform)(functools.partial(step.reference, tuning=tuning))


def fused(
    objective: Objective,
    heads: tuple[Head, ...],
    inputs: LossInputs,
    options: Options,
    skippable: Array | None,
) -> tuple[Array, Tree]:
    """Returns each token's loss, or their sum, and the objective's statistics.

    A `skippable` token has weights of 0 that need no gradient. Its statistics are arbitrary.
    """
    heads = tuple(
        head if head.bias is None else head._replace(bias=with_rank(head.bias, head.x.ndim))
        for head in heads
    )
    leaves, tree = flatten((heads, inputs, skippable))
    devices, (weight, *_) = (
        visible_devices(*jax.tree.leaves(heads)),
        jax.tree.leaves(inputs.weights),
    )
    options = options._replace(devices=devices, one_loss_per_token=weight.shape[-1] == 1)
    options = options._replace(rounds_float16=likely_tuning().rounds_float16)
    run = functools.partial(fused_head, *tree.unflatten(vary_together(leaves)), objective=objective)
    if (axis_name := options.classes.axis_name) is None:
        return run(options=options)
    first = lax.axis_index(axis_name) == 0
    results = run(options=options._replace(tracks_shards=bool(varying_axes(first))))
    # Every shard has found the same. This tells `shard_map` so, without a rounding.
    return lax.psum(jax.tree.map(lambda r: jnp.where(first, r, 0), results), axis_name)


def describe_head(
    heads: tuple[Head, ...],
    inputs: LossInputs,
    skippable: Array | None,
    *,
    options: Options,
    **_: object,
) -> tuple[Shape, str]:
    """Returns the logits' shape for a call of `fused_head`, and how it would find its gradient."""
    skips = skips_tokens(skippable, heads, inputs, options)
    wanted = [Head(i == 0, i == 0, False) for i in range(len(heads))]
    plan, reason = choose_plan(options, heads, wanted, LossInputs(), skips)
    way = f"Its gradient takes the plan {plan!r}, because {reason}"
    if skippable is None:
        ending = "; with `ignore_index` or a boolean mask it could skip tokens."
    else:
        skipping = "skips the" if skips else "is too small or too split to skip"
        ending = f", and it {skipping} ignored tokens."
    return options.logits_shape(heads), way + ending


def _prepared(head: Head, products: Products, options: Options) -> Head:
    """Casts, gathers and pads the kernel once, so that the loop over the chunks need not."""
    if options.gathers_by_blocks:
        return head
    kernel = head.kernel if options.optimize == "memory" else cast(head.kernel, products.operand)
    head = head._replace(kernel=unsharded_along(kernel, int(products.transposed)))
    return products.resized(head, kernel.shape[products.class_axis] + options.padding)


def _batch(
    dims: Tree,
    heads: tuple[Head, ...],
    inputs: LossInputs,
    skippable: Array | None,
    *,
    objective: Objective,
    options: Options,
) -> tuple[Array, Tree] | None:
    """Makes a mapped axis one more axis of tokens, so that a shared kernel gets one gradient."""
    head_dims, inputs_dims, skippable_dim = dims
    if jax.tree.leaves([dim.kernel for dim in head_dims]):
        return None
    operands, its = Operands.of(heads, inputs), Operands.of(head_dims, inputs_dims)
    # The last argument gives the size, if nothing else is mapped.
    all_mapped = jax.vmap(lambda *trees: trees[:2], (its.per_token, skippable_dim, its.broadcast))
    per_token, skippable = all_mapped(operands.per_token, skippable, operands.broadcast)
    rank = jax.tree.leaves(per_token)[0].ndim

    def lifted(array: Array, dim: int | None) -> Array:
        return with_rank(array, rank) if dim is None else mapped_axis_first(array, dim, rank)

    broadcast = jax.tree.map(lifted, operands.broadcast, its.broadcast)
    heads, inputs = Operands(per_token, broadcast).with_kernels_of(heads)
    each = options._replace(summed=False, devices=visible_devices(*jax.tree.leaves(heads)))
    losses, statistics = fused_head(heads, inputs, skippable, objective=objective, options=each)
    return jnp.sum(losses, tuple(range(1, losses.ndim))) if options.summed else losses, statistics


@batched_by(_batch)
def fused_head(
    heads: tuple[Head, ...],
    inputs: LossInputs,
    skippable: Array | None,
    *,
    objective: Objective,
    options: Options,
) -> tuple[Array, Tree]:
    if is_plain():
        raws = options.joined(list(map(Products.logits, options.products(heads), heads)))
        summary = objective.summarize(objective.read(raws, inputs, options.classes), inputs)
        return _weighed(inputs.weights, summary.terms, options), summary.statistics
    label = f"{type(objective).__name__} on logits of shape {options.logits_shape(heads)}"
    if (packing := Packing.of(skippable, heads, inputs, options)) is None:
        return _with_rule(heads, inputs, None, objective, options, label)
    logger.debug("%s skips the tokens that do not count.", label)
    results = _with_rule(*packing.pack(heads, inputs), packing.needed, objective, options, label)
    return jax.tree.map(packing.unpack, results)


def _weighed(weights: Tree, terms: Tree, options: Options) -> Array:
    losses = LossInputs(weights).weigh(terms)
    return jnp.sum(losses) if options.summed else losses


def _rounded_early(d_head: Head, dtype: np.dtype) -> Head:
    """Rounds the kernel's gradient now, or its wide sum would outlive the layers' backward pass."""
    if d_head.x is None or d_head.kernel is None or d_head.kernel.dtype == dtype:
        return d_head
    d_kernel, d_x = in_order(cast(d_head.kernel, dtype), d_head.x)
    return d_head._replace(x=d_x, kernel=d_kernel)


def _with_rule(
    heads: tuple[Head, ...],
    inputs: LossInputs,
    needed: Array | None,
    objective: Objective,
    options: Options,
    label: str,
) -> tuple[Array, Tree]:
    shapes, products = jax.tree.map(jax.typeof, heads), options.products(heads)
    kernel_dtypes = tuple(head.kernel.dtype for head in heads)
    weigh = functools.partial(_weighed, options=options)

    def plan_for(wanted: Tree) -> tuple[Plan, str]:
        return choose_plan(options, shapes, wanted[0], wanted[1], needed is not None)

    def unpadded(heads: Tree) -> tuple[Head, ...]:
        classes = options.logits_shape(shapes)[-1]
        return tuple(
            each.resized(head, classes) for each, head in zip(products, heads, strict=True)
        )

    def forward(
        wanted: Tree, heads: tuple[Head, ...], inputs: LossInputs, needed: Array | None
    ) -> tuple[Tree, Tree]:
        wanted[1].check_wanted()
        if any_leaf(wanted) and not options.tracks_shards:
            raise ValueError(
                "A head with `axis_name` has no gradient under `pmap` or `check_vma=False`, where "
                "JAX may count it once per device. Use `shard_map` with `check_vma=True`, or call "
                "the head outside, with a sharded kernel and no `axis_name`."
            )
        plan, reason = plan_for(wanted)
        if any_leaf(wanted):
            logger.debug("The gradient of %s takes the plan %r, because %s.", label, plan, reason)
        else:
            logger.debug("The value of %s needs no plan: it passes over the tokens once.", label)
        padded = options._replace(padding=padding_for(plan, options, shapes, wanted[0]))
        whole = tuple(_prepared(*pair, padded) for pair in zip(heads, products, strict=True))
        asked = {"plan": plan, "wanted": wanted[0], "needs_masked": any_leaf(wanted[1].weights)}
        found = head_forward(whole, inputs, needed, objective=objective, options=padded, **asked)
        terms, residuals, statistics = found.summary
        residuals = residuals if needed is None else repeat_first_row(residuals, needed)
        needs_heads = plan != "accumulate" or statistics is not None
        kept = (whole if plan == "store" else heads) if needs_heads else None
        results = weigh(inputs.weights, terms), statistics
        return results, (kept, inputs, needed, terms, residuals, found.d_heads, found.d_logits)

    def backward(wanted: Tree, kept: Tree, cotangents: Tree) -> tuple[Tree, LossInputs, None]:
        heads, inputs, needed, terms, residuals, d_heads, d_logits = kept
        (d_losses, d_statistics), d_weights, d_terms = cotangents, None, None
        if d_losses is not None:
            d_weights, d_terms = jax.vjp(weigh, inputs.weights, terms)[1](d_losses)
        if plan_for(wanted)[0] != "recompute" and not jax.tree.leaves(d_statistics):
            d_losses = options.classes.across_shards(d_losses)
            if d_logits is None:  # It scales before it rounds, for float16's sake.
                d_heads = jax.tree.map(lambda d: d_losses * d, d_heads)
                d_heads = tuple(map(_rounded_early, d_heads, kernel_dtypes))
            else:
                pull = functools.partial(
                    backward_from_stored, d_logits.times(d_losses), options=options
                )
                every = zip(heads, products, wanted[0], kernel_dtypes, strict=True)
                d_heads = (pull(h, needed, products=p, wants=w, dtype=d) for h, p, w, d in every)
            return unpadded(d_heads), LossInputs(d_weights), None
        flags, tree = flatten(wanted[1].broadcast)
        d_summary = jax.tree.map(options.classes.across_shards, (d_terms, d_statistics))
        d_heads, d_leaves = backward_recomputing(
            unpadded(heads),
            inputs,
            residuals,
            d_summary,
            needed,
            objective=objective,
            options=options,
            wanted=wanted[0],
            wanted_broadcast=tuple(flags),
            kernel_dtypes=kernel_dtypes,
        )
        return d_heads, LossInputs(d_weights, None, *tree.unflatten(d_leaves)), None

    return apply_rule(forward, backward, heads, inputs, needed)
