"""The backward pass of a fused head that has stored the gradient of its logits."""

import jax
import numpy as np
from jax import Array

from jaxops._core.arrays import cast
from jaxops._core.dispatch import Dispatched
from jaxops._core.types import Tree
from jaxops._heads.linear import Head, Products


@Dispatched
def in_order(first: Tree, then: Tree) -> tuple[Tree, Tree]:
    """Returns its arguments. A back end may finish `first` before anything uses `then`."""
    return first, then


def multiply_out(
    d_logits: Array, scale: Array, head: Head, products: Products, wants: Head, dtype: np.dtype
) -> Head:
    """Returns a head's gradients from `scale * d_logits`. The kernel's is in `dtype`."""
    scaled = scale * cast(d_logits, products.wide)
    d_x = products.scaled_d_x(scale, d_logits, head.kernel) if wants.x else None
    # A kernel that was gathered is freed after `d_x`, and its gradient can take its place.
    d_x, rounded = in_order(
        jax.tree.map(lambda d: cast(d, head.x.dtype), d_x), cast(scaled, products.backward)
    )
    d_kernel = products.d_kernel(head.x, rounded, dtype) if wants.kernel else None
    return Head(d_x, d_kernel, scaled if wants.bias else None)
