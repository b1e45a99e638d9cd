"""Binary cross-entropy from logits."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._base.arrays import cast, with_rank, working_dtype
from jaxops._base.checks import (
    FINITE,
    UNIT_INTERVAL,
    as_parameter,
    as_real,
    check_broadcasts_to,
    concrete,
    nan_unless,
    shape_of,
)
from jaxops._base.compiling import always_jit
from jaxops._base.declarations import Declared
from jaxops._base.elementwise import elementwise_with_options
from jaxops._base.types import Input
from jaxops._heads.objective import Targets
from jaxops._losses.evaluation import Weighted, evaluate
from jaxops._losses.targets import (
    Reduction,
    as_targets,
    check_scalars,
    check_weights,
    harmless_if_unused,
    unmasked,
    weigh_samples,
)
from jaxops._math.sigmoids import Logistic
from jaxops._math.special import (
    cleared,
    log1p_unit_interval,
    power_and_log,
    underflow_absorbs_inf,
    zero_absorbs_inf,
)


def _declare(z: Array, y: Array, pos_weight: Array, weight: Array, gamma: Array | None) -> Declared:
    infinite_loss = jnp.isinf(z) & (jnp.where(z > 0, 1 - y, pos_weight * y) != 0)
    masked, bad = weight == 0, jnp.isnan(z) | infinite_loss | ~UNIT_INTERVAL.contains(y)
    z, y = cleared(z, masked, bad, jnp.inf), cleared(y, masked, bad, 1)  # These cost exactly 0.
    validity = nan_unless(UNIT_INTERVAL.contains(y), z.dtype)

    positive, negative, logistic = pos_weight * y, 1 - y, Logistic.of(z)
    excess = log1p_unit_interval(logistic.e)
    miss, alarm = (
        jnp.where(logistic.right, 0, -z) + excess,
        jnp.where(logistic.right, z, 0) + excess,
    )
    loss = zero_absorbs_inf(positive, miss) + zero_absorbs_inf(negative, alarm)
    partials = [
        logistic.blend(negative, -positive),
        zero_absorbs_inf(pos_weight, miss) - alarm,
        zero_absorbs_inf(y, miss),
    ]
    if gamma is not None:
        wrong = logistic.blend(negative, y)
        damping, log_wrong = power_and_log(wrong, gamma)
        growth = zero_absorbs_inf(gamma, loss) / jnp.where(wrong == 0, 1, wrong)
        partials[0] += underflow_absorbs_inf(logistic.slope * (negative - y), growth)
        partials[1] += growth * logistic.blend(-1, 1)
        partials.append(underflow_absorbs_inf(log_wrong, loss))
        loss, *partials = (underflow_absorbs_inf(damping, each) for each in (loss, *partials))
    weight = weight * validity
    d_z, *others = partials
    d_y, d_pos_weight, *d_gamma = (zero_absorbs_inf(weight, partial) for partial in others)
    return weight * loss, (weight * d_z, d_y, d_pos_weight, validity * loss, *d_gamma)


@elementwise_with_options(rounded=False, pos_weight=FINITE)
def _losses(z: Array, y: Array, pos_weight: Array, weight: Array) -> Declared:
    return _declare(z, y, pos_weight, weight, None)


@elementwise_with_options(rounded=False, pos_weight=FINITE)
def _focal_losses(z: Array, y: Array, pos_weight: Array, weight: Array, gamma: Array) -> Declared:
    return _declare(z, y, pos_weight, weight, gamma)


@always_jit("reduction")
def _binary_cross_entropy(
    logits: Array, pos_weight: Array, targets: Targets, reduction: Reduction
) -> Array:
    def weighted_losses(
        operands: tuple[Array, Array], targets: Targets, dtype: np.dtype
    ) -> Weighted:
        (z, pos_weight), (labels, ignore_index, _, weights, _, scalars) = operands, targets
        assert labels is not None
        weights = with_rank(cast(1 if weights is None else weights, dtype), z.ndim)
        if ignore_index is not None:
            weights = jnp.where(cast(labels, dtype) == cast(ignore_index, dtype), 0, weights)
        weights, scalars, divisor = weigh_samples(weights, scalars, z.shape, reduction)
        if (smoothing := scalars.get("label_smoothing")) is not None:
            labels = cast(labels, dtype)
            labels += smoothing * jnp.where(UNIT_INTERVAL.contains(labels), 0.5 - labels, 0)
        arguments = z, labels, harmless_if_unused(pos_weight, FINITE, weights == 0), weights
        if (gamma := scalars.get("focal_gamma")) is None:
            return _losses.trace(*arguments), divisor, None
        return _focal_losses.trace(*arguments, gamma), divisor, None

    operands = logits, cast(pos_weight, working_dtype(logits.dtype))
    return evaluate(
        "binary_cross_entropy_with_logits", weighted_losses, operands, targets, None, reduction
    )


def _check_unit_labels(targets: Targets) -> None:
    labels, index = concrete(targets.labels), concrete(targets.ignore_index)
    if labels is None or index is None:
        return
    labels = labels.astype(working_dtype(labels.dtype), copy=False)
    if not (outside := (labels < 0) | (labels > 1)).any():
        return
    counts = unmasked(outside & (labels != index.item()), targets.sample_weights)
    if (bad := np.broadcast_to(labels, counts.shape)[counts]).size:
        raise ValueError(
            f"`labels` must be in [0, 1], got {bad[0]}. Map labels of -1 and 1 with "
            "`labels > 0`. Mask padding with `sample_weights` or `ignore_index`."
        )


def binary_cross_entropy_with_logits(
    logits: Input,
    labels: Input,
    *,
    reduction: Reduction = "mean",
    sample_weights: Input | None = None,
    pos_weight: Input | None = None,
    ignore_index: Input | None = None,
    label_smoothing: Input = 0.0,
    focal_gamma: Input = 0.0,
) -> Array:
    r"""The cross-entropy of the sigmoid of `logits`, element by element.

    $$\ell = -c \, y \log \sigma(z) - (1 - y) \log \sigma(-z) \qquad
    \frac{d\ell}{dz} = (1 - y) \, \sigma(z) - c \, y \, \sigma(-z)$$

    Here `z` is a logit, `y` its label and `c` is `pos_weight`. Infinite logits give the limits.
    An element with a weight of 0 adds exactly 0 to loss and gradient, whatever it holds.

    Args:
        logits: Scores of any shape. Half precision gives a float32 loss.
        labels: Values in [0, 1], in the shape of `logits`, or one number for all, as in a GAN.
            Floats get a gradient.
        reduction: "mean", "sum" or "none". The mean divides by the sum of `sample_weights`, where
            PyTorch divides by the count.
        sample_weights: Weights or a boolean mask that broadcast to `logits`, from the last axis.
            For logits `[batch, classes]`, pass one weight per row as `w[:, None]`.
        pos_weight: A finite weight for the positive term that broadcasts to `logits`. It is not
            in the mean's divisor.
        ignore_index: An integer label that marks elements to skip.
        label_smoothing: A share `a` in [0, 1]. It maps a label `y` to `y * (1 - a) + a / 2`.
        focal_gamma: Multiplies the loss by `(1 - p_t)**focal_gamma`, with `p_t` the probability
            given to the label, `p * y + (1 - p) * (1 - y)`. At least 0.

    Returns:
        A scalar, or with `reduction="none"` a loss for each logit.

    References:
        Lin et al., arXiv:1708.02002, for the focal factor.

    Example:
        >>> logits, labels = jnp.array([0.0, jnp.inf]), jnp.array([1, 1])
        >>> print(jaxops.binary_cross_entropy_with_logits(logits, labels, reduction="none"))
        [0.6931 0.    ]
    """
    logits, labels = as_real("logits", logits), as_real("labels", labels)
    shape = shape_of(logits)
    if shape_of(labels) not in (shape, ()):
        raise ValueError(
            f"`labels` must be one number or have the shape of `logits`, {shape}, got "
            f"{shape_of(labels)}."
        )
    scalars = check_scalars(label_smoothing=label_smoothing, focal_gamma=focal_gamma)
    targets = as_targets(None, ignore_index, None, sample_weights, None, scalars)
    targets = targets._replace(labels=labels)
    check_weights(targets, reduction, shape)
    pos_weight = as_parameter("pos_weight", 1.0 if pos_weight is None else pos_weight, FINITE)
    check_broadcasts_to("pos_weight", pos_weight, shape, "`logits`")
    _check_unit_labels(targets)
    return _binary_cross_entropy(logits, pos_weight, targets, reduction)
