"""The steps that every loss shares: sharding, a name for profiles, and the reduction."""

import functools
import operator
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._base.arrays import cast, working_dtype
from jaxops._base.autodiff import apply_rule
from jaxops._base.compiling import always_jit, operator_scope
from jaxops._base.opaque import batched_by, computed_once
from jaxops._base.settings import is_plain
from jaxops._base.sharding import with_auto_axes
from jaxops._base.trees import any_leaf, sum_of_present
from jaxops._base.types import Tree
from jaxops._heads.objective import LossInputs, Objective, Targets
from jaxops._losses.targets import Reduction, weigh_rows
from jaxops._math.denominators import Classes

# Each sample's weighted loss, the divisor of their sum or None, and the statistics or None.
Weighted = tuple[Array, Array | None, Tree]


def evaluate(
    name: str,
    weighted_losses: Callable[[Tree, Targets, np.dtype], Weighted],
    operands: Tree,
    targets: Targets,
    class_axis: int | None,
    reduction: Reduction,
) -> Tree:
    """Returns the reduced loss, or a pair of it and the statistics if there are any.

    `weighted_losses` gets the operands, the targets and the working dtype. A `class_axis` of size 1
    is dropped from its arrays. Without one, each element is a sample.
    """

    def per_sample(array: Array) -> Array:
        is_single = class_axis is not None and array.shape[class_axis] == 1
        return jnp.squeeze(array, class_axis) if is_single else array

    def run(operands: Tree, targets: Targets) -> tuple[Array, Tree]:
        dtype = working_dtype(*(leaf.dtype for leaf in jax.tree.leaves(operands)))
        losses, divisor, statistics = weighted_losses(operands, targets, dtype)
        loss = per_sample(losses) if reduction == "none" else jnp.sum(losses)
        return loss if divisor is None else loss / divisor, jax.tree.map(per_sample, statistics)

    sample_axes = [axis for axis in range(jax.tree.leaves(operands)[0].ndim) if axis != class_axis]
    result_axes = [sample_axes if reduction == "none" else (), sample_axes]
    with operator_scope(name):
        loss, statistics = with_auto_axes(run, operands, targets, result_axes=result_axes)
    return loss if statistics is None else (loss, statistics)


@always_jit("name", "objective", "axis", "reduction")
def loss_on_logits(
    name: str,
    objective: Objective,
    logits: tuple[Array, ...],
    targets: Targets,
    axis: int,
    reduction: Reduction,
) -> Array:
    """Computes a loss from logits that the caller has already computed."""
    classes, shape = Classes((axis,)), logits[0].shape

    def weighted_losses(logits: tuple[Array, ...], targets: Targets, dtype: np.dtype) -> Weighted:
        weights, targets, divisor, *_ = weigh_rows(targets, classes, shape, reduction, dtype)
        logits = tuple(cast(z, dtype) for z in logits) if dtype == np.float64 else logits
        inputs = objective.prepare(weights, targets, classes, shape)
        return _weighted_terms(objective, logits, inputs, classes), divisor, None

    return evaluate(name, weighted_losses, logits, targets, axis, reduction)


def _batch(
    dims: tuple[Tree, LossInputs, int | None],
    raws: tuple[Array, ...],
    inputs: LossInputs,
    masked: Array,
    *,
    objective: Objective,
    classes: Classes,
) -> Tree:
    """Reads logits once if the items of a `vmap` share them, so that they get one gradient."""
    of_raws, of_inputs, of_masked = dims
    if jax.tree.leaves((of_raws, of_inputs.broadcast)):
        return None
    per_item = jax.vmap(lambda *trees: trees, (of_inputs.per_token, of_masked))
    (weights, labels), masked = per_item(inputs.per_token, masked)
    size, masked = len(masked), jnp.all(masked, 0)
    # The rule reads only whether a weight is 0.
    inputs = inputs._replace(weights=jax.tree.map(lambda w: jnp.abs(w).sum(0), weights))
    own = None
    if jax.tree.leaves(of_inputs.labels):
        logits = objective.read(raws, inputs, classes, masked)
        own = jax.vmap(lambda its: objective.label_terms(logits, inputs._replace(labels=its)))(
            labels
        )
        if own is None:
            return None
        inputs = inputs._replace(labels=None)
    shared = _terms(raws, inputs, masked, objective=objective, classes=classes)
    shared = jax.tree.map(lambda term: lax.broadcast(term, (size,)), shared)
    if own is None:
        return shared
    return jax.tree.map(sum_of_present, own, shared, is_leaf=lambda term: term is None)


@batched_by(_batch)
def _terms(
    raws: tuple[Array, ...],
    inputs: LossInputs,
    masked: Array,
    *,
    objective: Objective,
    classes: Classes,
) -> Tree:
    def forward(wanted: Tree, raws: tuple[Array, ...], inputs: LossInputs, masked: Array) -> Tree:
        wanted[1].check_wanted()
        # Only a backward pass needs the masked rows to be free of NaN.
        to_clear = masked if any_leaf(wanted) or is_plain() else None
        summary = objective.summarize(objective.read(raws, inputs, classes, to_clear), inputs)
        return summary.terms, (raws, inputs, masked, summary.residuals)

    def backward(
        _: object, kept: Tree, d_terms: Tree
    ) -> tuple[tuple[Array, ...], LossInputs, None]:
        raws, inputs, masked, residuals = kept
        logits = objective.read(raws, inputs, classes, masked)
        return *objective.vjp_to_logits(logits, inputs, residuals, d_terms, None), None

    return apply_rule(forward, backward, raws, inputs, masked)


def _weighted_terms(
    objective: Objective, raws: tuple[Array, ...], inputs: LossInputs, classes: Classes
) -> Array:
    masked, constants = computed_once(inputs.masked), lax.stop_gradient(inputs.weights)
    unweighted = inputs._replace(weights=constants)
    terms = _terms(raws, unweighted, masked, objective=objective, classes=classes)

    # A masked row that holds a NaN has no loss that could be its weight's gradient.
    is_nan = (jnp.isnan(z.unscaled) for z in objective.read(raws, inputs, classes))
    masked_nan = masked & classes.any(functools.reduce(operator.or_, is_nan))
    weights = jax.tree.map(functools.partial(jnp.where, masked_nan), constants, inputs.weights)
    return LossInputs(weights).weigh(terms)
