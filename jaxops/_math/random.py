"""Random draws that depend on the key and the shape alone, not on platform or sharding."""

import functools
import math
from collections.abc import Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jaxops._base.arrays import cast
from jaxops._base.opaque import Dispatched
from jaxops._base.settings import setting
from jaxops._base.sharding import sharded_as
from jaxops._base.types import Shape

Generator = Literal["jax", "fast"]
GENERATORS = ("jax", "fast")

_THREEFRY = "threefry2x32"
_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_KEY_PARITY = np.uint32(0x1BD11BDA)
_GOLDEN = np.uint32(0x9E3779B9)


def _unwrap(key: Array) -> tuple[Array, Any]:
    return jax.random.key_data(key), jax.random.key_impl(key)


@Dispatched
def uniform_draws(words: Array, *, impl: Any, shape: Shape, dtype: DTypeLike) -> Array:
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


def draws_in_parts(impl: Any, shape: Shape) -> bool:
    """Tells whether each draw of this PRNG is `threefry` of the key and the draw's position."""
    return bool(setting("jax_threefry_partitionable")) and impl == _THREEFRY and fits_iotas(shape)


def threefry(key: Array | Sequence[Array], high: Array, low: Array) -> tuple[Array, Array]:
    """Hashes positions with the key's two words, in the 20 rounds of Threefry-2x32."""
    schedule = (key[0], key[1], key[0] ^ key[1] ^ _KEY_PARITY)
    a, b = high + schedule[0], low + schedule[1]
    for group in range(1, 6):
        for rotation in _ROTATIONS[(group - 1) % 2]:
            a = a + b
            b = a ^ ((b << rotation) | (b >> (32 - rotation)))
        a, b = a + schedule[group % 3], b + (schedule[(group + 1) % 3] + group)
    return a, b


def threefry_uniform(
    key: Array | Sequence[Array], high: Array, low: Array, dtype: np.dtype
) -> Array:
    """Returns the draws of `jax.random.uniform` at these positions, where `draws_in_parts`."""
    a, b = threefry(key, high, low)
    if dtype == np.float32:  # The leading bits are the digits of a fraction.
        return cast(cast((a ^ b) >> 9, np.int32), dtype) * 2.0**-23
    return cast(a, dtype) * 2.0**-32 + cast(b >> 12, dtype) * 2.0**-52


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


def fits_iotas(shape: Shape) -> bool:
    return not any(isinstance(size, int) and size >= 2**32 for size in shape)


def flat_indices(shape: Shape, row_starts: bool = False) -> tuple[Array, Array]:
    """Returns the high and low words of each element's row-major index.

    They come from iotas, which any sharding can split. With `row_starts`, it returns only the
    first element's along the last axis.
    """
    size = math.prod(shape)
    may_carry = not isinstance(size, int) or size > 2**32
    shown = (*shape[:-1], 1) if row_starts else shape
    high = low = jnp.zeros(shown, np.uint32)
    for axis, length in enumerate(shape):
        factor = jnp.asarray(length, np.uint32)
        index = lax.broadcasted_iota(np.uint32, shown, axis)
        next_low = low * factor + index
        if may_carry and axis:
            high = (
                high * factor + _multiply_high(low, factor) + (next_low < index).astype(np.uint32)
            )
        low = next_low
    return high, low


def _multiply_high(a: Array, b: Array) -> Array:
    """Returns the high word of `a * b`, from 16-bit halves, since x64 may be off."""
    a_high, a_low, b_high, b_low = a >> 16, a & 0xFFFF, b >> 16, b & 0xFFFF
    first = a_high * b_low + ((a_low * b_low) >> 16)
    second = a_low * b_high + (first & 0xFFFF)
    return a_high * b_high + (first >> 16) + (second >> 16)
