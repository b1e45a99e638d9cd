"""Attention's arguments in one layout. All but query, key and value broadcast to the scores.

The scores have shape `[..., K, G, T, S]`: `K` key heads, each read by `G` query heads, `T` queries
and `S` keys. We call the batch and head axes *lanes*, since each is computed independently.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.lax import PrecisionLike

from jaxops._base.arrays import cast, only_where
from jaxops._base.trees import all_present
from jaxops._base.types import Shape, Tree
from jaxops._math.random import threefry_uniform


class AttentionInputs(NamedTuple):
    """Query, key, value and parameters. Their gradients use the same record."""

    query: Tree  # [..., T, K, G, H]
    key: Tree  # [..., S, K, 1, H]
    value: Tree  # [..., S, K, 1, V]
    scale: Tree
    softcap: Tree = None
    bias: Tree = None
    sinks: Tree = None

    @property
    def scores_shape(self) -> Shape:
        *batch, queries, key_heads, group, _ = self.query.shape
        return *batch, key_heads, group, queries, self.key.shape[-4]


class Rules(NamedTuple):
    """The masking rules, which decide whether a query sees a key. None allows everything."""

    first: Array | None = None  # The first key that each query may see.
    last: Array | None = None
    mask: Array | None = None
    query_segments: Array | None = None
    key_segments: Array | None = None
    query_exists: Array | None = None  # What does not exist may hold anything, NaN too.
    key_exists: Array | None = None

    def allow(self, keys: Array, bias: Array | None = None) -> Array | None:
        """Returns where a query sees a key, or None for everywhere. `keys` has their numbers."""
        conditions: list[Array | bool | None] = [self.mask, self.query_exists, self.key_exists]
        if self.first is not None:
            conditions.append(keys >= self.first)
        if self.last is not None:
            conditions.append(keys <= self.last)
        if self.query_segments is not None:
            conditions.append(self.query_segments == self.key_segments)
        if bias is not None:
            conditions.append(bias != -jnp.inf)
        return all_present(*conditions)


class Dropout(NamedTuple):
    """How to draw any part of the mask. A key that cannot do that has drawn it whole, as `kept`."""

    keep: Array  # The probability.
    gain: Array
    words: tuple[Array, ...] = ()  # The key's two words.
    row_starts: tuple[Array, ...] = ()  # The two words of the position of each row's first draw.
    kept: Array | None = None

    def __call__(self, keys: Array) -> Array:
        """Returns which weights are kept, for the keys with these numbers."""
        if self.kept is not None:
            return self.kept
        high, start = self.row_starts
        low = start + cast(keys, np.uint32)
        high += cast(low < start, np.uint32)
        return threefry_uniform(self.words, high, low, self.keep.dtype) < self.keep


class Operands(NamedTuple):
    inputs: AttentionInputs
    rules: Rules
    dropout: Dropout | None = None

    def without_padding(self) -> "Operands":
        """Zeroes the queries, keys and values that do not exist."""
        (query, key, value, *others), rules = self.inputs, self.rules
        query = only_where(query, jax.tree.map(like_query, rules.query_exists), 0)
        exists = jax.tree.map(lambda exists: like_query(exists.mT), rules.key_exists)
        key, value = (only_where(x, exists, 0) for x in (key, value))
        return self._replace(inputs=AttentionInputs(query, key, value, *others))


class CudnnCall(NamedTuple):
    """What cuDNN needs to know besides the operands."""

    dtype: np.dtype
    scale: float
    is_causal: bool  # Whether the kernel applies `Rules.last`, which is each query's own number.
    window: int | None  # If it applies `Rules.first` too, how many keys earlier that is.
    is_required: bool


class Method(NamedTuple):
    """Which implementation runs, and in what precision. The products' operands have `dtype`."""

    dtype: np.dtype
    precision: PrecisionLike = None
    cudnn: CudnnCall | None = None
    obstacle: str | None = None  # Why there is no such call.


class Attended(NamedTuple):
    """The unrounded result, and the denominator of each query's softmax: `exp(peak) * total`.

    A sum of 0 means that the query sees nothing. Were the two numbers one logarithm, a large peak
    would round the total away.
    """

    result: Array  # [..., T, K, G, V]
    peak: Array  # [..., K, G, T, 1]
    total: Array


def like_query(per_query: Array) -> Array:
    """Lays an array out like the queries, if it was like the scores with one key."""
    return jnp.moveaxis(per_query, -2, -4)


def numbers_along(shape: Shape, axis: int) -> Array:
    """Counts along one axis of `shape`, with size 1 along the others."""
    axis %= len(shape)
    return lax.broadcasted_iota(
        np.int32, [n if i == axis else 1 for i, n in enumerate(shape)], axis
    )
