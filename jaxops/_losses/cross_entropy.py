"""Softmax and negative log-likelihood as one operator."""

from jax import Array

from jaxops._base.checks import as_array, as_axis, as_real, is_floating, shape_of
from jaxops._base.types import Input, Shape
from jaxops._losses.logits import CrossEntropy
from jaxops._losses.on_logits import OnLogits
from jaxops._losses.scalars import check_scalars
from jaxops._losses.targets import (
    Reduction,
    Targets,
    check_class_weights,
    check_targets,
    check_unlabelled,
    check_where,
    without_axis,
)
from jaxops._math.classes import Classes


def _check_soft_targets(targets: Targets, reduction: Reduction, shape: Shape, axis: int) -> Targets:
    if targets.labels.shape != shape:
        raise TypeError(
            f"Float `labels` are soft targets and must have the shape of `logits`, {shape}, got "
            f"{targets.labels.shape}. For class indices, use astype(int)."
        )
    if targets.ignore_index is not None:
        raise ValueError(
            "`ignore_index` needs integer labels. Mask soft targets with `sample_weights`."
        )
    return check_unlabelled(targets, reduction, without_axis(shape, axis))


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
    where: Input | None = None,
    focal_gamma: Input = 0.0,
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
        sample_weights: Weights or a boolean mask that broadcast to the samples, from the last
            axis. For samples `[batch, length]`, pass one weight per sequence as `w[:, None]`.
        label_smoothing: The share of the target, in [0, 1], to spread evenly over all classes.
        z_loss: Adds `z_loss * logsumexp(logits)**2` to each sample, under its weight. At least 0.
        softcap: First maps the logits to `softcap * tanh(logits / softcap)`; `-inf` stays.
        where: Booleans that broadcast to `logits`. A class where it is False does not exist: its
            logit may be anything, smoothing passes it over, and a label on it is bad input.
        focal_gamma: Multiplies each class's term by `(1 - p)**focal_gamma`. At least 0.
        axis: The class axis of `logits`.

    Returns:
        A scalar, or with `reduction="none"` a loss for each row of `logits`.

    References:
        Szegedy et al., arXiv:1512.00567, for label smoothing. Lin et al., arXiv:1708.02002, for the
        focal factor.

    Example:
        >>> logits = jnp.array([[2.0, 0.0], [jnp.nan, jnp.nan]])
        >>> print(f"{jaxops.cross_entropy(logits, jnp.array([0, -100]), ignore_index=-100):.4f}")
        0.1269
    """
    logits = as_real("logits", logits)
    shape = shape_of(logits)
    axis = as_axis("axis", axis, len(shape))
    class_weights = check_class_weights(class_weights, shape[axis])
    scalars = check_scalars(
        label_smoothing=label_smoothing, z_loss=z_loss, softcap=softcap, focal_gamma=focal_gamma
    )
    labels = as_array("labels", labels)
    targets = Targets(labels, ignore_index, class_weights, sample_weights, where, scalars)
    if is_floating(targets.labels.dtype):
        targets = _check_soft_targets(targets, reduction, shape, axis)
    else:
        targets = check_targets(targets, reduction, without_axis(shape, axis), shape[axis])
    loss = OnLogits("cross_entropy", reduction, Classes((axis,)), CrossEntropy())
    return loss((logits,), check_where(targets, shape, axis))
