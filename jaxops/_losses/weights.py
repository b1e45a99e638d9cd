"""Turns checked labels and weights into a weight for each sample.

A sample of weight 0 is *masked*. It is *skippable* if that weight needs no gradient either.
"""

from collections.abc import Mapping
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._base.arrays import cast, inverse_power_of_two, row_peak, with_rank
from jaxops._base.checks import (
    Domain,
    is_floating,
    nan_unless,
)
from jaxops._base.trees import all_present
from jaxops._base.types import Shape
from jaxops._heads.objective import Targets
from jaxops._losses.targets import LEAST_NET_WEIGHT, SCALAR_OPTIONS, Reduction
from jaxops._math.denominators import Classes
from jaxops._math.special import cleared


def _same_value(a: Array, b: Array) -> Array:
    return (a == b.astype(a.dtype)) & (a.astype(b.dtype) == b) & ((a < 0) == (b < 0))


def _unit_of(weights: Array) -> Array:
    """Returns a power of two that brings the largest weight near 1, without a rounding."""
    return inverse_power_of_two(row_peak(jnp.abs(weights), tuple(range(weights.ndim))).reshape(()))


def harmless_if_unused(option: Array, domain: Domain, masked: Array) -> Array:
    """Puts 1 for each bad entry of an array of options that only masked samples read."""
    if not option.ndim or not masked.ndim:
        return option
    option = with_rank(option, masked.ndim)
    readers = tuple(axis for axis, size in enumerate(option.shape) if size == 1)
    return cleared(option, jnp.all(masked, readers, keepdims=True), ~domain.contains(option), 1)


def validity_of(scalars: Mapping[str, Array], dtype: np.dtype) -> Array:
    """Returns a factor that is NaN if one of a loss's options is invalid."""
    flags = (SCALAR_OPTIONS[name][0].contains(value) for name, value in scalars.items())
    return nan_unless(all_present(True, *flags), dtype)


def weigh_samples(
    weights: Array,
    scalars: dict[str, Array],
    shape: Shape,
    reduction: Reduction,
    class_weight: Array | float = 1.0,
) -> tuple[Array, dict[str, Array], Array | None]:
    """Returns the weights, the scalar options in their dtype, and a mean's divisor.

    For a mean, the weights are rescaled to add up to about 1, so that no sum overflows. A bad
    scalar option makes them NaN.
    """
    divisor = None
    if reduction == "mean":
        weights = weights * _unit_of(weights)
        each = jnp.broadcast_to(weights * class_weight, shape)
        total, size = jnp.sum(each), jnp.sum(jnp.abs(each))
        validity = nan_unless(jnp.abs(total) >= LEAST_NET_WEIGHT * size, weights.dtype)
        total = jnp.where(size == 0, 1, total)
        unit = 0.5 * inverse_power_of_two(jnp.abs(total))
        weights, divisor = jnp.where(size == 0, 0, weights) * unit, total * unit * validity
    scalars = {
        name: harmless_if_unused(cast(value, weights.dtype), SCALAR_OPTIONS[name][0], weights == 0)
        for name, value in scalars.items()
    }
    return weights * validity_of(scalars, weights.dtype), scalars, divisor


def _aligned(
    targets: Targets, classes: Classes, shape: Shape, dtype: np.dtype
) -> tuple[Targets, Array]:
    """Gives the targets the rank of logits of `shape`, and returns the skippable samples too.

    Each sample gets a weight of its own. Integer labels become int32, and a bad one -1.
    """
    axis = classes.axes[0] % len(shape)
    labels, ignore_index, class_weights, weights, where, scalars = targets
    weights = cast(1 if weights is None else weights, dtype)
    if weights.ndim:
        weights = jnp.expand_dims(with_rank(weights, len(shape) - 1), axis)
    if class_weights is not None:
        class_weights = cast(class_weights, dtype).reshape(classes.one_row(shape))
    if where is not None:
        where = with_rank(jnp.atleast_1d(where), len(shape))
    skippable = jnp.zeros((*shape[:axis], 1, *shape[axis + 1 :]), bool)
    if labels is not None and not is_floating(labels.dtype):
        given = labels if labels.ndim == len(shape) else jnp.expand_dims(labels, axis)
        labels = given.astype(np.int32)
        exists = _same_value(given, labels) & (labels >= 0) & (labels < classes.count(shape[axis]))
        labels = jnp.where(exists, labels, 0)
        if where is not None:  # It is broadcast, or a split mask would be gathered.
            exists &= cast(classes.pick(jnp.broadcast_to(where, shape), labels), np.dtype(bool))
        skippable = ~exists & (weights == 0)
        if ignore_index is not None:
            skippable |= _same_value(given, jnp.asarray(ignore_index))
        labels = jnp.where(exists | skippable, labels, -1)
    weights = jnp.where(skippable, 0, weights)
    return Targets(labels, None, class_weights, weights, where, scalars), skippable


class RowWeights(NamedTuple):
    """How much each row counts. All have the rank of the logits."""

    weights: Array  # With that of the label's class. NaN for a bad label.
    targets: Targets  # They keep the two factors apart, since smoothing spreads the class weights.
    divisor: Array | None  # A mean's.
    masked: Array  # By its own weight or by `ignore_index`, whatever the class weights are.
    skippable: Array


def weigh_rows(
    targets: Targets, classes: Classes, shape: Shape, reduction: Reduction, dtype: np.dtype
) -> RowWeights:
    """Finds the weights of the rows of logits of `shape`."""
    targets, skippable = _aligned(targets, classes, shape, dtype)
    labels, _, class_weights, weights, where, scalars = targets
    assert weights is not None
    masked = weights == 0
    validity = of_label = unit = jnp.ones((), dtype)
    indices = None if labels is None or is_floating(labels.dtype) else labels
    if indices is not None:
        validity = nan_unless(indices >= 0, dtype)
    if indices is not None and class_weights is not None:
        of_label = jnp.where(skippable, 0, classes.pick(class_weights, indices))
        of_label = cleared(of_label, masked, ~jnp.isfinite(of_label))
        if reduction == "mean":
            # The vector's own unit depends on no label, so `vmap` does not copy the vector.
            finite = jnp.where(jnp.isfinite(class_weights), class_weights, 0)
            own, labelled = classes.across_shards(_unit_of(finite), lax.pmin), _unit_of(of_label)
            unit = jnp.where(jnp.any(of_label != 0), labelled, 1) / own
            class_weights, of_label = class_weights * own, of_label * labelled
        of_label = of_label * validity
    weights, scalars, divisor = weigh_samples(weights, scalars, weights.shape, reduction, of_label)
    weights = weights * validity
    targets = Targets(labels, None, class_weights, weights * unit, where, scalars)
    return RowWeights(weights * of_label, targets, divisor, masked, skippable)
