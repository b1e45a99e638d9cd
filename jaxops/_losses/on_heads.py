"""Runs an objective on the logits of fused heads."""

import dataclasses
import functools
import operator
from collections.abc import Hashable, Mapping
from typing import TypedDict

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jaxops._base.arrays import cast
from jaxops._base.checks import as_array, as_mask, as_real, is_floating, nan_unless, shape_of
from jaxops._base.trees import all_present
from jaxops._base.types import Input, Shape, Tree
from jaxops._heads.engine import fused
from jaxops._heads.linear import Head, projected
from jaxops._heads.options import LowRank, Optimize, Options, check_heads, check_vector
from jaxops._losses.samples import Samples
from jaxops._losses.scalars import check_per_token, check_scalars, in_dtype
from jaxops._losses.shell import Loss, RowLoss
from jaxops._losses.targets import Reduction, Targets, check_targets, check_unlabelled, check_where
from jaxops._math.products import cleared, zero_absorbs_nan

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


@dataclasses.dataclass(frozen=True)
class OnHeads(Loss):
    """A loss whose operands are a tuple of heads."""

    objective: RowLoss
    options: Options
    weights_are_constant: bool  # Booleans and integers are. A float of 0 may have a gradient.

    def shape(self, operands: Tree) -> Shape:
        return self.options.logits_shape(operands)

    def weigh(self, targets: Targets, shape: Shape, dtype: np.dtype) -> Samples:
        if self.objective.several_labels:
            return self._weigh_several(targets, shape, dtype)
        samples = super().weigh(targets, shape, dtype)
        if samples.divisor is None:
            return samples
        # With a mean's divisor in the factors, a stored gradient is rounded once, as it is made.
        return samples._replace(factor=samples.factor / samples.divisor, divisor=None)

    def _weigh_several(self, targets: Targets, shape: Shape, dtype: np.dtype) -> Samples:
        """Weighs each label as a token of its own, then puts a token's labels in one row."""
        samples = super().weigh(targets, (*targets.labels.shape, shape[-1]), dtype)
        per_label = ("factor", "labels", "masked", "ignored", "class_weight")
        folded = {name: getattr(samples, name)[..., 0] for name in per_label}
        where = None if samples.where is None else samples.where[..., 0, :]
        return samples._replace(**folded, where=where)

    def evaluate(self, operands: Tree, targets: Targets, samples: Samples) -> tuple[Array, Tree]:
        given = self.objective.inputs(samples, self.classes, self.shape(operands))
        masked, heads = samples.masked, operands[: self.options.outputs]
        if jax.tree.leaves((targets.ignore_index, targets.class_weights, targets.sample_weights)):
            # A masked token's NaN would reach the kernel's gradient, so it is cleared beforehand.
            safe = (jnp.abs(cast(head.x, samples.factor.dtype)) < _LARGEST_SAFE for head in heads)
            bad = ~functools.reduce(operator.and_, (jnp.all(s, -1, keepdims=True) for s in safe))
            unweighted = jnp.all(given.masked, -1, keepdims=True)
            clear = functools.partial(cleared, masked=unweighted, bad=bad)
            heads = tuple(head._replace(x=clear(head.x)) for head in heads)
            masked = None if masked is None else masked | (unweighted & bad)
            given = given._replace(weights=jax.tree.map(clear, given.weights))
        skipped = None
        if self.weights_are_constant or targets.ignore_index is not None:
            flags = samples.masked if self.weights_are_constant else samples.ignored
            skipped = jnp.all(all_present(flags, given.masked), -1, keepdims=True)
        options = self.options._replace(summed=self.reduction != "none")
        if options.adapted:
            a, b, _ = operands[-1]
            heads = (
                *heads,
                Head(projected(heads[0].x, a, options.precision, options.dtype), b, None),
            )
        losses, statistics = fused(self.objective, heads, given, options, skipped)

        def shown(statistic: Array) -> Array:
            axes = () if statistic.shape == masked.shape else (-1,)  # Of a label, or of a token.
            hidden, known = (jnp.all(a, axes, keepdims=True) for a in (masked, samples.labels >= 0))
            if not is_floating(dtype := statistic.dtype):
                return jnp.where(hidden, -1, statistic)
            validity = in_dtype(samples.scalars, dtype)[1] * nan_unless(known, dtype)
            return zero_absorbs_nan(cast(~hidden, dtype) * validity, statistic)

        statistics = jax.tree.map(shown, statistics)
        if self.objective.several_labels:  # The caller drops the axis of the classes.
            losses = losses[..., None, :]
            if statistics is not None:
                statistics = statistics._replace(log_probs=statistics.log_probs[..., None, :])
        return losses, statistics


def loss_on_heads(
    name: str,
    objective: RowLoss,
    heads: tuple[Head, ...],
    options: Options,
    reduction: Reduction,
    targets: Targets,
) -> Tree:
    """Checks the targets of checked heads, and computes the loss."""
    classes = options.classes
    *tokens, length = options.logits_shape(heads)
    if objective.several_labels:
        tokens.append(targets.labels.shape[-1])
    mask = targets.sample_weights
    is_constant = mask is not None and not is_floating(as_array("sample_weights", mask).dtype)
    weights = targets.class_weights
    weights = None if weights is None else as_real("class_weights", weights)
    targets = targets._replace(
        class_weights=check_vector("class_weights", weights, length, classes),
        where=check_vector("where", as_mask("where", targets.where), length, classes),
    )
    if targets.labels is None:
        targets = check_unlabelled(targets, reduction, tuple(tokens))
    else:
        targets = check_targets(targets, reduction, tuple(tokens), classes.count(length))
    if classes.axis_name is None:
        targets = check_where(targets, (*tokens, length), len(tokens))
    return OnHeads(name, reduction, classes, objective, options, is_constant)(heads, targets)


def head_loss(
    name: str,
    objective: RowLoss,
    x: Input,
    kernel: Input,
    labels: Input,
    *,
    reduction: Reduction = "mean",
    ignore_index: Input | None = None,
    class_weights: Input | None = None,
    sample_weights: Input | None = None,
    where: Input | None = None,
    scalars: Mapping[str, Tree] | None = None,
    bias: Input | None = None,
    transposed: bool = False,
    **options: Tree,
) -> Tree:
    """Computes a loss of one head on integer labels, from the arguments that a user gave.

    `scalars` go to `check_scalars`, but a temperature may differ between tokens. `options` go to
    `check_heads`.
    """
    heads, checked = check_heads({"": (x, kernel, bias, transposed)}, **options)
    scalars, per_token = dict(scalars or {}), {}
    if shape_of(scalars.get("temperature")):
        tokens = heads[0].x.shape[:-1]
        per_token["temperature"] = check_per_token(
            "temperature", scalars.pop("temperature"), tokens
        )
    targets = Targets(
        as_array("labels", labels),
        ignore_index,
        class_weights,
        sample_weights,
        where,
        check_scalars(**scalars) | per_token,
    )
    return loss_on_heads(name, objective, heads, checked, reduction, targets)
