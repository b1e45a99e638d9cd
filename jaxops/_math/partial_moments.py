"""The mean and spread of rows that are partly masked, or spread over devices."""

from collections.abc import Hashable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxops._base.arrays import cast, row_sum
from jaxops._base.dispatch import Dispatched
from jaxops._base.types import Axes, Function, Tree
from jaxops._math.moments import Span, Standardizer, measure_rows


class Devices(NamedTuple):
    """The devices that share a row, as Flax's `axis_name` and `axis_index_groups` name them."""

    axis_name: Hashable = None
    groups: tuple[Axes, ...] | None = None

    def across(self, collective: Function, value: Tree) -> Tree:
        if self.axis_name is None:
            return value
        return collective(value, self.axis_name, axis_index_groups=self.groups)


class _PartialSpan:
    """Reduces like a `Span`. Each device's mean counts equally, as in Flax."""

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
    measure: Function = measure_rows.plain,
) -> Standardizer:
    """Measures the entries that count. A row without any is taken for zeros."""
    part = _PartialSpan(span, counts | in_empty_row, devices)
    return measure(jnp.where(counts & ~in_empty_row, z, 0), epsilon, span=part, centre=centre)
