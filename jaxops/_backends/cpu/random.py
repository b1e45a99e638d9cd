"""Dropout's random draws."""

import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxops._backends.cpu.fusion import computed_once
from jaxops._base.types import Shape
from jaxops._math.random import (
    draws_in_parts,
    flat_indices,
    successes,
    threefry_uniform,
    uniform_draws,
)


@uniform_draws.variant("cpu")
def _uniform_draws(words: Array, *, impl: object, shape: Shape, dtype: DTypeLike) -> Array:
    """Draws the same numbers in one pass. JAX's loop passes through memory in every round."""
    if draws_in_parts(impl, shape):
        return threefry_uniform(words, *flat_indices(shape), np.dtype(dtype))
    return uniform_draws.plain(words, impl=impl, shape=shape, dtype=dtype)


@successes.variant("cpu")
def _successes(draws: Array, p: Array) -> Array:
    return computed_once(successes.plain(draws, p))
