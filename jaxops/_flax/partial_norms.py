"""A norm whose statistics leave out masked entries, or run across the devices of `axis_name`."""

from collections.abc import Hashable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._core.arrays import cast, row_sum
from jaxops._core.types import Function, Tree
from jaxops._math.moments import Span, measure_rows
from jaxops._norms import Layout


class _PartialSpan:
    """Reduces like a `Span`. Each device's mean counts equally, as in Flax."""

    def __init__(self, span: Span, counts: Array, across: Function) -> None:
        self._span, self._counts, self._across = span, counts, across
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


def normalize_partly(
    x: Array,
    scale: Array | None,
    bias: Array | None,
    epsilon: Array,
    mask: Array | None,
    layout: Layout,
    axis_name: Hashable,
    axis_index_groups: Tree,
) -> Array:
    """Normalises `x`, in the working dtype. A row that is masked entirely gives NaN, as in Flax.

    What is masked and not finite gets no gradient, so that it cannot spoil the others.
    """
    span = layout.span

    def across(collective: Function, value: Tree) -> Tree:
        return (
            value
            if axis_name is None
            else collective(value, axis_name, axis_index_groups=axis_index_groups)
        )

    def affine(u: Array) -> Array:
        u = u if scale is None else u * scale
        return u if bias is None else u + bias

    counts = jnp.broadcast_to(jnp.asarray(True if mask is None else mask, bool), x.shape)
    is_empty = across(lax.pmin, span.reduce(row_sum, cast(counts, np.int32))) == 0
    in_empty_row = span.spread(is_empty, x)
    partial = _PartialSpan(span, counts | in_empty_row, across)
    z = jnp.where(counts & ~in_empty_row, x, 0)
    rows = measure_rows.plain(
        z, jnp.where(is_empty, 1, epsilon), span=partial, centre=layout.centre
    )
    standardize = span.spread(rows, x)
    unguarded = lax.stop_gradient(affine(standardize(x)))
    is_lost = in_empty_row | (~counts & ~jnp.isfinite(unguarded))
    y = affine(standardize(jnp.where(is_lost, 0, x)))
    return jnp.where(is_lost, jnp.where(in_empty_row, jnp.nan, unguarded), y)
