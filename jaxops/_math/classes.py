"""Reductions and look-ups over the classes of a row, wherever they lie."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._core.arrays import cast, row_peak, row_sum
from jaxops._core.dispatch import Dispatched
from jaxops._core.sharding import vary_like
from jaxops._core.types import Axes, Function


@Dispatched
def class_indices(*, shape: tuple[int, ...], axis: int) -> Array:
    return lax.broadcasted_iota(np.int32, shape, axis)


@Dispatched
def at_label(indices: Array, labels: Array, value: Array, elsewhere: Array) -> Array:
    """Rows that hold `value` at their label."""
    return jnp.where(indices == labels, value, elsewhere)


class Classes(NamedTuple):
    """They lie along `axes`, and in equal, ordered parts along the `shard_map` axis `axis_name`.

    Every result keeps the axes, and so does `labels`. Look-ups need a single axis.
    """

    axes: Axes
    axis_name: Any = None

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

    def indices(self, shape: tuple[int, ...]) -> Array:
        """Each class's number, with size 1 along the other axes of `shape`."""
        axis = self.axes[0] % len(shape)
        along = tuple(size if i == axis else 1 for i, size in enumerate(shape))
        return class_indices(shape=along, axis=axis) + self._first(shape[axis])

    def pick(self, x: Array, labels: Array) -> Array:
        """Each row's labelled entry. A negative label picks class 0."""
        (axis,) = self.axes
        labels = jnp.maximum(labels, 0)
        if self.axis_name is None:
            return jnp.take_along_axis(x, labels, axis, mode="promise_in_bounds")
        local, inside = self._locate(labels, x.shape[axis])
        return self.across_shards(jnp.where(inside, Classes(self.axes).pick(x, local), 0))

    def look_up(self, vector: Array, labels: Array) -> Array:
        """`vector[labels]`, for valid labels of any shape."""
        if self.axis_name is None:
            return vector[labels]
        local, inside = self._locate(labels, len(vector))
        return lax.psum(jnp.where(inside, vector[local], 0), self.axis_name)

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

    def _locate(self, labels: Array, length: int) -> tuple[Array, Array]:
        local = labels - self._first(length)
        inside = (local >= 0) & (local < length)
        return jnp.where(inside, local, 0), inside

    def _first(self, local: int) -> Any:
        return 0 if self.axis_name is None else lax.axis_index(self.axis_name) * local
