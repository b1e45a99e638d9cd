"""Checks a loss's labels, weights and options, and turns them into a weight for each sample.

A sample of weight 0 is *masked*. It is *skippable* if that weight needs no gradient either.
"""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._base.arrays import cast, inverse_power_of_two, row_peak, with_rank
from jaxops._base.checks import (
    NONNEGATIVE,
    POSITIVE,
    UNIT_INTERVAL,
    Domain,
    as_array,
    as_mask,
    as_parameter,
    as_real,
    as_scalar,
    check_broadcasts_to,
    check_option,
    concrete,
    is_floating,
    nan_unless,
    shape_of,
)
from jaxops._base.trees import all_present
from jaxops._base.types import Input, Real, Shape
from jaxops._heads.objective import Targets
from jaxops._math.denominators import Classes
from jaxops._math.special import cleared

Reduction = Literal["mean", "sum", "none"]
REDUCTIONS = get_args(Reduction)
LEAST_NET_WEIGHT = 1e-3  # As a share of the sum of the weights' sizes.
_BINARY_HINT = (
    "There is one score per sample. For two classes, give its logit to "
    "binary_cross_entropy_with_logits."
)
# Each option's domain, and the value that turns it off. One that is off costs nothing.
SCALAR_OPTIONS = {
    "focal_gamma": (NONNEGATIVE, 0.0),
    "label_smoothing": (UNIT_INTERVAL, 0.0),
    "label_weight": (NONNEGATIVE, 0.0),
    "softcap": (POSITIVE, None),
    "teacher_softcap": (POSITIVE, None),
    "temperature": (POSITIVE, 1.0),
    "z_loss": (NONNEGATIVE, 0.0),
}


def as_targets(
    labels: Input | None = None,
    ignore_index: Input | None = None,
    class_weights: Input | None = None,
    sample_weights: Input | None = None,
    where: Input | None = None,
    scalars: Mapping[str, Array] | None = None,
) -> Targets:
    """Checks the types of these arguments. The functions below check their shapes and values."""
    index = None if ignore_index is None else as_array("ignore_index", ignore_index)
    if index is not None and (index.shape or not jnp.issubdtype(index.dtype, jnp.integer)):
        raise TypeError(f"`ignore_index` must be one integer or None, got {ignore_index!r}.")
    return Targets(
        None if labels is None else as_array("labels", labels),
        index,
        None if class_weights is None else as_real("class_weights", class_weights),
        None if sample_weights is None else as_real("sample_weights", sample_weights),
        as_mask("where", where),
        dict(scalars or {}),
    )


def without_axis(items: Sequence[int], axis: int) -> Shape:
    return (*items[:axis], *items[axis + 1 :])


def unmasked(flagged: np.ndarray, sample_weights: Real | None) -> np.ndarray:
    """Returns the flagged samples that are known to count. Traced weights may mask any."""
    weights = np.asarray(1) if sample_weights is None else concrete(sample_weights)
    return flagged & (False if weights is None else weights != 0)


def check_weights(targets: Targets, reduction: Reduction, shape: Shape) -> None:
    """Checks the weights of samples of this shape, and refuses a mean over weights that cancel."""
    check_option("reduction", reduction, REDUCTIONS)
    check_broadcasts_to("sample_weights", targets.sample_weights, shape, "the samples")
    given = [concrete(w) for w in (targets.class_weights, targets.sample_weights) if w is not None]
    if reduction != "mean" or not any(w is not None and (w < 0).any() for w in given):
        return
    if targets.ignore_index is None and targets.class_weights is None:
        targets = targets._replace(labels=None)
    labels, index, per_class, per_sample = map(concrete, targets[:4])
    if labels is None or index is None or per_class is None or per_sample is None:
        return
    weights = np.ones(()) if targets.sample_weights is None else per_sample.astype(np.float64)
    if targets.class_weights is not None:
        of_label = per_class.astype(np.float64).take(labels.astype(np.intp), mode="clip")
        weights = weights * np.where(weights == 0, 0, of_label)
    if targets.ignore_index is not None:
        weights = np.where(labels == index.item(), 0, weights)
    if abs(weights.sum()) < LEAST_NET_WEIGHT * np.abs(weights).sum():
        raise ValueError(
            'The samples\' weights cancel: `reduction` is "mean", which divides by their sum, '
            f'{weights.sum():.3g}. Pass reduction="sum", and divide by a count of your own.'
        )


def check_labels(targets: Targets, reduction: Reduction, shape: Shape, classes: int) -> Targets:
    """Checks integer labels of the given shape, and what goes with them but the class weights."""
    labels, ignore_index = as_array("labels", targets.labels), targets.ignore_index
    if not jnp.issubdtype(labels.dtype, jnp.integer):
        raise TypeError(
            f"`labels` must be integer class indices, got dtype {labels.dtype}. Use astype(int), "
            "or argmax for one-hot labels."
        )
    if labels.shape != shape:
        hint = " Convert one-hot labels with argmax, or for cross_entropy to floats."
        hint = f" {_BINARY_HINT}" if classes == 1 else hint
        raise ValueError(
            f"`labels` must have shape {shape}, one index per sample, got {labels.shape}."
            + hint * (labels.ndim == len(shape) + 1 and classes in labels.shape)
        )
    if classes == 0:
        raise ValueError("The class axis is empty. A loss needs at least one class.")
    check_weights(targets, reduction, shape)

    known, index = concrete(labels), concrete(ignore_index)
    if known is not None and index is not None and isinstance(classes, int):
        outside = ((known < 0) | (known >= classes)) & (known != index.item())
        if outside.any() and (bad := known[unmasked(outside, targets.sample_weights)]).size:
            remedy = _remedy_for(int(bad[0]), classes)
            raise ValueError(f"`labels` must be in [0, {classes}), got {bad[0]}. {remedy}")
    return targets._replace(labels=_saturated(labels), ignore_index=_saturated(ignore_index))


def _remedy_for(label: int, classes: int) -> str:
    """Says what to do about a label that is out of range. It may be that of a real sample."""
    if classes == 1 and label == 1:
        return _BINARY_HINT
    if label == classes:
        return "Classes count from 0: subtract 1 from labels that count from 1, or add a class."
    if label == -1 and classes == 2:
        return "Map -1 and 1 with `labels.clip(0)`, or if -1 marks padding, pass ignore_index=-1."
    return f"If it marks padding, pass ignore_index={label} or mask it with `sample_weights`."


def labelled_entries(x: Real, targets: Targets, axis: int) -> np.ndarray:
    """Returns the entries of `x` at the labels of the samples that are known to count."""
    values, labels, index = map(concrete, (x, targets.labels, targets.ignore_index))
    if values is None or labels is None or index is None:
        return np.zeros(0, bool)
    counts = (labels >= 0) & (labels < values.shape[axis]) & (labels != index.item())
    indices = np.where(counts, labels, 0).astype(np.intp)
    if targets.class_weights is not None:
        class_weights = concrete(targets.class_weights)
        counts &= False if class_weights is None else class_weights[indices] != 0
    entries = np.take_along_axis(values, np.expand_dims(indices, axis), axis).squeeze(axis)
    return entries[unmasked(counts, targets.sample_weights)]


def check_where(targets: Targets, shape: Shape, axis: int) -> None:
    """Checks `where` against logits of `shape`, and that it allows every label."""
    if targets.where is None:
        return
    check_broadcasts_to("where", targets.where, shape, "`logits`")
    if targets.labels is None:
        return
    if (known := concrete(targets.where)) is None or (labels := concrete(targets.labels)) is None:
        return
    known = np.broadcast_to(known, shape)
    if is_floating(labels.dtype):
        exist = ~unmasked(((labels != 0) & ~known).any(axis), targets.sample_weights)
    else:
        exist = labelled_entries(known, targets, axis)
    if not exist.all():
        raise ValueError(
            "`labels` name a class at which `where` is false. Keep that class, or mask those "
            "samples with `sample_weights` or `ignore_index`."
        )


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


def check_scalars(tokens: Shape | None = None, /, **given: Input | None) -> dict[str, Array]:
    """Returns the options that are on. A temperature may differ between `tokens` of this shape."""
    scalars = {}
    for name, value in given.items():
        domain, off = SCALAR_OPTIONS[name]
        if tokens is not None and name == "temperature" and shape_of(value):
            scalars[name] = _check_per_token(name, value, tokens)
        elif value is not None or off is not None:
            checked = as_scalar(name, value, domain)
            if type(checked) is not float or checked != off:
                scalars[name] = checked
    return scalars


def _check_per_token(name: str, value: Any, tokens: Shape) -> Array:
    """Checks an option that differs between tokens, and gives it the rank of the logits."""
    array = as_parameter(name, value, SCALAR_OPTIONS[name][0])
    if array.ndim != len(tokens):
        raise ValueError(
            f"`{name}` must be a scalar or have the rank of the tokens, {tokens}, got shape "
            f"{array.shape}. Pass one per sequence as `{name}[:, None]`."
        )
    check_broadcasts_to(name, array, tokens, "the tokens")
    return array[..., None]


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
