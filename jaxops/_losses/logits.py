"""Cross-entropy as an objective on rows of logits, for the plain loss and for the fused heads.

With `p` the softmax of the adjusted logits `z`, each term and its gradient is:

| term | value | d/dz_i |
| --- | --- | --- |
| labelled | `-log p[label]` | `p_i`, less 1 at the label |
| spread | `-sum(mass * log p)`, for smoothing or soft targets | `p_i * sum(mass) - mass_i` |
| log_total | `logsumexp(z)` | `p_i` |
| entropy | `H = -sum(p * log p)` | `-p_i * (log p_i + H)` |

Near `p = 1` these cancel. So the sum of exponentials leaves out one class, the pivot, and
`1 - p[label]` comes from the sum over the label's rivals.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.arrays import cast
from jaxops._core.checks import ANYTHING, nan_unless
from jaxops._core.elementwise import Declared, elementwise
from jaxops._heads.objective import Given, Summary
from jaxops._losses.samples import Samples, per_token
from jaxops._losses.scalars import Scalars
from jaxops._math.classes import Classes
from jaxops._math.hints import stored
from jaxops._math.logits import Adjustment, frozen_where, spoilt
from jaxops._math.products import underflow_absorbs_inf, zero_absorbs_nan
from jaxops._math.softmax import Normalizer, centred, depth_sum, exponentials, rival_sum
from jaxops._math.special import exp_nonpositive, expm1_nonpositive, power_and_log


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


class _Terms(NamedTuple):
    """None if not asked for. The shares that multiply the terms have this form too."""

    labelled: Any = None
    spread: Any = None
    log_total: Any = None


class _Tokens(NamedTuple):
    labels: Any
    masked: Any
    unshared: _Terms  # Where each share is 0.


class _Columns(NamedTuple):
    adjustment: Adjustment
    indices: Any
    mass: Any
    focal_gamma: Any


class _Saved(NamedTuple):
    normalizer: Normalizer
    pivot: Any = None
    at_pivot: Any = None  # Its exponential.
    rivals: Any = None
    total_mass: Any = None
    entropy: Any = None


@elementwise(gamma=ANYTHING)
def _focal(loss: Array, gamma: Array) -> Declared:
    """`(1 - p)**gamma * loss`, where `loss = -log p`."""
    hopeless = loss > 1000  # `p` is 0 there, and an infinite loss would spoil the derivatives.
    bounded = jnp.where(hopeless, 1000, loss)
    p, miss = exp_nonpositive(-bounded), -expm1_nonpositive(-bounded)
    damping, log_miss = power_and_log(miss, gamma)
    slope = damping * (1 + gamma * p * bounded / jnp.where(miss == 0, 1, miss))
    return jnp.where(hopeless, loss, damping * bounded), (slope, damping * log_miss * bounded)


def _class_costs(z: Array, normalizer: Normalizer, focal_gamma: Any) -> Declared:
    """Each class's `-log p` under the focal factor, and its slopes in `-log p` and in gamma."""
    loss = -normalizer.log_probabilities(z)
    return (loss, (1, None)) if focal_gamma is None else _focal.declaration(loss, focal_gamma)


@dataclasses.dataclass(frozen=True)
class CrossEntropy:
    with_statistics: bool = False

    def summarize(
        self, logits: tuple[Array, ...], given: Given, classes: Classes, differentiated: bool
    ) -> Summary:
        (raw,), (tokens, columns, _) = logits, given
        adjust, masked = columns.adjustment, tokens.masked if differentiated else None
        z, peak = adjust(raw, masked), adjust.peak(raw, masked, classes)
        terms, statistics = _Terms(), None
        if tokens.labels is None:
            saved = _Saved(Normalizer.of(z, peak, classes))
        else:
            entry = adjust.entries(raw, tokens.labels, masked, classes)
            peak = jnp.maximum(peak, lax.stop_gradient(entry))  # So that the entry is read first.
            if self.with_statistics:
                predictions = classes.first_largest(adjust.existing(raw))
                top = adjust.entries(raw, predictions, masked, classes)
                saved = _around_prediction(z, peak, top, predictions, entry, given, classes)
            else:
                last_use = z is raw and not differentiated and columns.mass is None
                saved = _around(z, peak, entry, tokens.labels, columns.indices, classes, last_use)
            log_p = saved.normalizer.log_probabilities(entry)
            terms = _Terms(labelled=-log_p)
            if self.with_statistics:
                statistics = TokenStats(
                    log_p, saved.entropy, saved.normalizer.log_total, predictions
                )
        if columns.mass is not None:
            costs, (slopes, _) = _class_costs(z, saved.normalizer, columns.focal_gamma)
            terms = terms._replace(spread=classes.sum(zero_absorbs_nan(columns.mass, costs)))
            saved = saved._replace(
                total_mass=classes.sum(columns.mass * slopes) + jnp.zeros_like(peak)
            )
        if tokens.unshared.log_total is not None:
            terms = terms._replace(log_total=saved.normalizer.log_total)
        return Summary(
            (terms, spoilt([adjust.existing(raw)], tokens.masked, classes)), statistics, saved
        )

    def pull(
        self,
        logits: tuple[Array, ...],
        given: Given,
        saved: _Saved,
        d_terms: Any,
        d_statistics: Any,
    ) -> tuple[tuple[Array, ...], Any]:
        (tokens, columns, _), normalizer = given, saved.normalizer
        g = _Terms() if d_terms is None else d_terms[0]
        d_log_p, d_entropy, d_log_total, _ = d_statistics or (None,) * 4
        d_labelled = _total(g.labelled, None if d_log_p is None else -d_log_p)
        d_log_total = _total(g.log_total, d_log_total)

        z, pull = columns.adjustment.with_pullback(logits[0], tokens.masked)
        if saved.pivot is None:
            e = others = exponentials(z, normalizer.peak)
        else:
            is_pivot = columns.indices == saved.pivot
            others = exponentials(z, normalizer.peak, is_pivot)
            e = jnp.where(is_pivot, saved.at_pivot, others)
        total, parts, d_mass, d_gamma = 1 + normalizer.rest, [], None, None
        if d_labelled is not None:
            elsewhere = e if self.with_statistics else others
            is_label = columns.indices == tokens.labels
            parts.append(d_labelled / total * jnp.where(is_label, -saved.rivals, elsewhere))
        if g.spread is not None:
            mass = columns.mass
            costs, (slopes, in_gamma) = _class_costs(z, normalizer, columns.focal_gamma)
            parts.append(
                -g.spread * normalizer.pull_log_softmax(e, mass * slopes, saved.total_mass)
            )
            unused = (mass == 0) | tokens.unshared.spread
            d_mass = g.spread * jnp.where(unused & jnp.isinf(costs), 0, costs)
            d_gamma = None if in_gamma is None else g.spread * mass * in_gamma
        if d_log_total is not None:
            parts.append(d_log_total / total * e)
        if d_entropy is not None:
            surprise = normalizer.log_probabilities(z) + saved.entropy
            parts.append(-d_entropy / total * underflow_absorbs_inf(e, surprise))
        d_logits, d_adjustment = pull(_total(*parts))
        return (d_logits,), _Columns(d_adjustment, None, d_mass, d_gamma)

    def finish(self, terms: Any, shares: Any) -> Array:
        ((labelled, spread, log_total), is_spoilt), (shares, focal_gamma) = terms, shares
        shares = jax.tree.map(lambda share: frozen_where(is_spoilt, share), shares)
        losses = []
        if labelled is not None:
            if focal_gamma is not None:
                labelled = _focal.trace(labelled, focal_gamma)
            losses.append(zero_absorbs_nan(shares.labelled, labelled))
        if spread is not None:
            losses.append(zero_absorbs_nan(shares.spread, spread))
        if log_total is not None:
            log_total = jnp.where((shares.log_total == 0) & ~jnp.isfinite(log_total), 0, log_total)
            losses.append(shares.log_total * log_total * log_total)
        return _total(*losses)


def _total(*parts: Any) -> Any:
    present = [part for part in parts if part is not None]
    return functools.reduce(jnp.add, present) if present else None


def _around(
    z: Array,
    peak: Array,
    entry: Array,
    pivot: Array,
    indices: Array,
    classes: Classes,
    last_use: bool,
) -> _Saved:
    """`entry` is the pivot's logit."""
    rivals = rival_sum(z, peak, indices, pivot, axes=classes.axes, last_use=last_use)
    rivals = stored(classes.across_shards(rivals))
    own = exp_nonpositive(centred(entry, peak))
    return _Saved(Normalizer.around_label(entry, peak, rivals), pivot, own, rivals)


def _around_prediction(
    z: Array,
    peak: Array,
    top: Array,
    predictions: Array,
    entry: Array,
    given: Given,
    classes: Classes,
) -> _Saved:
    """With the largest logit, `top`, as the pivot, a tiny entropy stays accurate too."""
    indices = given.columns.indices
    saved = _around(z, peak, top, predictions, indices, classes, False)
    rest = saved.normalizer.rest
    others = exponentials(z, peak, indices == predictions)
    depth = classes.across_shards(depth_sum(others, z, peak, axes=classes.axes))
    depth += underflow_absorbs_inf(saved.at_pivot, _slope_only(centred(top, peak)))
    wrong = 1 + (rest - exp_nonpositive(centred(entry, peak)))
    rivals = jnp.where(given.tokens.labels == predictions, saved.rivals, wrong)
    return saved._replace(rivals=rivals, entropy=jnp.log1p(rest) - depth / (1 + rest))


def _slope_only(x: Array) -> Array:
    """0 with the derivatives of `x`, which is 0 but for rounding."""
    x = jnp.where(jnp.isinf(x), 0, x)
    return x - lax.stop_gradient(x)


def cross_entropy_inputs(
    samples: Samples,
    scalars: Scalars,
    where: Array | None,
    classes: Classes,
    shape: tuple[int, ...],
    soft_targets: Array | None = None,
    *,
    in_head: bool = False,
) -> Given:
    """For logits of `shape`. `where` has their rank. Class weights are taken from `samples`."""
    axis, dtype = classes.axes[0] % len(shape), samples.factor.dtype
    along_classes = tuple(size if i == axis else 1 for i, size in enumerate(shape))
    factor = per_token(samples.factor, shape, axis)
    weight = factor * per_token(samples.class_weight, shape, axis)
    smoothing, z_loss, gamma = map(scalars.get, ("label_smoothing", "z_loss", "focal_gamma"))

    existing = jnp.ones(along_classes, dtype)
    existing = existing if where is None else jnp.where(where, existing, 0)
    count = classes.count(shape[axis]) if where is None else jnp.maximum(classes.sum(existing), 1)
    masked, labels, indices, mass = weight == 0, None, None, None
    if soft_targets is not None:
        unusable = masked & ~jnp.all(jnp.isfinite(soft_targets), axis, keepdims=True)
        mass = jnp.where(unusable, 0, cast(soft_targets, dtype))
        if where is not None:
            factor *= nan_unless(masked | ~classes.any((mass != 0) & ~where), dtype)
        if smoothing is not None:
            mass = (1 - smoothing) * mass + smoothing / count * existing
        shares = _Terms(spread=factor)
    else:
        labels, indices = per_token(samples.labels, shape, axis), classes.indices(shape)
        shares = _Terms(labelled=weight)
        if smoothing is not None:
            spread = factor * samples.class_unit * (smoothing / count)
            mass, shares = existing, _Terms(weight * (1 - smoothing), spread)
            masked &= shares.spread == 0
    if mass is not None and samples.class_weights is not None:
        mass = mass * samples.class_weights.reshape(along_classes)
    if z_loss is not None:
        shares = shares._replace(log_total=weight * z_loss)

    adjustment = Adjustment(scalars.get("softcap"), scalars.get("temperature"), where)
    each_gamma = None if gamma is None else per_token(gamma, shape, axis)
    labels, masked = jax.tree.map(stored, (labels, None if in_head else masked))
    tokens = _Tokens(labels, masked, jax.tree.map(lambda share: share == 0, shares))
    return Given(tokens, _Columns(adjustment, indices, mass, gamma), (shares, each_gamma))
