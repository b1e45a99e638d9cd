"""The statistics of a softmax, arranged so that results near 0 and near 1 keep their accuracy.

XLA may evaluate the logits several times, and round them differently each time. So nothing here
assumes that the largest logit equals the peak that was measured.
"""

import math
from collections.abc import Hashable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._base.arrays import (
    at_least,
    cast,
    only_where,
    row_peak,
    row_sum,
    slope_only,
    widened,
)
from jaxops._base.opaque import Dispatched, with_slope
from jaxops._base.settings import is_plain
from jaxops._base.sharding import vary_like
from jaxops._base.types import Axes, Function, Shape
from jaxops._math.special import exp_nonpositive, expm1_nonpositive

# A term above this, in a sum under 1.5, can only be the peak's own.
_MAJOR = 0.75


class Classes(NamedTuple):
    """Says where a row's classes lie: along `axes`, and along the `shard_map` axis `axis_name`.

    The shards hold equal, ordered parts. Every result keeps the axes, and so does `labels`.
    Look-ups need a single axis.
    """

    axes: Axes
    axis_name: Hashable = None

    def count(self, local: int) -> int:
        return local if self.axis_name is None else local * lax.axis_size(self.axis_name)

    def across_shards(self, x: Array, collective: Function = lax.psum) -> Array:
        return x if self.axis_name is None else vary_like(collective(x, self.axis_name), x)

    def sum(self, x: Array) -> Array:
        return self.across_shards(row_sum(x, self.axes))

    def peak(self, x: Array) -> Array:
        return self.across_shards(row_peak(x, self.axes), lax.pmax)

    def any(self, flags: Array) -> Array:
        found = jnp.any(flags, self.axes, keepdims=True)
        return self.across_shards(cast(found, np.int32)) > 0

    def indices(self, shape: Shape) -> Array:
        """Returns each class's number, with size 1 along the other axes of `shape`."""
        axis = self.axes[0] % len(shape)
        return lax.broadcasted_iota(np.int32, self.one_row(shape), axis) + self._first(shape[axis])

    def one_row(self, shape: Shape) -> Shape:
        """Returns `shape` with size 1 along all axes but that of the classes."""
        return tuple(n if i == self.axes[0] % len(shape) else 1 for i, n in enumerate(shape))

    def pick(self, x: Array, labels: Array) -> Array:
        """Returns each row's labelled entry. Rows broadcast, and a negative label picks class 0."""
        (axis,) = self.axes
        labels = jnp.maximum(labels, 0)
        if self.axis_name is None and x.shape == self.one_row(x.shape) and labels.shape[axis] == 1:
            # The gradient of the general form would gather the labels from all devices.
            return jnp.expand_dims(x.ravel()[labels.squeeze(axis)], axis)
        if self.axis_name is None:
            return jnp.take_along_axis(x, labels, axis, mode="promise_in_bounds")
        local = labels - self._first(x.shape[axis])
        inside = (local >= 0) & (local < x.shape[axis])
        picked = Classes(self.axes).pick(x, jnp.where(inside, local, 0))
        return lax.psum(jnp.where(inside, picked, 0), self.axis_name)

    def first_largest(self, x: Array) -> Array:
        (axis,) = self.axes
        x = lax.stop_gradient(x)
        local = cast(jnp.argmax(x, axis, keepdims=True), np.int32)
        if self.axis_name is None:
            return local
        peaks = lax.all_gather(Classes(self.axes).pick(x, local), self.axis_name)
        wins = jnp.argmax(peaks, 0) == lax.axis_index(self.axis_name)
        return self.across_shards(jnp.where(wins, local + self._first(x.shape[axis]), 0))

    def local_part(self, vector: Array, length: int) -> Array:
        """This shard's `length` entries of a vector that runs over all classes."""
        return lax.dynamic_slice_in_dim(vector, self._first(length), length)

    def _first(self, local: int) -> Array | int:
        return 0 if self.axis_name is None else lax.axis_index(self.axis_name) * local


@with_slope(lambda z, *_: jnp.ones_like(z))
def zero_from(z: Array, cutoff: Array, peak: Array) -> Array:
    return jnp.where(z >= cutoff, slope_only(z) if is_plain() else 0, z - peak)


def centred(z: Array, peak: Array, slack: Array | None = None) -> Array:
    """Returns `z - peak`, with its limits at the infinities, and 0 within `slack` of the peak."""
    peak = at_least(peak, -jnp.finfo(z.dtype).max)
    return zero_from(z, peak if slack is None else peak - slack, peak)


@Dispatched
def exponentials(z: Array, peak: Array, left_out: Array | None = None) -> Array:
    """Returns the terms of a softmax's denominator, `exp(z - peak)`, but 0 where `left_out`."""
    e = exp_nonpositive(centred(z, peak))
    return e if left_out is None else jnp.where(left_out, 0, e)


@Dispatched
def rival_sum(rivals: Array, *, axes: Axes) -> Array:
    """Sums the `exponentials` that leave out the label."""
    return row_sum(rivals, axes)


def _up_to_half(e: Array) -> Array:
    """Returns the entries from 0 to 1/2, and 0 for those above, up to 1."""
    return e - e * lax.round(e, lax.RoundingMethod.TO_NEAREST_EVEN)


def _slack(rest: Array) -> Array:
    """Returns how near the peak an entry must be to count as the one that dominates its row."""
    return jnp.where(rest < 0.5, -math.log(_MAJOR), jnp.zeros_like(rest))


class SplitDenominator(NamedTuple):
    """A softmax's denominator as `exp(peak) * (1 + rest)`, with the reduced axes kept.

    The peak is never added back, and the 1 never added in: either would round a small `rest` away.
    """

    peak: Array
    rest: Array

    @classmethod
    def of(cls, z: Array, peak: Array, classes: Classes) -> "SplitDenominator":
        e = exponentials(z, peak)
        total, minor = classes.sum(e), classes.sum(_up_to_half(lax.stop_gradient(e)))
        dominated = (total - minor > _MAJOR) & (total < 1.5)
        rest = lax.stop_gradient(jnp.where(dominated | (peak == -jnp.inf), minor, total - 1))
        return cls(peak, rest + (total - lax.stop_gradient(total)))

    @classmethod
    def around_label(cls, entry: Array, peak: Array, rivals: Array) -> "SplitDenominator":
        """Builds it from the label's logit and the sum of the other classes' exponentials."""
        rest = rivals + expm1_nonpositive(centred(entry, peak, _slack(rivals)))
        return cls(peak, at_least(rest, 0))  # It is -1 if all logits are -inf.

    @property
    def is_empty(self) -> Array:
        return (self.peak == -jnp.inf) & (self.rest == 0)

    @property
    def log_total(self) -> Array:
        return self.peak + jnp.log1p(self.rest)

    def log_probabilities(self, z: Array) -> Array:
        return centred(z, self.peak, _slack(self.rest)) - jnp.log1p(self.rest)

    def log_softmax_vjp(self, e: Array, cotangent: Array, its_sum: Array) -> Array:
        """Returns `g - p * sum(g)` from the `exponentials`, without cancelling at `p = 1`."""
        shortfall = jnp.where((self.rest < 0.5) & (e > _MAJOR), lax.stop_gradient(e), 1) - e
        others = its_sum - cotangent
        return (cotangent * (self.rest + shortfall) - e * others) * (1 / (1 + self.rest))


@Dispatched
def cotangent_sum(cotangent: Array, *, axes: Axes) -> Array:
    return row_sum(cotangent, axes)


class Denominator(NamedTuple):
    """A softmax's denominator as `exp(peak) * total`, in one sum less than a `SplitDenominator`."""

    peak: Array
    total: Array

    @classmethod
    def of(cls, z: Array, axes: Axes) -> "Denominator":
        peak = row_peak(z, axes)
        return cls(peak, row_sum(exponentials(z, peak), axes))

    @property
    def is_empty(self) -> Array:
        return (self.peak == -jnp.inf) & (self.total == 0)

    def probabilities(self, x: Array, where: Array | None) -> Array:
        e = exponentials(existing_logits(x, where), self.peak)
        p = e * (1 / jnp.where(self.is_empty, 1, self.total))
        return only_where(p, where, 0)  # Beside a NaN too.


def existing_logits(x: Array, where: Array | None) -> Array:
    """Widens logits, and makes them `-inf` where `where` says that their class does not exist."""
    return only_where(widened(x), where, -jnp.inf)


@Dispatched
def softmax_value(x: Array, where: Array | None, *, axes: Axes) -> Array:
    """Computes a softmax that no backward pass follows."""
    return cast(Denominator.of(existing_logits(x, where), axes).probabilities(x, where), x.dtype)


@Dispatched
def softmax_vjp(p: Array, cotangent: Array, *, axes: Axes) -> Array:
    """Returns `p * (g - sum(p * g))`. Near `p = 1` that cancels, so the others' sums are used.

    Between the two thresholds lies a gap, so no rounding can put an entry on both sides.
    """
    minor = _up_to_half(p)
    from_others = cotangent * row_sum(minor, axes) - row_sum(minor * cotangent, axes)
    return p * jnp.where(p > 0.6, from_others, cotangent - row_sum(p * cotangent, axes))


def _bound(z: Array) -> float:
    """Returns a finite number above half of any other, to stand for half of infinity."""
    return 0.75 * float(jnp.finfo(z.dtype).max)


def _halved(z: Array) -> Array:
    return jnp.minimum(0.5 * z, _bound(z))


@with_slope(lambda z, _: jnp.ones_like(z))
def _less_peak(z: Array, half_peak: Array) -> Array:
    return jnp.minimum(2 * (_halved(z) - half_peak), 0)


def fusible_centred(z: Array, axes: Axes) -> Array:
    """Returns `z` less its row's largest entry, with the limits at the infinities."""
    return _less_peak(z, jnp.maximum(row_peak(_halved(z), axes), -_bound(z)))


def fusible_total(e: Array, axes: Axes) -> Array:
    """Keeps a masked row's sum above 0. Any other row's is at least 1, and does not change."""
    return row_sum(e, axes) + float(jnp.finfo(e.dtype).eps) / 4


def fusible_softmax(z: Array, axes: Axes) -> Array:
    """Computes the textbook softmax, in steps that a GPU fuses with what surrounds them.

    Unlike the forms above, its own derivative cancels where a probability is near 1.
    """
    e = jnp.exp(fusible_centred(z, axes))
    return e / fusible_total(e, axes)
