"""The statistics of a softmax, arranged so that results near 0 and near 1 keep their accuracy."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.fusion import computed_once, in_one_loop
from jaxops._core.special import at_most, exp_nonpositive

Axes = tuple[int, ...]


def row_sum(x: Array, axes: Axes) -> Array:
    return jnp.sum(x, axes, keepdims=True)


def row_peak(x: Array, axes: Axes) -> Array:
    """The largest entry. Any shift gives the same softmax, so it needs no derivative.

    It cannot tell whether the row holds a NaN: JAX 0.10 on a CPU skips those in a large array.
    """
    return jnp.max(lax.stop_gradient(x), axes, keepdims=True, initial=-jnp.inf)


def centred(x: Array, peak: Array) -> Array:
    """`x - peak`, with the limits where either is infinite."""
    largest = jnp.finfo(x.dtype).max
    return at_most(x, largest) - jnp.clip(peak, -largest, largest)


def exponentials(x: Array, peak: Array) -> Array:
    """`exp(x - peak)`, stored for the several passes over a row."""
    return computed_once(exp_nonpositive(centred(x, peak)))


class Normalizer(NamedTuple):
    """A row's sum of exponentials, as `exp(peak) * (1 + rest)`, with the reduced axes kept.

    The peak is never added back, and the 1 never added in: either would round a small `rest` away.
    """

    peak: Array
    rest: Array

    @classmethod
    def of(cls, x: Array, axes: Axes, peak: Array) -> "Normalizer":
        e = exponentials(x, peak)
        # `floor` finds the entries at the peak. A `where` would cost a pass through memory.
        total, below_peak = row_sum(e, axes), row_sum(e - jnp.floor(e), axes)
        return cls(peak, jnp.where(total < 1.5, below_peak, total - 1))

    def log_probabilities(self, x: Array) -> Array:
        return centred(x, self.peak) - jnp.log1p(self.rest)

    def pull_log_softmax(self, e: Array, cotangent: Array, axes: Axes) -> Array:
        """`g - p * sum(g)` from the `exponentials`, in a form that does not cancel at `p = 1`."""
        others = in_one_loop(row_sum(cotangent, axes)) - cotangent
        return (cotangent * (self.rest - (e - 1)) - e * others) * (1 / (1 + self.rest))
