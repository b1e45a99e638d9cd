"""Cross-entropy: the objective that the fused heads share, and the loss on whole logits.

With `p` the softmax of the adjusted logits `z`, each term and its gradient is:

| term | value | d/dz_i |
| --- | --- | --- |
| labelled | `-log p[label]` | `p_i`, less 1 at the label |
| spread | `-sum(mass * log p)`, for smoothing or soft targets | `p_i * sum(mass) - mass_i` |
| z_loss | `logsumexp(z)**2` | `2 * logsumexp(z) * p_i` |
| entropy | `H = -sum(p * log p)` | `-p_i * (log p_i + H)` |

The entropy is only a statistic. Near `p = 1` these forms cancel, so `1 - p[label]` comes from the
sum over the other classes.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxops._activations.softmax import log_softmax
from jaxops._base.arrays import cast, only_where
from jaxops._base.checks import (
    as_array,
    as_axis,
    as_real,
    check_per_class,
    is_floating,
    nan_unless,
    shape_of,
)
from jaxops._base.declarations import Declared
from jaxops._base.elementwise import elementwise
from jaxops._base.trees import sum_of_present
from jaxops._base.types import Input, Shape, Tree
from jaxops._heads.objective import LossInputs, Objective, Summary, Targets
from jaxops._losses.evaluation import loss_on_logits
from jaxops._losses.targets import (
    Reduction,
    as_targets,
    check_labels,
    check_scalars,
    check_weights,
    check_where,
    without_axis,
)
from jaxops._math.denominators import Classes, SplitDenominator, exponentials
from jaxops._math.logits import Logits, PivotedSoftmax, around_label, around_prediction
from jaxops._math.special import (
    cleared,
    exp_nonpositive,
    expm1_nonpositive,
    power_and_log,
    underflow_absorbs_inf,
    zero_absorbs_nan,
)


class TokenStats(NamedTuple):
    """What a fused head tells about each token with `return_stats=True`, in the shape of `labels`.

    The float fields have their true gradients, and are 0 at an ignored or masked token.

    Args:
        log_probs: The label's log-probability.
        entropy: The entropy of the token's distribution, in nats.
        logsumexp: Of the logits, after cap and temperature.
        predictions: The first class with the largest logit, as int32; -1 if ignored or masked.
    """

    log_probs: Array
    entropy: Array
    logsumexp: Array
    predictions: Array


class Terms(NamedTuple):
    """The terms of the table above, or their weights. One that is not asked for is None."""

    labelled: Array | None = None
    spread: Array | None = None
    z_loss: Array | None = None


class _Parameters(NamedTuple):
    mass: Array | None  # How the target is spread over the classes.
    focal_gamma: Array | None


@elementwise
def _focal(loss: Array, gamma: Array) -> Declared:
    """Declares `(1 - p)**gamma * loss`, where `loss = -log p`."""
    hopeless = loss > 1000  # `p` is 0 there, and an infinite loss would spoil the derivatives.
    bounded = jnp.where(hopeless, 1000, loss)
    p, miss = exp_nonpositive(-bounded), -expm1_nonpositive(-bounded)
    damping, log_miss = power_and_log(miss, gamma)
    slope = damping * (1 + gamma * p * bounded / jnp.where(miss == 0, 1, miss))
    return jnp.where(hopeless, loss, damping * bounded), (slope, damping * log_miss * bounded)


def _costs(log_p: Array, focal_gamma: Array | None) -> Declared:
    """Returns `-log_p` under the focal factor, and its slopes in `-log_p` and in gamma."""
    return (-log_p, (1, None)) if focal_gamma is None else _focal.declaration(-log_p, focal_gamma)


def z_loss_root(log_total: Array, inputs: LossInputs) -> Array:
    return cleared(log_total, inputs.weights.z_loss == 0, ~jnp.isfinite(log_total))


def token_stats(softmax: PivotedSoftmax, log_probs: Array) -> TokenStats:
    """Reads the statistics from the result of `around_prediction`."""
    assert softmax.entropy is not None
    return TokenStats(log_probs, softmax.entropy, softmax.denominator.log_total, softmax.pivot)


@dataclasses.dataclass(frozen=True)
class CrossEntropy(Objective):
    """Cross-entropy against labels, which are `inputs.labels`, or against soft targets."""

    with_statistics: bool = False

    def prepare(
        self, weights: Array, targets: Targets, classes: Classes, shape: Shape
    ) -> LossInputs:
        labels, _, class_weights, factor, where, scalars = targets
        assert labels is not None
        assert factor is not None
        smoothing, z_loss, gamma = map(scalars.get, ("label_smoothing", "z_loss", "focal_gamma"))
        is_soft, dtype = is_floating(labels.dtype), weights.dtype
        hard = targets._replace(labels=None) if is_soft else targets
        inputs = super().prepare(weights, hard, classes, shape)
        mass = None

        exists = only_where(jnp.ones(classes.one_row(shape), dtype), where, 0)
        count = classes.count(exists.size) if where is None else jnp.maximum(classes.sum(exists), 1)
        if is_soft:
            bad = classes.any(~jnp.isfinite(labels))
            mass = cleared(cast(labels, dtype), inputs.masked, bad)
            if where is not None:
                factor *= nan_unless(inputs.masked | ~classes.any((mass != 0) & ~where), dtype)
            if smoothing is not None:
                mass = (1 - smoothing) * mass + smoothing / count * exists
            per_term = Terms(spread=factor)
        elif smoothing is None:
            per_term = Terms(labelled=weights)
        else:
            spread = factor * (smoothing / count)
            mass, per_term = exists, Terms(weights * (1 - smoothing), spread)
        if mass is not None and class_weights is not None:
            unused = (mass == 0) | (inputs.masked if is_soft else smoothing == 0)
            mass = mass * cleared(class_weights, unused, ~jnp.isfinite(class_weights))
        if z_loss is not None:
            per_term = per_term._replace(z_loss=weights * z_loss)
        return inputs._replace(weights=per_term, parameters=_Parameters(mass, gamma))

    def summarize(self, logits: Sequence[Logits], inputs: LossInputs) -> Summary:
        (z,), labels, (mass, gamma) = logits, inputs.labels, inputs.parameters
        terms, softmax, total_mass, statistics = Terms(), None, None, None
        if labels is None:
            denominator = SplitDenominator.of(z.values, z.peak(), z.classes)
        else:
            softmax = (around_prediction if self.with_statistics else around_label)(z, labels)
            statistics = token_stats(softmax, softmax.log_p) if self.with_statistics else None
            denominator, terms = softmax.denominator, Terms(_costs(softmax.log_p, gamma)[0])
        if mass is not None:
            costs, (slopes, _) = _costs(denominator.log_probabilities(z.values), gamma)
            spread = z.classes.sum(zero_absorbs_nan(mass, costs))
            terms = terms._replace(spread=spread)
            total_mass = z.classes.sum(mass * slopes) + jnp.zeros_like(spread)
        if inputs.weights.z_loss is not None:
            terms = terms._replace(z_loss=z_loss_root(denominator.log_total, inputs) ** 2)
        return Summary(terms, (softmax or denominator, total_mass), statistics)

    def label_terms(self, logits: Sequence[Logits], inputs: LossInputs) -> Terms:
        (z,), gamma = logits, inputs.parameters.focal_gamma
        loss = -z.classes.pick(log_softmax(z.values, z.classes.axes), inputs.labels)
        return Terms(loss if gamma is None else _focal.trace(loss, gamma))

    def vjp(
        self,
        logits: Sequence[Logits],
        inputs: LossInputs,
        residuals: Tree,
        d_terms: Terms | None,
        d_statistics: Tree,
    ) -> tuple[Sequence[Array], _Parameters | None]:
        (z,), (softmax, total_mass), (mass, gamma) = logits, residuals, inputs.parameters
        if isinstance(softmax, SplitDenominator):  # Soft targets have no pivot.
            denominator, e = softmax, exponentials(z.values, softmax.peak)
            off_label = e
        else:
            denominator, (e, off_label) = softmax.denominator, softmax.exponentials(z)
        g, (d_log_p, d_entropy, d_log_total, _) = d_terms or Terms(), d_statistics or (None,) * 4
        total, parts, d_mass, d_gamma = 1 + denominator.rest, [], None, None

        is_label = False if inputs.labels is None else z.is_class(inputs.labels)
        if g.labelled is not None:
            _, (slope, in_gamma) = _costs(softmax.log_p, gamma)
            d_log_p = sum_of_present(d_log_p, -g.labelled * slope)
            d_gamma = None if gamma is None else jnp.where(is_label, g.labelled * in_gamma, 0)
        if d_log_p is not None:
            parts.append(-d_log_p / total * jnp.where(is_label, -softmax.rivals, off_label))
        if g.spread is not None:
            costs, (slopes, in_gamma) = _costs(denominator.log_probabilities(z.values), gamma)
            parts.append(-g.spread * denominator.log_softmax_vjp(e, mass * slopes, total_mass))
            masked = (mass == 0) | (inputs.weights.spread == 0)
            d_mass = g.spread * cleared(costs, masked, jnp.isinf(costs))
            if gamma is not None:
                d_gamma = sum_of_present(d_gamma, g.spread * mass * in_gamma)
        if g.z_loss is not None:
            d_log_total = sum_of_present(
                d_log_total, g.z_loss * 2 * z_loss_root(denominator.log_total, inputs)
            )
        if d_log_total is not None:
            parts.append(d_log_total / total * e)
        if d_entropy is not None:
            surprise = denominator.log_probabilities(z.values) + softmax.entropy
            parts.append(-d_entropy / total * underflow_absorbs_inf(e, surprise))
        return [sum_of_present(*parts)], _Parameters(d_mass, d_gamma)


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
    scalars = check_scalars(
        label_smoothing=label_smoothing, z_loss=z_loss, softcap=softcap, focal_gamma=focal_gamma
    )
    targets = as_targets(labels, ignore_index, class_weights, sample_weights, where, scalars)
    check_per_class("class_weights", targets.class_weights, shape[axis])
    samples, labels = without_axis(shape, axis), as_array("labels", labels)
    if not is_floating(labels.dtype):
        targets = check_labels(targets, reduction, samples, shape[axis])
    elif labels.shape != shape:
        raise TypeError(
            f"Float `labels` are soft targets and must have the shape of `logits`, {shape}, got "
            f"{labels.shape}. For class indices, use astype(int)."
        )
    elif ignore_index is not None:
        raise ValueError(
            "`ignore_index` needs integer labels. Mask soft targets with `sample_weights`."
        )
    else:
        check_weights(targets._replace(class_weights=None), reduction, samples)
    check_where(targets, shape, axis)
    return loss_on_logits("cross_entropy", CrossEntropy(), (logits,), targets, axis, reduction)
