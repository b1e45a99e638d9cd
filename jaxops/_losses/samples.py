"""Turns checked labels and weights into a factor for each sample."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._base.arrays import cast, inverse_power_of_two, row_peak, with_rank
from jaxops._base.checks import is_floating, nan_unless
from jaxops._base.types import Shape, Tree
from jaxops._losses.targets import LEAST_NET_WEIGHT, Reduction, Targets
from jaxops._math.classes import Classes
from jaxops._math.products import cleared


class Samples(NamedTuple):
    """What a loss knows about its samples, in the working dtype and the rank of the logits.

    A loss is `sum(factor * cost) / divisor`, so a factor of 0 masks. `factor` is NaN for a bad
    label, and `labels` is -1 there. The class weights are left to the loss to apply, because
    smoothing spreads them over the classes. For a mean, they are rescaled.
    """

    factor: Array
    divisor: Array | None
    labels: Tree = None
    masked: Tree = None  # Where the label is ignored, or the sample's own weight is 0.
    class_weights: Tree = None
    class_weight: Tree = 1.0  # The label's.
    class_unit: Tree = 1.0  # Times `class_weights`, it gives the scale of `class_weight`.
    where: Array | None = None
    scalars: Tree = None
    ignored: Tree = None


def _same_value(a: Array, b: Array) -> Array:
    return (a == b.astype(a.dtype)) & (a.astype(b.dtype) == b) & ((a < 0) == (b < 0))


def _level_of(weights: Array) -> Array:
    return inverse_power_of_two(row_peak(jnp.abs(weights), tuple(range(weights.ndim))).reshape(()))


def weigh_samples(
    weights: Array | None,
    shape: Shape,
    reduction: Reduction,
    dtype: np.dtype,
    class_weight: Array | float = 1.0,
) -> Samples:
    """Finds the divisor, and factors that broadcast to `shape`.

    For a mean they are the weights times powers of two, which is exact, and add up to about 1, so
    that no sum overflows. If every weight is 0, they are 0.
    """
    factor = with_rank(cast(1 if weights is None else weights, dtype), len(shape))
    if reduction != "mean":
        return Samples(factor, None)
    factor = factor * _level_of(factor)
    each = jnp.broadcast_to(factor * class_weight, shape)
    total, size = jnp.sum(each), jnp.sum(jnp.abs(each))
    validity = nan_unless(jnp.abs(total) >= LEAST_NET_WEIGHT * size, dtype)
    total = jnp.where(size == 0, 1, total)
    unit = 0.5 * inverse_power_of_two(jnp.abs(total))
    return Samples(jnp.where(size == 0, 0, factor) * unit, total * unit * validity)


def weigh_rows(
    targets: Targets, classes: Classes, shape: Shape, reduction: Reduction, dtype: np.dtype
) -> Samples:
    """Weighs the rows of logits of `shape`, whose labels are integers, soft targets or None."""
    axis = classes.axes[0] % len(shape)
    rows = (*shape[:axis], 1, *shape[axis + 1 :])
    weights, class_weights, where = targets.sample_weights, targets.class_weights, targets.where
    if weights is not None and weights.ndim:
        weights = jnp.expand_dims(with_rank(weights, len(shape) - 1), axis)
    if class_weights is not None:
        class_weights = cast(class_weights, dtype).reshape(classes.one_row(shape))
    if where is not None:
        where = with_rank(jnp.atleast_1d(where), len(shape))
    targets = targets._replace(sample_weights=weights, class_weights=class_weights, where=where)
    if targets.labels is None or is_floating(targets.labels.dtype):
        samples = weigh_samples(weights, rows, reduction, dtype)
        samples = samples._replace(labels=targets.labels, class_weights=class_weights)
    else:
        samples = _weigh_labelled(targets, classes, shape, reduction, dtype)
    return samples._replace(factor=jnp.broadcast_to(samples.factor, rows), where=where)


def _weigh_labelled(
    targets: Targets, classes: Classes, shape: Shape, reduction: Reduction, dtype: np.dtype
) -> Samples:
    (axis,) = classes.axes
    given = jnp.expand_dims(targets.labels, axis)
    labels = given.astype(np.int32)
    in_range = _same_value(given, labels) & (labels >= 0) & (labels < classes.count(shape[axis]))
    labels = jnp.where(in_range, labels, 0)
    if targets.where is not None:
        exists = jnp.broadcast_to(targets.where, shape)  # Or a split mask would be gathered.
        in_range &= cast(classes.pick(exists, labels), np.dtype(bool))
    weights = weigh_samples(targets.sample_weights, given.shape, "none", dtype).factor
    ignored = ~in_range & (weights == 0)
    if targets.ignore_index is not None:
        ignored |= _same_value(given, jnp.asarray(targets.ignore_index))
    weights = jnp.where(ignored, 0, weights)
    validity = nan_unless(in_range | ignored, dtype)

    class_weights, class_weight = targets.class_weights, jnp.ones_like(weights)
    unit = jnp.ones((), dtype)
    if class_weights is not None:
        class_weight = jnp.where(ignored, 0, classes.pick(class_weights, labels))
        class_weight = cleared(class_weight, weights == 0, ~jnp.isfinite(class_weight))
        if reduction == "mean":
            # The vector's own level depends on no label, so `vmap` does not copy the vector.
            level = _level_of(class_weight)
            finite = jnp.where(jnp.isfinite(class_weights), class_weights, 0)
            own = classes.across_shards(_level_of(finite), lax.pmin)
            unit = jnp.where(jnp.any(class_weight != 0), level, 1) / own
            class_weights, class_weight = class_weights * own, class_weight * level
        class_weight = class_weight * validity
    factor, divisor, *_ = weigh_samples(weights, given.shape, reduction, dtype, class_weight)
    labels = jnp.where(in_range | ignored, labels, -1)
    return Samples(
        factor * validity,
        divisor,
        labels,
        weights == 0,
        class_weights,
        class_weight,
        unit,
        ignored=ignored,
    )
