"""Splits an axis in two, for the gated linear unit."""

import jax.numpy as jnp
from jax import Array

from jaxops._core.autodiff import apply_rule
from jaxops._core.dispatch import Dispatched
from jaxops._core.types import Tree


@Dispatched
def split_halves(x: Array, *, axis: int) -> list[Array]:
    return jnp.split(x, 2, axis)


@Dispatched
def join_halves(first: Array, second: Array, *, axis: int) -> Array:
    return jnp.concatenate([first, second], axis)


def halves(x: Array, axis: int) -> list[Array]:
    """Splits `x` in two along `axis`. The caller must use both halves."""

    def backward(_: Tree, __: Tree, cotangents: list[Array]) -> tuple[Array]:
        return (join_halves(*cotangents, axis=axis),)

    return apply_rule(lambda _, x: (split_halves(x, axis=axis), None), backward, x)
