"""Reductions and look-ups over the classes of a row, wherever they lie."""

from collections.abc import Hashable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._base.arrays import cast, row_peak, row_sum
from jaxops._base.sharding import vary_like
from jaxops._base.types import Axes, Function, Shape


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
