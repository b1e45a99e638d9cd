"""Labels, weights and reductions, shared by every loss."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._core.arrays import cast, with_rank
from jaxops._core.checks import (
    as_array,
    as_real,
    check_broadcasts_to,
    check_option,
    concrete,
    nan_unless,
    shape_of,
)
from jaxops._core.fusion import computed_once

Reduction = Literal["mean", "sum", "none"]


class Targets(NamedTuple):
    """The checked arguments that say what each sample should be and how much it counts."""

    labels: Any
    ignore_index: Any
    class_weights: Any
    sample_weights: Any


def without_axis(items: Sequence[int], axis: int) -> tuple[int, ...]:
    return (*items[:axis], *items[axis + 1 :])


def check_weighting(reduction: Any, sample_weights: Any, shape: tuple[int, ...]) -> Any:
    check_option("reduction", reduction, ("mean", "sum", "none"))
    if sample_weights is None:
        return None
    sample_weights = as_real("sample_weights", sample_weights)
    check_broadcasts_to("sample_weights", sample_weights, shape, "the samples")
    return sample_weights


def check_class_weights(class_weights: Any, classes: int) -> Any:
    if class_weights is None:
        return None
    class_weights = as_real("class_weights", class_weights)
    if (shape := shape_of(class_weights)) != (classes,):
        raise ValueError(
            f"`class_weights` must have shape ({classes},), one per class, got {shape}."
        )
    return class_weights


def unmasked(flagged: np.ndarray, sample_weights: Any) -> np.ndarray:
    """The flagged samples that are known to count. Traced weights might mask any of them."""
    weights = np.asarray(1) if sample_weights is None else concrete(sample_weights)
    return flagged & (False if weights is None else weights != 0)


def check_targets(
    targets: Targets, reduction: Any, shape: tuple[int, ...], classes: int
) -> Targets:
    """Checks integer labels of the given shape, and what goes with them."""
    labels = as_array("labels", targets.labels)
    if not jnp.issubdtype(labels.dtype, jnp.integer):
        raise TypeError(
            f"`labels` must be integer class indices, got dtype {labels.dtype}. Use astype(int), "
            "or argmax for one-hot labels."
        )
    if labels.shape != shape:
        raise ValueError(
            f"`labels` must have shape {shape}, one index per sample, got {labels.shape}."
        )
    if classes == 0:
        raise ValueError("The class axis is empty. A loss needs at least one class.")
    ignore_index = _check_ignore_index(targets.ignore_index)
    class_weights = check_class_weights(targets.class_weights, classes)
    sample_weights = check_weighting(reduction, targets.sample_weights, shape)

    known, ignored = concrete(labels), concrete(ignore_index)
    if known is not None and ignored is not None and isinstance(classes, int):
        outside = ((known < 0) | (known >= classes)) & (known != ignored.item())
        if outside.any() and (bad := known[unmasked(outside, sample_weights)]).size:
            raise ValueError(
                f"`labels` must be in [0, {classes}), got {bad[0]}. To skip such samples, pass "
                f"ignore_index={bad[0]} or mask them with `sample_weights`."
            )
    return Targets(_saturated(labels), _saturated(ignore_index), class_weights, sample_weights)


def _check_ignore_index(ignore_index: Any) -> Any:
    if ignore_index is None:
        return None
    index = as_array("ignore_index", ignore_index)
    if index.shape or not jnp.issubdtype(index.dtype, jnp.integer):
        raise TypeError(f"`ignore_index` must be one integer or None, got {ignore_index!r}.")
    return index


def _saturated(integers: Any) -> Any:
    """Narrows 64-bit integers where `jit` would, but without wrapping them into a valid class."""
    if not isinstance(integers, np.ndarray | np.generic):
        return integers
    narrow = jax.dtypes.canonicalize_dtype(integers.dtype)
    if narrow == integers.dtype:
        return integers
    if integers.size and integers.min() >= 0 and integers.max() >= 2**31:
        narrow = np.dtype(np.uint32)
    return np.clip(integers, np.iinfo(narrow).min, np.iinfo(narrow).max).astype(narrow)


def _same_value(a: Array, b: Array) -> Array:
    return (a == b.astype(a.dtype)) & (a.astype(b.dtype) == b) & ((a < 0) == (b < 0))


class Samples(NamedTuple):
    """Per-sample arrays. A loss is `reduce(factor * cost, ...)`, so a factor of 0 masks.

    `factor` is NaN for a bad label, and `labels` is -1 there. `class_weight` is left to the loss
    to apply, because smoothing spreads it over the classes.
    """

    factor: Array
    class_weight: Array
    labels: Any


def weigh_samples(
    sample_weights: Any, shape: tuple[int, ...], reduction: Reduction, dtype: Any
) -> tuple[Samples, Array | None]:
    """Samples without integer labels, and the divisor of their mean."""
    weights = broadcast_weights(sample_weights, shape, dtype)
    unit, divisor = mean_scale(weights, reduction)
    return Samples(weights * unit, jnp.ones_like(weights), None), divisor


def weigh_labelled_samples(
    targets: Targets, classes: int, reduction: Reduction, dtype: Any
) -> tuple[Samples, Array | None]:
    """The samples, and the divisor of their mean."""
    given = jnp.asarray(targets.labels)
    labels = given.astype(np.int32)
    in_range = _same_value(given, labels) & (labels >= 0) & (labels < classes)
    weights = broadcast_weights(targets.sample_weights, given.shape, dtype)
    skipped = ~in_range & (weights == 0)
    if targets.ignore_index is not None:
        skipped |= _same_value(given, jnp.asarray(targets.ignore_index))
    weights = jnp.where(skipped, 0, weights)
    validity = nan_unless(in_range | skipped, dtype)
    labels = jnp.where(in_range, labels, 0)

    class_weight = jnp.ones_like(weights)
    if targets.class_weights is not None:
        class_weight = jnp.where(skipped, 0, cast(targets.class_weights, dtype)[labels]) * validity
    unit, divisor = mean_scale(weights * class_weight, reduction)
    labels = jnp.where(in_range | skipped, labels, -1)
    return Samples(weights * unit * validity, class_weight, labels), divisor


def broadcast_weights(weights: Any, shape: tuple[int, ...], dtype: Any) -> Array:
    weights = cast(1 if weights is None else weights, dtype)
    return jnp.broadcast_to(with_rank(weights, len(shape)), shape)


def mean_scale(weights: Array, reduction: Reduction) -> tuple[Array, Array | None]:
    """A factor for every loss, and the divisor of their sum.

    The factor is a power of two near 1 / sum(weights), which is exact and keeps the sum from
    overflowing. If the weights add up to 0 it is 0, and so masks every sample.
    """
    if reduction != "mean":
        return jnp.ones((), weights.dtype), None
    total = jnp.sum(weights)
    empty = total == 0
    total = jnp.where(empty, 1, total)
    unit = 0.5 / lax.reduce_precision(lax.stop_gradient(total), jnp.finfo(total.dtype).nexp, 0)
    return jnp.where(empty, 0, unit), total * unit


def reduce(losses: Array, divisor: Array | None, reduction: Reduction) -> Array:
    if reduction == "none":
        return losses
    return jnp.sum(losses) if divisor is None else jnp.sum(losses) / divisor


def class_indices(shape: tuple[int, ...], axis: int) -> Array:
    """0, 1, 2, ... along `axis`. They are stored, since a fused iota counts slowly, in 64 bits."""
    along_axis = [size if i == axis else 1 for i, size in enumerate(shape)]
    return computed_once(lax.broadcasted_iota(np.int32, along_axis, axis))


def pick(x: Array, labels: Array, axis: int) -> Array:
    """Each sample's labelled entry. `labels` has size 1 along `axis`."""
    return jnp.take_along_axis(x, jnp.maximum(labels, 0), axis, mode="promise_in_bounds")
