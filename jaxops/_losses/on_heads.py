"""Checks the arguments of a fused loss, and hands it to the heads' engine."""

import functools
import operator
from collections.abc import Hashable
from typing import Any, TypedDict

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jaxops._base.arrays import cast
from jaxops._base.checks import (
    as_array,
    is_floating,
    nan_unless,
)
from jaxops._base.compiling import always_jit
from jaxops._base.types import Input, Shape, Tree
from jaxops._heads.engine import fused
from jaxops._heads.linear import Head, projected
from jaxops._heads.objective import LossInputs, Objective, Targets
from jaxops._heads.options import LowRank, Optimize, Options, check_heads, check_vector
from jaxops._losses.evaluation import Weighted, evaluate
from jaxops._losses.targets import (
    SCALAR_OPTIONS,
    Reduction,
    as_targets,
    check_labels,
    check_scalars,
    check_weights,
    check_where,
    validity_of,
    weigh_rows,
)
from jaxops._math.special import cleared, zero_absorbs_nan

_LARGEST_SAFE = 1e18  # Activations below this cannot overflow a float32 logit by themselves.


class HeadKeywords(TypedDict, total=False):
    """The keywords that the heads on labels share, for their overloads."""

    ignore_index: Input | None
    bias: Input | None
    softcap: Input | None
    where: Input | None
    transposed: bool
    dtype: DTypeLike | None
    low_rank: LowRank | None
    precision: lax.PrecisionLike
    axis_name: Hashable
    optimize: Optimize
    chunk_size: int | None


@always_jit("name", "objective", "options", "reduction", "weights_are_constant")
def _loss_on_heads(
    name: str,
    objective: Objective,
    heads: tuple[Head, ...],
    targets: Targets,
    options: Options,
    reduction: Reduction,
    weights_are_constant: bool,
) -> Tree:
    classes, shape = options.classes, options.logits_shape(heads)
    masking = targets.ignore_index, targets.class_weights, targets.sample_weights
    may_skip = weights_are_constant or targets.ignore_index is not None
    options = options.with_layout_of(heads)._replace(summed=reduction != "none")

    def weighted_losses(heads: tuple[Head, ...], targets: Targets, dtype: np.dtype) -> Weighted:
        found = weigh_rows(targets, classes, shape, reduction, dtype)
        weights, targets, divisor, masked, skippable = found
        skippable = masked if weights_are_constant else skippable
        inputs = objective.prepare(weights, targets, classes, shape)
        if divisor is not None:  # With it in the weights, a stored gradient is rounded only once.
            inputs = inputs._replace(weights=jax.tree.map(lambda w: w / divisor, inputs.weights))
        heads, adapter = heads[: options.outputs], heads[options.outputs :]
        if jax.tree.leaves(masking):
            heads, inputs, is_cleared = _without_masked_nan(heads, inputs, dtype)
            masked |= is_cleared
        for a, b, _ in adapter:
            low_rank_x = projected(heads[0].x, a, options.precision, options.dtype)
            heads = *heads, Head(low_rank_x, b, None)
        skippable = jnp.all(skippable & inputs.masked, -1, keepdims=True)
        losses, statistics = fused(
            objective, heads, inputs, options, skippable if may_skip else None
        )
        shown = functools.partial(_shown, masked=masked, targets=targets)
        return losses, None, jax.tree.map(shown, statistics)

    return evaluate(name, weighted_losses, heads, targets, len(shape) - 1, reduction)


def _without_masked_nan(
    heads: tuple[Head, ...], inputs: LossInputs, dtype: np.dtype
) -> tuple[tuple[Head, ...], LossInputs, Array]:
    """Zeroes each masked token whose NaN would reach the kernel's gradient, and says which."""
    safe = (jnp.abs(cast(head.x, dtype)) < _LARGEST_SAFE for head in heads)
    bad = ~functools.reduce(operator.and_, (jnp.all(s, -1, keepdims=True) for s in safe))
    masked = jnp.all(inputs.masked, -1, keepdims=True)
    clear = functools.partial(cleared, masked=masked, bad=bad)
    heads = tuple(head._replace(x=clear(head.x)) for head in heads)
    return heads, inputs._replace(weights=jax.tree.map(clear, inputs.weights)), masked & bad


def _shown(statistic: Array, masked: Array, targets: Targets) -> Array:
    """Makes a statistic 0 or -1 where its label or token is masked, and NaN for bad input."""
    axes = () if statistic.shape == masked.shape else (-1,)
    is_good = jnp.asarray(targets.labels) >= 0
    masked, is_good = (jnp.all(each, axes, keepdims=True) for each in (masked, is_good))
    if not is_floating(dtype := statistic.dtype):
        return jnp.where(masked, -1, statistic)
    validity = validity_of(targets.scalars, dtype) * nan_unless(is_good, dtype)
    return zero_absorbs_nan(cast(~masked, dtype) * validity, statistic)


def loss_on_heads(
    name: str,
    objective: Objective,
    heads: tuple[Head, ...],
    options: Options,
    reduction: Reduction,
    label_axes: Shape = (),
    **arguments: Any,
) -> Tree:
    """Computes a loss of checked heads. The `arguments` are those of `as_targets`.

    The labels have the shape of the tokens, and then `label_axes`.
    """
    targets, classes, weights = (
        as_targets(**arguments),
        options.classes,
        arguments["sample_weights"],
    )
    *tokens, length = options.logits_shape(heads)
    samples = *tokens, *label_axes
    targets = targets._replace(
        class_weights=check_vector("class_weights", targets.class_weights, length, classes),
        where=check_vector("where", targets.where, length, classes),
    )
    if targets.labels is None:
        check_weights(targets, reduction, samples)
    else:
        targets = check_labels(targets, reduction, samples, classes.count(length))
    if classes.axis_name is None:
        check_where(targets, (*samples, length), len(samples))
    # Booleans and integers have no gradient. A float of 0 may have one, so it is not skippable.
    is_constant = weights is not None and not is_floating(as_array("sample_weights", weights).dtype)
    return _loss_on_heads(name, objective, heads, targets, options, reduction, is_constant)


def head_loss(
    name: str,
    objective: Objective,
    x: Input,
    kernel: Input,
    labels: Input,
    *,
    reduction: Reduction = "mean",
    ignore_index: Input | None = None,
    class_weights: Input | None = None,
    sample_weights: Input | None = None,
    where: Input | None = None,
    bias: Input | None = None,
    transposed: bool = False,
    label_axes: Shape = (),
    **options: Any,
) -> Tree:
    """Computes a loss of one head on integer labels, from the arguments that a user gave.

    The `options` are those of `check_scalars` and `check_heads`. A temperature may differ between
    tokens.
    """
    scalars = {name: options.pop(name) for name in SCALAR_OPTIONS if name in options}
    heads, checked = check_heads({"": (x, kernel, bias, transposed)}, **options)
    return loss_on_heads(
        name,
        objective,
        heads,
        checked,
        reduction,
        label_axes,
        labels=as_array("labels", labels),
        ignore_index=ignore_index,
        class_weights=class_weights,
        sample_weights=sample_weights,
        where=where,
        scalars=check_scalars(heads[0].x.shape[:-1], **scalars),
    )
