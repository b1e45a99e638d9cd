"""Uniform draws that fuse with their consumer on a CPU.

There, JAX runs Threefry as a loop that passes through memory in every round. Written out over an
iota, the same rounds give the same bits in one pass. They are registered as a PRNG
implementation, so JAX itself still turns the bits into floats.
"""

import functools
import math
from typing import Any, Literal, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.random import define_prng_impl

from jaxops._core.checks import as_array
from jaxops._core.fusion import computed_once
from jaxops._core.sharding import sharded_as

Generator = Literal["jax", "fast"]
GENERATORS = ("jax", "fast")
Shape = tuple[int, ...]

_THREEFRY = "threefry2x32"
_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_KEY_PARITY = np.uint32(0x1BD11BDA)
_GOLDEN = np.uint32(0x9E3779B9)


def as_key(key: Any) -> Any:
    """Checks for a single key, typed or raw."""
    if key is None:
        raise ValueError(
            "`key` is None, but random numbers are needed. Pass a key such as jax.random.key(0), "
            "or deterministic=True."
        )
    key = as_array("key", key)
    typed = jnp.issubdtype(key.dtype, jax.dtypes.prng_key)
    if not typed and (key.dtype != np.uint32 or key.ndim == 0):
        raise TypeError(
            f"`key` must be a PRNG key such as jax.random.key(0), got dtype {key.dtype} and shape "
            f"{key.shape}."
        )
    if key.ndim != (0 if typed else 1):
        raise ValueError(
            f"`key` must be a single key, got shape {key.shape}. Use jax.vmap for many."
        )
    return key


def _unwrap(key: Array) -> tuple[Array, Any]:
    return jax.random.key_data(key), jax.random.key_impl(key)


def uniform(key: Array, shape: Shape, dtype: Any, sharding: Any) -> Array:
    """Exactly `jax.random.uniform`."""
    words, impl = _unwrap(key)
    partitionable = jax.config.jax_threefry_partitionable  # type: ignore[attr-defined]
    if partitionable and impl == _THREEFRY and _fits_iotas(shape):
        impl = _FUSED_THREEFRY
    key = jax.random.wrap_key_data(words, impl=impl)
    return sharded_as(sharding, lambda key: jax.random.uniform(key, shape, dtype), key)


def bernoulli(key: Array, p: Array, shape: Shape, sharding: Any, generator: Generator) -> Array:
    """With the generator "jax", exactly `jax.random.bernoulli`."""
    if generator == "jax" or not _fits_iotas(shape):
        return computed_once(uniform(key, shape, p.dtype, sharding) < p)
    words, impl = _unwrap(key)
    if impl != _THREEFRY:
        words = jax.random.bits(jax.random.wrap_key_data(words, impl=impl), (2,), np.uint32)
    bits = sharded_as(sharding, lambda words: _fast_bits(words, shape), words)
    return (bits >> 8).astype(np.int32) < jnp.ceil(p * 2**24).astype(np.int32)


def _fits_iotas(shape: Shape) -> bool:
    return not any(isinstance(size, int) and size >= 2**32 for size in shape)


def _counters(shape: Shape) -> tuple[Array, Array]:
    """The high and low words of each element's row-major index."""
    size = math.prod(shape)
    may_carry = not isinstance(size, int) or size > 2**32
    high = low = jnp.zeros(shape, np.uint32)
    for axis, length in enumerate(shape):
        factor = jnp.asarray(length, np.uint32)
        index = lax.broadcasted_iota(np.uint32, shape, axis)
        next_low = low * factor + index
        if may_carry and axis:
            high = (
                high * factor + _multiply_high(low, factor) + (next_low < index).astype(np.uint32)
            )
        low = next_low
    return high, low


def _multiply_high(a: Array, b: Array) -> Array:
    """The high word of `a * b`, from 16-bit halves, since x64 may be off."""
    a_high, a_low, b_high, b_low = a >> 16, a & 0xFFFF, b >> 16, b & 0xFFFF
    first = a_high * b_low + ((a_low * b_low) >> 16)
    second = a_low * b_high + (first & 0xFFFF)
    return a_high * b_high + (first >> 16) + (second >> 16)


def _threefry_bits(key: Array, width: int, shape: Shape) -> Array:
    def native(key: Array) -> Array:
        return jax.random.bits(jax.random.wrap_key_data(key, impl=_THREEFRY), shape, f"uint{width}")

    unrolled = functools.partial(_unrolled_threefry, width=width, shape=shape)
    return lax.platform_dependent(key, cpu=unrolled, default=native)


def _unrolled_threefry(key: Array, width: int, shape: Shape) -> Array:
    schedule = (key[0], key[1], key[0] ^ key[1] ^ _KEY_PARITY)
    high, low = _counters(shape)
    a, b = high + schedule[0], low + schedule[1]
    for group in range(1, 6):
        for rotation in _ROTATIONS[(group - 1) % 2]:
            a = a + b
            b = a ^ ((b << rotation) | (b >> (32 - rotation)))
        a, b = a + schedule[group % 3], b + (schedule[(group + 1) % 3] + group)
    if width == 64:
        return (a.astype(np.uint64) << 32) | b.astype(np.uint64)
    return a ^ b


def _mix(x: Array, first: Any, second: Any) -> Array:
    """Three xorshift-multiply rounds with two keys between them; the high bits are the good ones.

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
    high, low = _counters(shape)
    return _mix(low + offset, first + high * _GOLDEN, second)


def _unused(*_: Any) -> NoReturn:
    raise NotImplementedError("these keys only draw bits")


_FUSED_THREEFRY = define_prng_impl(
    key_shape=(2,),
    random_bits=_threefry_bits,
    seed=_unused,
    split=_unused,
    fold_in=_unused,
    name="jaxops_threefry",
    tag="jaxops_threefry",
)
