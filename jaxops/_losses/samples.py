"""Turns checked labels and weights into a factor for each sample, and reduces the losses."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._core.arrays import cast, leveller, with_rank
from jaxops._core.checks import nan_unless
from jaxops._losses.targets import LEAST_NET_WEIGHT, Reduction, Targets, without_axis
from jaxops._math.classes import Classes


class Samples(NamedTuple):
    """A loss is `reduce(factor * cost)`, so a factor of 0 masks.

    `factor` is NaN for a bad label, and `labels` is -1 there. The class weights are left to the
    loss to apply, because smoothing spreads them over the classes. For a mean, they are rescaled.
    """

    factor: Array
    divisor: Array | None
    labels: Any = None
    counted: Any = None  # Neither ignored nor masked.
    class_weights: Any = None
    class_weight: Any = 1.0  # The label's.
    class_unit: Any = 1.0  # Times `class_weights`, it gives the scale of `class_weight`.

    def reduce(self, losses: Array, reduction: Reduction) -> Array:
        if reduction == "none":
            return losses
        return jnp.sum(losses) if self.divisor is None else jnp.sum(losses) / self.divisor


def per_token(x: Any, shape: tuple[int, ...], axis: int) -> Array:
    """What broadcasts to the samples, in the rank of logits of `shape`, with one class."""
    return jnp.expand_dims(jnp.broadcast_to(x, without_axis(shape, axis)), axis)


def _same_value(a: Array, b: Array) -> Array:
    return (a == b.astype(a.dtype)) & (a.astype(b.dtype) == b) & ((a < 0) == (b < 0))


def _level_of(weights: Array) -> Array:
    return leveller(jnp.max(jnp.abs(weights), initial=0))


def weigh_samples(
    weights: Any, shape: tuple[int, ...], reduction: Reduction, dtype: Any, class_weight: Any = 1.0
) -> Samples:
    """The factors broadcast to `shape`.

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
    unit = 0.5 * leveller(jnp.abs(total))
    return Samples(jnp.where(size == 0, 0, factor) * unit, total * unit * validity)


def weigh_labelled_samples(
    targets: Targets,
    classes: Classes,
    length: int,
    reduction: Reduction,
    dtype: Any,
    exists: Callable[[Array], Array] | None = None,
) -> Samples:
    """`length` counts the classes on this shard. `exists` tells which labels `where` allows."""
    given = jnp.asarray(targets.labels)
    labels = given.astype(np.int32)
    in_range = _same_value(given, labels) & (labels >= 0) & (labels < classes.count(length))
    labels = jnp.where(in_range, labels, 0)
    if exists is not None:
        in_range &= exists(labels)
    weights = weigh_samples(targets.sample_weights, given.shape, "none", dtype).factor
    skipped = ~in_range & (weights == 0)
    if targets.ignore_index is not None:
        skipped |= _same_value(given, jnp.asarray(targets.ignore_index))
    weights = jnp.where(skipped, 0, weights)
    validity = nan_unless(in_range | skipped, dtype)

    class_weights, class_weight, unit = None, jnp.ones_like(weights), jnp.ones((), dtype)
    if targets.class_weights is not None:
        class_weights = cast(targets.class_weights, dtype)
        class_weight = jnp.where(skipped, 0, classes.look_up(class_weights, labels))
        if reduction == "mean":
            # The vector's own level depends on no label, so `vmap` does not copy the vector.
            level, own = (
                _level_of(class_weight),
                classes.across_shards(_level_of(class_weights), lax.pmin),
            )
            unit = jnp.where(jnp.any(class_weight != 0), level, 1) / own
            class_weights, class_weight = class_weights * own, class_weight * level
        class_weight = class_weight * validity
    factor, divisor, *_ = weigh_samples(weights, given.shape, reduction, dtype, class_weight)
    labels = jnp.where(in_range | skipped, labels, -1)
    return Samples(
        factor * validity, divisor, labels, weights != 0, class_weights, class_weight, unit
    )
