"""A row's mean and spread, without overflow, underflow or cancellation."""

import math
from collections.abc import Hashable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._base.arrays import at_least, cast, inverse_power_of_two, row_peak, row_sum
from jaxops._base.opaque import Dispatched
from jaxops._base.types import Axes, Function

_Statistics = TypeVar("_Statistics")  # A number, an array or a `Standardizer`.


@Dispatched
def weighted_sum(x: Array, weights: Array | None, *, axes: Axes) -> Array:
    return row_sum(x if weights is None else x * weights, axes)


@Dispatched
def two_sums(a: Array, b: Array, *, axes: Axes) -> tuple[Array, Array]:
    return row_sum(a, axes), row_sum(b, axes)


class Span(NamedTuple):
    """The entries over which a norm takes its statistics, which we call a row.

    A row runs over `axes`, and with `groups` also over one group of the last axis's channels.
    Groups are formed only after the other axes are reduced, so no large array is reshaped.
    """

    axes: Axes
    groups: int | None = None

    def size(self, x: Array) -> Array:
        width = 1 if self.groups is None else x.shape[-1] // self.groups
        return cast(jnp.asarray(width * math.prod(x.shape[axis] for axis in self.axes)), x.dtype)

    def reduce(self, reduction: Function, x: Array) -> Array:
        return self.by_group(reduction, reduction(x, self.axes))

    def sum(self, x: Array, weights: Array | None) -> Array:
        return self.by_group(row_sum, weighted_sum(x, weights, axes=self.axes))

    def by_group(self, reduction: Function, x: Array) -> Array:
        if self.groups is None:
            return x
        grouped = x.reshape(*x.shape[:-1], self.groups, x.shape[-1] // self.groups)
        return reduction(grouped, (-1,))[..., 0]

    def mean(self, x: Array) -> Array:
        return self.reduce(row_sum, x) / self.size(x)

    def spread(self, statistics: _Statistics, like: Array) -> _Statistics:
        """Makes the results of reductions broadcast against `like`."""
        if self.groups is None:
            return statistics
        width = like.shape[-1] // self.groups

        def repeated(x: Array) -> Array:
            return lax.collapse(jnp.broadcast_to(x[..., None], (*x.shape, width)), x.ndim - 1)

        return jax.tree.map(repeated, statistics)


class Standardizer(NamedTuple):
    """Maps a row to `((z * unit - pivot) - drift) * gain`, with mean 0 and mean square near 1.

    `unit` is a power of two that keeps the squares in range. The mean, in that unit, is held as
    `pivot + drift`, since one float would round a small spread away. Both are None for RMS.
    """

    unit: Array
    pivot: Array | None
    drift: Array | None
    gain: Array

    def deviation(self, z: Array) -> Array:
        return z * self.unit if self.pivot is None else z * self.unit - self.pivot

    def __call__(self, z: Array) -> Array:
        deviation = self.deviation(z)
        return (deviation if self.drift is None else deviation - self.drift) * self.gain

    def over_spread(self, x: Array) -> Array:
        """Returns `x / sqrt(variance + epsilon)`."""
        return x * self.gain * self.unit


class NormSums(NamedTuple):
    """What a norm's backward pass sums, with `u` the standardised row and `h = scale * g`."""

    level: Array | None  # Each row's sum of `h`. RMS has no use for it.
    alignment: Array  # Each row's sum of `h * u`.
    d_scale: Array
    d_bias: Array


def presummed(g: Array, products: Array, span: Span, constant: Axes) -> tuple[Array, Array]:
    """Sums along the axes on which neither the statistics nor the parameters change."""
    shared = tuple(axis for axis in constant if axis in span.axes)
    return two_sums(g, products, axes=shared) if shared else (g, products)


@Dispatched
def norm_sums(
    z: Array, g: Array, scale: Array | None, rows: Standardizer, *, span: Span, constant: Axes
) -> NormSums:
    """The parameters do not change along the `constant` axes.

    It applies the drift and the gain after the sums, which lets a GPU take them all in one kernel.
    """
    spread = span.spread(rows, z)
    g, products = presummed(g, g * spread.deviation(z), span, constant)
    level, moment = None, span.sum(products, scale)
    if rows.drift is not None and spread.drift is not None:
        level = span.sum(g, scale)
        moment, products = moment - level * rows.drift, products - g * spread.drift
    d_scale = row_sum(products * spread.gain, constant)
    return NormSums(level, moment * rows.gain, d_scale, row_sum(g, constant))


def moments_around(z: Array, rough: Standardizer, span: Span) -> tuple[Array, Array]:
    """Returns the mean and the variance of the deviations from a rough mean."""
    deviation = span.spread(rough, z).deviation(z)
    drift = span.mean(deviation)
    return drift, at_least(span.mean(deviation * deviation) - drift * drift, 0)


@Dispatched
def measure_rows(x: Array, epsilon: Array, *, span: Span, centre: bool) -> Standardizer:
    """Finds each row's mean and spread. `epsilon` has the working dtype."""
    z = cast(x, epsilon.dtype)
    floor = jnp.sqrt(lax.stop_gradient(epsilon))
    if not centre:
        unit = inverse_power_of_two(jnp.maximum(span.reduce(row_peak, jnp.abs(z)), floor))
        variance = span.mean(jnp.square(z * unit))
        return Standardizer(unit, None, None, lax.rsqrt(variance + epsilon * unit * unit))
    low, high = -span.reduce(row_peak, -z), span.reduce(row_peak, z)
    # A constant row has no spread to scale, and a small unit would lose its `epsilon`.
    unit = jnp.where(
        low == high, 1, inverse_power_of_two(jnp.maximum(jnp.maximum(-low, high), floor))
    )
    mean = span.reduce(row_sum, lax.stop_gradient(z) * (1 / span.size(z)))
    rough = Standardizer(unit, jnp.clip(mean, low, high) * unit, None, unit)
    drift, variance = moments_around(z, rough, span)
    return rough._replace(drift=drift, gain=lax.rsqrt(variance + epsilon * unit * unit))


class Devices(NamedTuple):
    """The devices that share a row, as Flax's `axis_name` and `axis_index_groups` name them."""

    axis_name: Hashable = None
    groups: tuple[Axes, ...] | None = None

    def across(self, collective: Function, value: _Statistics) -> _Statistics:
        if self.axis_name is None:
            return value
        return collective(value, self.axis_name, axis_index_groups=self.groups)


class _PartialSpan:
    """A `Span` of rows that are partly masked or spread over devices, whose means count equally."""

    def __init__(self, span: Span, counts: Array, devices: Devices) -> None:
        self._span, self._counts, self._across = span, counts, devices.across
        self.spread = span.spread

    def size(self, x: Array) -> Array:
        local = self._span.reduce(row_sum, cast(self._counts, x.dtype))
        return self.spread(local * self._across(lax.psum, 1), x)

    def reduce(self, reduction: Function, x: Array) -> Array:
        neutral, collective = (0, lax.psum) if reduction is row_sum else (-jnp.inf, lax.pmax)
        return self._across(
            collective, self._span.reduce(reduction, jnp.where(self._counts, x, neutral))
        )

    def mean(self, x: Array) -> Array:
        return self.reduce(row_sum, x / self.size(x))


@Dispatched
def measure_part(
    z: Array,
    epsilon: Array,
    counts: Array,
    in_empty_row: Array,
    *,
    span: Span,
    centre: bool,
    devices: Devices,
    measure: Function = measure_rows.reference,
) -> Standardizer:
    """Finds the statistics of the entries where `counts`. A row without any is taken for zeros."""
    part = _PartialSpan(span, counts | in_empty_row, devices)
    return measure(jnp.where(counts & ~in_empty_row, z, 0), epsilon, span=part, centre=centre)
