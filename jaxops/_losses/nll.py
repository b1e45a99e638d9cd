"""The negative log-likelihood of probabilities or log-probabilities."""

import dataclasses

import jax.numpy as jnp
from jax import Array, lax

from jaxops._base.arrays import cast, working_dtype
from jaxops._base.autodiff import apply_rule
from jaxops._base.checks import as_axis, as_bool, as_real, nan_unless, shape_of
from jaxops._base.types import Input, Real, Tree
from jaxops._losses.samples import Samples
from jaxops._losses.shell import Loss
from jaxops._losses.targets import (
    Reduction,
    Targets,
    check_class_weights,
    check_targets,
    labelled_entries,
    without_axis,
)
from jaxops._math.classes import Classes
from jaxops._math.products import cleared, zero_absorbs_nan

_LOWEST, _HIGHEST = -0.001, 1.01


def _clamped_log_loss(p: Array, half: bool) -> tuple[Array, Array]:
    """Returns a probability's loss and its slope, which by design is not 0 under the clamp."""
    value_floor, slope_floor = (6.104e-5, 6.104e-5) if half else (1e-7, 1e-10)
    validity = nan_unless((p >= _LOWEST) & (p <= _HIGHEST), p.dtype)
    floored = jnp.where(p < slope_floor, slope_floor, p)
    # An antiderivative of the slope, so that differentiating the value agrees with the rule.
    surrogate = jnp.where(p < slope_floor, -p / slope_floor, -jnp.log(floored))
    value = lax.stop_gradient(-jnp.log(jnp.maximum(p, value_floor)))
    return (value + (surrogate - lax.stop_gradient(surrogate))) * validity, -validity / floored


@dataclasses.dataclass(frozen=True)
class _NegativeLogLikelihood(Loss):
    log_probs: bool

    def evaluate(self, operands: Array, targets: Targets, samples: Samples) -> tuple[Array, None]:
        shape, dtype = operands.shape, operands.dtype

        def forward(_: Tree, x: Array, labels: Array, masked: Array) -> tuple[Array, Tree]:
            p = cast(self.classes.pick(x, labels), working_dtype(dtype))
            if self.log_probs:
                return -p, (labels, -jnp.ones_like(p))
            bad = ~((p >= _LOWEST) & (p <= _HIGHEST))
            loss, slope = _clamped_log_loss(cleared(p, masked, bad, 1), dtype == jnp.float16)
            return loss, (labels, cleared(slope, masked, bad))

        def backward(_: Tree, saved: Tree, cotangent: Array) -> tuple[Array, None, None]:
            labels, slope = saved
            gradient = cast(cotangent * slope, dtype)
            elsewhere = jnp.where(labels < 0, gradient, 0)  # A bad label makes its whole row NaN.
            return jnp.where(self.classes.indices(shape) == labels, gradient, elsewhere), None, None

        weights = samples.factor * samples.class_weight
        losses = apply_rule(forward, backward, operands, samples.labels, weights == 0)
        return zero_absorbs_nan(weights, losses), None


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
    not 0, so a confidently wrong sample still learns. In float16 both floors are 6.104e-5. With
    `log_probs=True` the loss is `-p`, with slope -1.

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
    given = Targets(
        labels, ignore_index, check_class_weights(class_weights, shape[axis]), sample_weights
    )
    targets = check_targets(given, reduction, without_axis(shape, axis), shape[axis])
    if not log_probs:
        _check_probabilities(x, targets, axis)
    return _NegativeLogLikelihood("nll_loss", reduction, Classes((axis,)), log_probs)(x, targets)
