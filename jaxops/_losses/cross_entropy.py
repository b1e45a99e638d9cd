"""Softmax and negative log-likelihood as one operator."""

import functools

import jax
from jax import Array

from jaxops._core.arrays import working_dtype
from jaxops._core.checks import Input, as_array, as_axis, as_real, is_floating, shape_of
from jaxops._core.sharding import with_auto_axes
from jaxops._losses.logits import Options, check_options, sample_losses
from jaxops._losses.samples import (
    Reduction,
    Targets,
    check_class_weights,
    check_targets,
    check_weighting,
    reduce,
    weigh_labelled_samples,
    weigh_samples,
    without_axis,
)


@functools.partial(jax.jit, static_argnames=("reduction", "axis"))
def _cross_entropy(
    logits: Array, targets: Targets, options: Options, reduction: Reduction, axis: int
) -> Array:
    def loss(logits: Array, targets: Targets, options: Options) -> Array:
        dtype = working_dtype(logits.dtype)
        soft = targets.labels if is_floating(targets.labels.dtype) else None
        if soft is None:
            samples, divisor = weigh_labelled_samples(targets, logits.shape[axis], reduction, dtype)
        else:
            shape = without_axis(logits.shape, axis)
            samples, divisor = weigh_samples(targets.sample_weights, shape, reduction, dtype)
        losses = sample_losses(logits, samples, targets.class_weights, options, axis, soft)
        return reduce(losses, divisor, reduction)

    kept = without_axis(range(logits.ndim), axis) if reduction == "none" else ()
    return with_auto_axes(loss, logits, targets, options, result_axes=kept)


def _check_soft_targets(
    targets: Targets, reduction: Reduction, shape: tuple[int, ...], axis: int
) -> Targets:
    if targets.labels.shape != shape:
        raise TypeError(
            f"Float `labels` are soft targets and must have the shape of `logits`, {shape}, got "
            f"{targets.labels.shape}. For class indices, use astype(int)."
        )
    if targets.ignore_index is not None:
        raise ValueError(
            "`ignore_index` needs integer labels. Mask soft targets with `sample_weights`."
        )
    class_weights = check_class_weights(targets.class_weights, shape[axis])
    weights = check_weighting(reduction, targets.sample_weights, without_axis(shape, axis))
    return Targets(targets.labels, None, class_weights, weights)


def cross_entropy(
    logits: Input,
    labels: Input,
    *,
    reduction: Reduction = "mean",
    ignore_index: Input | None = None,
    class_weights: Input | None = None,
    sample_weights: Input | None = None,
    label_smoothing: Input = 0.0,
    z_loss: Input = 0.0,
    softcap: Input | None = None,
    axis: int = -1,
) -> Array:
    r"""The cross-entropy of the softmax of `logits`.

    $$\ell = -s \sum_j w_j \, q_j \log p_j \qquad
    \frac{d\ell}{dz_i} = s \, \Big(p_i \sum_j w_j \, q_j - w_i \, q_i\Big)$$

    Here `p` is the softmax of the logits `z`, `q` the smoothed target, `w` the class weights and
    `s` the sample's weight. A `-inf` logit is a masked class: with no target mass on it, it costs
    nothing and its gradient is 0. A tiny loss keeps its relative accuracy. Masked samples and bad
    labels behave as in `nll_loss`. The backward pass keeps no large array but the logits.

    Args:
        logits: Unnormalised scores. Half precision gives a float32 loss.
        labels: Integers in the shape of `logits` without `axis`, or soft targets: floats in the
            shape of `logits`, which get a gradient.
        reduction: "mean", "sum" or "none". The mean divides by the sum of
            `class_weights[label] * sample_weights`; for soft targets, of `sample_weights` alone.
        ignore_index: An integer label that marks samples to skip.
        class_weights: One weight per class.
        sample_weights: Weights or a boolean mask that broadcast to the samples.
        label_smoothing: The share of the target, in [0, 1], to spread evenly over all classes.
        z_loss: Adds `z_loss * logsumexp(logits)**2` to each sample, under its weight. At least 0.
        softcap: First maps the logits to `softcap * tanh(logits / softcap)`; `-inf` stays.
        axis: The class axis of `logits`.

    Example:
        >>> logits = jnp.array([[2.0, 0.0], [jnp.nan, jnp.nan]])
        >>> print(f"{jaxops.cross_entropy(logits, jnp.array([0, -100]), ignore_index=-100):.4f}")
        0.1269
    """
    logits = as_real("logits", logits)
    shape = shape_of(logits)
    axis = as_axis("axis", axis, len(shape))
    given = Targets(as_array("labels", labels), ignore_index, class_weights, sample_weights)
    if is_floating(given.labels.dtype):
        targets = _check_soft_targets(given, reduction, shape, axis)
    else:
        targets = check_targets(given, reduction, without_axis(shape, axis), shape[axis])
    options = check_options(label_smoothing, z_loss, softcap)
    return _cross_entropy(logits, targets, options, reduction, axis)
