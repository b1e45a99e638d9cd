"""The fused heads: products in half precision, and large chunks."""

import numpy as np
from jax import Array, lax

from jaxops._base.arrays import cast, in_float16
from jaxops._base.chunks import empty_like
from jaxops._base.opaque import in_order
from jaxops._base.types import Axes, Tree
from jaxops._heads.engine import use_tuning
from jaxops._heads.linear import product
from jaxops._heads.plans import Tuning


@product.variant("gpu", "tpu")
def _product(
    a: Array, b: Array, *, axes: tuple[Axes, Axes], precision: lax.PrecisionLike, dtype: np.dtype
) -> Array:
    if a.dtype == b.dtype:
        return lax.dot_general(a, b, (axes, ((), ())), precision, dtype)
    (a, of_a), (b, of_b) = ((x, 1.0) if x.dtype == np.float16 else in_float16(x) for x in (a, b))
    return cast(of_a * of_b * lax.dot_general(a, b, (axes, ((), ())), precision, np.float32), dtype)


@in_order.variant("gpu", "tpu")
def _in_order(first: Tree, then: Tree) -> tuple[Tree, Tree]:
    return lax.optimization_barrier((first, then))


@empty_like.variant("gpu")
def _empty_like(x: Array) -> Array:
    return lax.empty(x.shape, x.dtype)


_TUNING = Tuning(least_step=1024, fuses_gradient=True, rounds_float16=True)
use_tuning("gpu", _TUNING._replace(pads_classes=True))
use_tuning("tpu", _TUNING)
