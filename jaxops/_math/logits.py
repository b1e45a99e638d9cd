"""Logits under a mask of classes, a cap and a temperature, and a softmax that does not cancel."""

import dataclasses
import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._base.arrays import cast, slope_only, widened, working_dtype
from jaxops._base.opaque import computed_once
from jaxops._math.denominators import (
    Classes,
    SplitDenominator,
    centred,
    existing_logits,
    exponentials,
    rival_sum,
)
from jaxops._math.sigmoids import accurate_tanh
from jaxops._math.special import cleared, exp_nonpositive, underflow_absorbs_inf


def capped(z: Array, softcap: Array) -> Array:
    """Returns `softcap * tanh(z / softcap)`, except that `-inf` stays."""
    infinite = jnp.isinf(z)
    unit = jnp.where(infinite, 0, z) / softcap
    # Under a huge cap the quotient underflows. Well before that, the cap changes nothing.
    negligible = jnp.abs(unit) < math.sqrt(jnp.finfo(z.dtype).eps) / 2
    bounded = jnp.where(negligible, z, softcap * accurate_tanh(unit))
    return jnp.where(infinite, jnp.where(z > 0, softcap, -jnp.inf), bounded)


class Adjustment(NamedTuple):
    """What happens to logits before a loss reads them, in this order. None is off."""

    where: Array | None = None
    softcap: Array | None = None
    temperature: Array | None = None

    def __call__(self, raw: Array, masked: Array | None) -> Array:
        z = existing_logits(raw, self.where)
        z = z if masked is None else cleared(z, masked, jnp.isnan(z), -jnp.inf)
        z = z if self.softcap is None else capped(z, self.softcap)
        if self.temperature is None:
            return z
        finite = jnp.isfinite(z)  # So that 0 times inf does not reach the temperature's gradient.
        return jnp.where(finite, jnp.where(finite, z, 0) * (1 / self.temperature), z)


@dataclasses.dataclass(frozen=True)
class Logits:
    """Rows of logits, as a loss reads them: adjusted, and in the working dtype."""

    raw: Array
    adjustment: Adjustment
    classes: Classes
    indices: Array | None  # The number of each class that is present, if the loss has labels.
    masked: Array | None = None  # Rows in which a NaN counts as `-inf`.

    @functools.cached_property
    def values(self) -> Array:
        return self.adjustment(self.raw, self.masked)

    @property
    def unscaled(self) -> Array:
        """The logits before cap and temperature, which are in the same order as `values`."""
        return existing_logits(self.raw, self.adjustment.where)

    def is_class(self, numbers: Array) -> Array:
        """Returns True in each row at the class with that row's number."""
        return jnp.asarray(self.indices) == numbers

    def only(self, labels: Array) -> "Logits":
        """Returns each row's labelled entry, as a row of its own."""
        raw = self.classes.pick(
            self.raw if self.adjustment.where is None else self.unscaled, labels
        )
        return Logits(raw, self.adjustment._replace(where=None), self.classes, None, self.masked)

    def at(self, labels: Array) -> Array:
        """Returns each row's labelled entry."""
        return computed_once(self.only(labels).values)

    def peak(self) -> Array:
        """Returns each row's largest entry, as a constant."""
        wide = cast(self.raw, working_dtype(self.raw.dtype))
        z = wide if self.adjustment.where is None else self.unscaled
        peak = cast(self.classes.peak(z), self.raw.dtype)
        if self.masked is not None:  # No entry may exceed the peak.
            peak = cleared(peak, self.masked, jnp.isnan(peak), jnp.inf)
        return lax.stop_gradient(self.adjustment._replace(where=None)(peak, None))

    def vjp(self, d_values: Array) -> tuple[Array, Adjustment]:
        """Returns the unrounded cotangent of `raw`, and that of the adjustment."""
        where, *scalars = self.adjustment

        def adjust(z: Array, *scalars: Array | None) -> Array:
            return Adjustment(where, *scalars)(z, self.masked)

        d_raw, *d_scalars = jax.vjp(adjust, widened(self.raw), *scalars)[1](d_values)
        return d_raw, Adjustment(None, *d_scalars)


class PivotedSoftmax(NamedTuple):
    """A softmax whose sum leaves out one class, the pivot, so that `1 - p` does not cancel."""

    denominator: SplitDenominator
    pivot: Array
    at_pivot: Array  # Its exponential.
    rivals: Array  # The sum of the exponentials but the label's.
    log_p: Array  # The label's log-probability.
    entropy: Array | None = None

    def exponentials(self, logits: Logits) -> tuple[Array, Array]:
        """Returns `exp(z - peak)` twice. The second is cheaper, and may be wrong at the label."""
        is_pivot = logits.is_class(self.pivot)
        others = exponentials(logits.values, self.denominator.peak, is_pivot)
        e = jnp.where(is_pivot, self.at_pivot, others)
        return e, others if self.entropy is None else e


def around_label(logits: Logits, labels: Array) -> PivotedSoftmax:
    """Takes the label as the pivot."""
    entry, peak = _entry_and_peak(logits, labels)
    return _around(logits, peak, entry, labels)


def around_prediction(logits: Logits, labels: Array | None = None) -> PivotedSoftmax:
    """Takes the largest logit as the pivot, so that a tiny entropy stays accurate too.

    Without `labels`, the predictions stand for them.
    """
    z, classes = logits.values, logits.classes
    predictions = classes.first_largest(logits.unscaled)
    labels = predictions if labels is None else labels
    entry, peak = _entry_and_peak(logits, labels)
    top = logits.at(predictions)
    found = _around(logits, peak, top, predictions)
    rest = found.denominator.rest
    others = exponentials(z, peak, logits.is_class(predictions))
    depth = classes.sum(underflow_absorbs_inf(others, centred(z, peak)))
    depth += underflow_absorbs_inf(found.at_pivot, slope_only(centred(top, peak)))
    wrong = 1 + (rest - exp_nonpositive(centred(entry, peak)))
    return found._replace(
        rivals=jnp.where(labels == predictions, found.rivals, wrong),
        log_p=found.denominator.log_probabilities(entry),
        entropy=jnp.log1p(rest) - depth / (1 + rest),
    )


def _entry_and_peak(logits: Logits, labels: Array) -> tuple[Array, Array]:
    # The peak is made to depend on the label's entry, so that XLA reads the entry first. It can
    # then write the logits' gradient over the logits.
    entry = logits.at(labels)
    return entry, jnp.maximum(logits.peak(), lax.stop_gradient(entry))


def _around(logits: Logits, peak: Array, entry: Array, pivot: Array) -> PivotedSoftmax:
    """Sums the exponentials around the class `pivot`, whose logit is `entry`."""
    z, classes = logits.values, logits.classes
    rivals = rival_sum(exponentials(z, peak, logits.is_class(pivot)), axes=classes.axes)
    rivals = computed_once(classes.across_shards(rivals))
    denominator = SplitDenominator.around_label(entry, peak, rivals)
    own = exp_nonpositive(centred(entry, peak))
    return PivotedSoftmax(denominator, pivot, own, rivals, denominator.log_probabilities(entry))
