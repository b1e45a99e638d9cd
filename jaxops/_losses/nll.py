"""The negative log-likelihood of probabilities or log-probabilities."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._base.arrays import at_least, at_most, cast, slope_only, working_dtype
from jaxops._base.autodiff import apply_rule
from jaxops._base.checks import (
    as_axis,
    as_bool,
    as_real,
    check_per_class,
    nan_unless,
    shape_of,
)
from jaxops._base.compiling import always_jit
from jaxops._base.opaque import Dims, batched_by, before_a_sum
from jaxops._base.types import Input, Real
from jaxops._heads.objective import Targets
from jaxops._losses.evaluation import Weighted, evaluate
from jaxops._losses.targets import (
    Reduction,
    as_targets,
    check_labels,
    labelled_entries,
    weigh_rows,
    without_axis,
)
from jaxops._math.denominators import Classes
from jaxops._math.special import cleared, zero_absorbs_nan

_LOWEST, _HIGHEST = -0.001, 1.01


def _negative_log(p: Array, in_float16: bool) -> tuple[Array, Array]:
    """Returns `-log(max(p, 1e-7))` and its slope, `-1 / max(p, 1e-10)`, which is never 0."""
    value_floor, slope_floor = (6.104e-5, 6.104e-5) if in_float16 else (1e-7, 1e-10)
    floored = at_least(p, slope_floor)
    unclamped = -jnp.log(floored)
    # The value takes its derivatives from this, so that they agree with the backward rule.
    antiderivative = jnp.where(p < slope_floor, -p / slope_floor, unclamped)
    value = lax.stop_gradient(at_most(unclamped, -math.log(value_floor)))
    return value + slope_only(antiderivative), -1 / floored


def _batch(
    dims: Dims, x: Array, labels: Array, masked: Array, *, classes: Classes, **options: object
) -> Array | None:
    """Gathers from an `x` that the items of a `vmap` share, so that it gets one gradient."""
    if dims[0] is not None:
        return None

    def of_item(labels: Array, masked: Array) -> Array:
        entries = classes.pick(cast(x, working_dtype(x.dtype)), labels)
        return _losses.reference(
            entries, jnp.minimum(labels, 0), masked, classes=classes, **options
        )

    return jax.vmap(of_item, dims[1:])(labels, masked)


@batched_by(_batch)
def _losses(
    x: Array, labels: Array, masked: Array, *, classes: Classes, log_probs: bool, in_float16: bool
) -> Array:
    """Returns each sample's loss. The backward pass keeps its label and its slope, and not `x`."""
    shape, dtype = x.shape, x.dtype

    def forward(
        _: object, x: Array, labels: Array, masked: Array
    ) -> tuple[Array, tuple[Array, Array]]:
        p = cast(classes.pick(x, labels), working_dtype(dtype))
        if log_probs:
            return -p, (labels, -jnp.ones_like(p))
        bad = ~((p >= _LOWEST) & (p <= _HIGHEST))
        loss, slope = _negative_log(cleared(p, masked, bad, 1), in_float16)
        validity = nan_unless(masked | ~bad, p.dtype)
        return loss * validity, (labels, cleared(slope * validity, masked, bad))

    def backward(_: object, residuals: tuple[Array, Array], g: Array) -> tuple[Array, None, None]:
        labels, slope = residuals
        at_label = cast(g * slope, dtype)
        elsewhere = jnp.where(labels < 0, at_label, 0)  # A bad label makes its whole row NaN.
        return jnp.where(classes.indices(shape) == labels, at_label, elsewhere), None, None

    return apply_rule(forward, backward, x, labels, masked)


@always_jit("axis", "reduction", "log_probs")
def _nll_loss(
    x: Array, targets: Targets, axis: int, reduction: Reduction, log_probs: bool
) -> Array:
    classes = Classes((axis,))

    def weighted_losses(x: Array, targets: Targets, dtype: np.dtype) -> Weighted:
        weights, targets, divisor, *_ = weigh_rows(targets, classes, x.shape, reduction, dtype)
        assert targets.labels is not None
        options = {"log_probs": log_probs, "in_float16": x.dtype == np.float16}
        masked = np.False_ if log_probs else weights == 0  # Only probabilities are checked.
        losses = _losses(x, targets.labels, masked, classes=classes, **options)
        return before_a_sum(zero_absorbs_nan(weights, losses)), divisor, None

    return evaluate("nll_loss", weighted_losses, x, targets, axis, reduction)


def _check_probabilities(x: Real, targets: Targets, axis: int) -> None:
    p = labelled_entries(x, targets, axis)
    p = p.astype(working_dtype(p.dtype))
    if (bad := p[(p < _LOWEST) | (p > _HIGHEST)]).size:
        raise ValueError(
            f"`x` must hold probabilities, but a labelled entry is {bad[0]}. Pass log_probs=True "
            "for log-probabilities, which PyTorch's nll_loss takes. For logits, use cross_entropy."
        )


def nll_loss(
    x: Input,
    labels: Input,
    *,
    log_probs: bool = False,
    reduction: Reduction = "mean",
    ignore_index: Input | None = None,
    class_weights: Input | None = None,
    sample_weights: Input | None = None,
    axis: int = -1,
) -> Array:
    r"""The negative log-likelihood of probabilities, or of log-probabilities with `log_probs`.

    $$\ell = -\log \max(p, 10^{-7}) \qquad \frac{d\ell}{dp} = \frac{-1}{\max(p, 10^{-10})}$$

    Here `p` is a sample's labelled entry; no other entry matters. The gradient under the clamp is
    not 0. In float16 both floors are 6.104e-5. With `log_probs=True` the loss is `-p`, with slope
    -1 and no clamp. For a model that ends in logits, pass their `log_softmax` with that flag, or
    call `cross_entropy`: behind a `softmax`, the gradient fades once `p` is under 1e-10.

    A sample's weight is `class_weights[label] * sample_weights`. With a weight of 0, or an ignored
    label, it adds exactly 0 to loss and gradient, even if its row is NaN. Otherwise a label outside
    `[0, classes)` or a probability outside [-0.001, 1.01] raises, or gives NaN where it is traced.

    Args:
        x: Probabilities or log-probabilities. Half precision gives a float32 loss.
        labels: Integers, in the shape of `x` without `axis`.
        log_probs: Whether `x` holds logarithms, as it does for PyTorch's function of this name.
        reduction: "mean" divides the weighted sum by the sum of the weights, and is 0 if all are.
            Weights of both signs that cancel are bad input to it. "sum" adds up, and "none" returns
            each sample's weighted loss.
        ignore_index: A label that marks samples to skip.
        class_weights: One weight per class.
        sample_weights: Weights or a boolean mask that broadcast to `labels`, from the last axis.
            For labels `[batch, length]`, pass one weight per sequence as `w[:, None]`.
        axis: The class axis of `x`.

    Returns:
        A scalar, or with `reduction="none"` a loss for each label.

    Example:
        >>> probabilities = jnp.array([[0.5, 0.5], [0.1, 0.9]])
        >>> print(jaxops.nll_loss(probabilities, jnp.array([0, 1]), reduction="none"))
        [0.6931 0.1054]
    """
    x = as_real("x", x)
    log_probs = as_bool("log_probs", log_probs)
    shape = shape_of(x)
    axis = as_axis("axis", axis, len(shape))
    targets = as_targets(labels, ignore_index, class_weights, sample_weights)
    check_per_class("class_weights", targets.class_weights, shape[axis])
    targets = check_labels(targets, reduction, without_axis(shape, axis), shape[axis])
    if not log_probs:
        _check_probabilities(x, targets, axis)
    return _nll_loss(x, targets, axis, reduction, log_probs)
