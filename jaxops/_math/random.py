"""Random draws that depend on the key and the shape alone, not on platform or sharding."""

import functools
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxops._core.dispatch import Dispatched
from jaxops._core.indices import fits_iotas, flat_indices
from jaxops._core.sharding import sharded_as
from jaxops._core.types import Shape, Tree

Generator = Literal["jax", "fast"]
GENERATORS = ("jax", "fast")

_THREEFRY = "threefry2x32"
_GOLDEN = np.uint32(0x9E3779B9)


def _unwrap(key: Array) -> tuple[Array, Tree]:
    return jax.random.key_data(key), jax.random.key_impl(key)


@Dispatched
def uniform_draws(words: Array, *, impl: Tree, shape: Shape, dtype: DTypeLike) -> Array:
    return jax.random.uniform(jax.random.wrap_key_data(words, impl=impl), shape, dtype)


@Dispatched
def successes(draws: Array, p: Array) -> Array:
    return draws < p


def uniform(
    key: Array, shape: Shape, dtype: DTypeLike, sharding: jax.NamedSharding | None
) -> Array:
    """Draws exactly what `jax.random.uniform` does."""
    words, impl = _unwrap(key)
    draw = functools.partial(uniform_draws, impl=impl, shape=shape, dtype=dtype)
    return sharded_as(sharding, draw, words)


def bernoulli(
    key: Array, p: Array, shape: Shape, sharding: jax.NamedSharding | None, generator: Generator
) -> Array:
    """Draws booleans. The generator "jax" gives exactly those of `jax.random.bernoulli`."""
    if generator == "jax" or not fits_iotas(shape):
        return successes(uniform(key, shape, p.dtype, sharding), p)
    words, impl = _unwrap(key)
    if impl != _THREEFRY:
        words = jax.random.bits(jax.random.wrap_key_data(words, impl=impl), (2,), np.uint32)
    bits = sharded_as(sharding, lambda words: _fast_bits(words, shape), words)
    return (bits >> 8).astype(np.int32) < jnp.ceil(p * 2**24).astype(np.int32)


def _mix(x: Array, first: Array | np.uint32, second: Array | np.uint32) -> Array:
    """Hashes `x` in three xorshift-multiply rounds with two keys. The high bits are the good ones.

    The shifts and multipliers are those of Chris Wellons's `triple32` hash.
    """
    x = (x ^ (x >> 17)) * np.uint32(0xED5AD4BB) + first
    x = (x ^ (x >> 11)) * np.uint32(0xAC4C1B51) + second
    return (x ^ (x >> 15)) * np.uint32(0x31848BAB)


def _fast_bits(key: Array, shape: Shape) -> Array:
    # Keyed only at its input, the mixer would make every mask a shifted copy of every other.
    offset = _mix(key[1] + _GOLDEN, key[0], _GOLDEN)
    first = _mix(key[0] + offset, _GOLDEN, _GOLDEN)
    second = _mix(offset, first, _GOLDEN)
    high, low = flat_indices(shape)
    return _mix(low + offset, first + high * _GOLDEN, second)
