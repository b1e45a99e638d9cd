"""Gives a special function its exact derivative, whatever formula approximates its value.

A `jax.custom_jvp` would not do, since `scan` drops such a rule after the first derivative.
"""

import functools
from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import Array
from jax.interpreters import ad

from jaxops._base.arrays import mapped_axis_first
from jaxops._base.dispatch import Dispatched
from jaxops._base.opaque import Call
from jaxops._base.primitives import Dims
from jaxops._base.types import Function


class _WithSlope(Dispatched):
    def __init__(self, slope: Function, plain: Function) -> None:
        super().__init__(plain)
        self._slope = slope

    def jvp(
        self, call: Call, primals: Sequence[Array], tangents: Sequence[Array]
    ) -> tuple[list[Array], list[Array]]:
        y, slope = call.bind(*primals), call.apply(self._slope, *primals)
        return [y], [ad.instantiate_zeros(tangents[0]) * slope * jnp.ones_like(y)]

    def batch(self, call: Call, leaves: Sequence[Array], dims: Dims) -> Array:
        pairs = list(zip(leaves, dims, strict=True))
        rank = max(jnp.ndim(x) + (dim is None) for x, dim in pairs)
        return call.bind(*(mapped_axis_first(x, dim, rank) for x, dim in pairs))


def with_slope(slope: Function) -> Callable[[Function], Dispatched]:
    """Declares an elementwise, dispatched function whose derivative is `slope`.

    That is the derivative in the first argument. The other arguments must be constant.
    """
    return functools.partial(_WithSlope, slope)
