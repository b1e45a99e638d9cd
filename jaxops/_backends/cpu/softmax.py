"""Softmaxes and losses: what to store between passes over a row, and what to stream."""

import functools
from collections.abc import Hashable

import jax.numpy as jnp
from jax import Array, lax

from jaxops._activations.softmax import keeps_result, softmax_backward, softmax_forward
from jaxops._backends.cpu import streaming
from jaxops._backends.cpu.fusion import computed_once, in_one_loop
from jaxops._core.arrays import cast, row_sum
from jaxops._core.types import Axes, Function, Tree
from jaxops._math.classes import at_label, class_indices
from jaxops._math.softmax import (
    Denominator,
    cotangent_sum,
    depth_sum,
    exponentials,
    pull_softmax,
    rival_sum,
    softmax_value,
)

_CACHED_ELEMENTS = 2**22


def _stored(plain: Function, *arrays: Array, **options: Hashable) -> Array:
    return computed_once(plain(*arrays, **options))


# A fused iota counts slowly, in 64 bits.
for _function in (exponentials, class_indices):
    _function.variant("cpu")(functools.partial(_stored, _function.plain))


@at_label.variant("cpu")
def _at_label(indices: Array, *per_row: Array) -> Array:
    return at_label.plain(indices, *map(computed_once, per_row))


@cotangent_sum.variant("cpu")
def _cotangent_sum(cotangent: Array, *, axes: Axes) -> Array:
    return in_one_loop(cotangent_sum.plain(cotangent, axes=axes))


@pull_softmax.variant("cpu")
def _pull_softmax(p: Array, cotangent: Array, *, axes: Axes) -> Array:
    # Subtracting the mean twice needs no `where`, which would cost a pass through memory.
    centre = row_sum(p * cotangent, axes)
    error = row_sum((cotangent - centre) * p, axes)
    return p * ((cotangent - in_one_loop(centre)) - in_one_loop(error))


@softmax_value.variant("cpu")
def _softmax_value(x: Array, where: Array | None, *, axes: Axes) -> Array:
    if where is None and streaming.can_stream(x, axes):
        return streaming.softmax(x)
    return softmax_value.plain(x, where, axes=axes)


# The backward pass reads the probabilities several times, so whichever pass makes them stores them.
@softmax_forward.variant("cpu")
def _softmax_forward(x: Array, where: Array | None, *, axes: Axes) -> tuple[Array, Denominator]:
    p, denominator = softmax_forward.plain(x, where, axes=axes)
    return computed_once(p) if keeps_result(x) else p, denominator


@softmax_backward.variant("cpu")
def _softmax_backward(
    kept: Array, where: Array | None, denominator: Denominator, cotangent: Array, *, axes: Axes
) -> Array:
    p = kept if keeps_result(kept) else computed_once(denominator.probabilities(kept, where))
    return softmax_backward.plain(p, where, denominator, cotangent, axes=axes)


@rival_sum.variant("cpu")
def _rival_sum(z: Array, peak: Array, indices: Array, labels: Array, **options: Tree) -> Array:
    (axis,) = options["axes"]
    outgrows_cache = isinstance(z.size, int) and z.size > _CACHED_ELEMENTS
    if not (options["last_use"] and outgrows_cache):
        # `computed_once` needs a second use, and the backward pass may be elsewhere. So add a zero.
        e = exponentials(z, peak, indices == labels)
        first = lax.slice_in_dim(e, 0, 1, axis=axis % z.ndim)
        return rival_sum.plain(z, peak, indices, labels, **options) + jnp.minimum(first, 0)
    # XLA's library sums this as it goes. A `where` it would store. Floats count up to 2**24, so
    # each index is split in two.
    distance = sum(
        jnp.abs(cast(part(indices), z.dtype) - cast(part(labels), z.dtype))
        for part in (lambda n: n >> 16, lambda n: n & 0xFFFF)
    )
    inverse = streaming.inverse_exponentials(z, peak)
    return in_one_loop(row_sum(jnp.minimum(distance, 1) / inverse, (axis,)))


@depth_sum.variant("cpu")
def _depth_sum(e: Array, z: Array, peak: Array, *, axes: Axes) -> Array:
    return in_one_loop(row_sum(e * streaming.bounded_depths(z, peak), axes))
