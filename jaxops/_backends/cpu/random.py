"""Uniform draws that fuse with their consumer.

JAX runs Threefry as a loop that passes through memory in every round. Written out over an iota,
the same rounds give the same bits in one pass. They are registered as a PRNG implementation, so
JAX itself still turns the bits into floats.
"""

from typing import NoReturn

import jax
import numpy as np
from jax import Array
from jax.extend.random import define_prng_impl
from jax.typing import DTypeLike

from jaxops._backends.cpu.fusion import computed_once
from jaxops._base.types import Shape
from jaxops._math.random import draws_in_parts, flat_indices, successes, threefry, uniform_draws


@uniform_draws.variant("cpu")
def _uniform_draws(words: Array, *, impl: object, shape: Shape, dtype: DTypeLike) -> Array:
    if draws_in_parts(impl, shape):
        impl = _FUSED_THREEFRY
    return uniform_draws.plain(words, impl=impl, shape=shape, dtype=dtype)


@successes.variant("cpu")
def _successes(draws: Array, p: Array) -> Array:
    return computed_once(successes.plain(draws, p))


def _unrolled_threefry(key: Array, width: int, shape: Shape) -> Array:
    a, b = threefry(key, *flat_indices(shape))
    if width < 64:
        return a ^ b
    with jax.enable_x64(True):  # JAX lowers this outside the caller's `with`.
        return (a.astype(np.uint64) << 32) | b.astype(np.uint64)


def _unused(*_: object) -> NoReturn:
    raise NotImplementedError("these keys only draw bits")


_FUSED_THREEFRY = define_prng_impl(
    key_shape=(2,),
    random_bits=_unrolled_threefry,
    seed=_unused,
    split=_unused,
    fold_in=_unused,
    name="jaxops_threefry",
    tag="jaxops_threefry",
)
