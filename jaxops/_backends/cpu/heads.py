"""The fused heads: bfloat16 products that XLA can run, and sums and slices without copies."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.lax import PrecisionLike

from jaxops._base.arrays import bits_of, cast
from jaxops._base.checks import is_floating
from jaxops._base.chunks import Chunk, put_part, scan_chunks, take_part
from jaxops._base.opaque import Dims, batched_by
from jaxops._base.sharding import likely_devices
from jaxops._base.types import Axes, Function, Shape
from jaxops._heads.engine import use_tuning
from jaxops._heads.linear import add_outer_products, product
from jaxops._heads.plans import Plan, Tuning

_BLOCK = 2**19


def _widened_product(dims: Dims, a: Array, b: Array, **options: object) -> Array:
    return jax.vmap(functools.partial(product.reference, **options), dims)(a, b)


@batched_by(_widened_product)
def _bfloat16_dot(
    a: Array, b: Array, *, axes: tuple[Axes, Axes], precision: PrecisionLike, dtype: np.dtype
) -> Array:
    """Multiplies bfloat16 as it is, in a form that leaves XLA nothing to rearrange.

    XLA decides early whether its library takes such a product, and widens it if not. Were a
    transposition of an operand or of the result folded into it later, nothing could run it.
    """
    count = len(axes[0])
    first, last = tuple(range(count)), tuple(range(a.ndim - count, a.ndim))
    a, of_b = jnp.moveaxis(a, axes[0], last), axes[1]
    if b.ndim > 2:
        b, of_b = jnp.moveaxis(b, of_b, first), first
    a, b = lax.optimization_barrier((a, b))
    result = lax.dot_general(a, b, ((last, of_b), ((), ())), precision, np.float32)
    return cast(lax.optimization_barrier(result), dtype)


@product.variant("cpu")
def _product(a: Array, b: Array, **options: object) -> Array:
    return (_bfloat16_dot if a.dtype == jnp.bfloat16 else product.reference)(a, b, **options)


@add_outer_products.variant("cpu")
def _add_outer_products(total: Array, x: Array, d_logits: Array, **options: Any) -> Array:
    """Adds block by block, since XLA cannot add a product in place without a second kernel."""
    transposed, hidden = options["transposed"], x.shape[-1]
    if not all(isinstance(a.size, int) and a.size for a in (total, x)):
        return add_outer_products.reference(total, x, d_logits, **options)
    shards = math.gcd(d_logits.shape[-1], likely_devices(total))
    columns = (shards, -1) if shards > 1 else (-1,)
    d_logits = d_logits.reshape(*d_logits.shape[:-1], *columns)
    x = lax.optimization_barrier(jnp.moveaxis(x, -1, 0))  # Folded in, it slows the product.
    axis, tokens = -2 if transposed else -1, (tuple(range(1, x.ndim)), tuple(range(x.ndim - 1)))

    def step(total: Array, block: Chunk) -> tuple[Array, None]:
        part = product(
            x,
            block.take(d_logits, -1),
            axes=tokens,
            precision=options["precision"],
            dtype=total.dtype,
        )
        part = block.zero_overlap(jnp.moveaxis(part, 0, -1) if transposed else part, axis)
        return block.put(total, block.take(total, axis) + part, axis), None

    grouped = total.reshape((*columns, hidden) if transposed else (hidden, *columns))
    width = max(_BLOCK // hidden, 2048)
    return scan_chunks(step, grouped, d_logits.shape[-1], width)[0].reshape(total.shape)


def _on_bits(reference: Function, *arguments: Any, **options: Shape) -> Array:
    """Slices integers, since to slice a narrow float XLA would convert the whole array."""
    *data, starts = arguments
    dtype = data[0].dtype
    if not is_floating(dtype) or dtype.itemsize >= 4:
        return reference(*arguments, **options)
    # Without the barrier, the bits are copied before the loop.
    data, starts = lax.optimization_barrier((data, starts))
    return lax.bitcast_convert_type(reference(*map(bits_of, data), starts, **options), dtype)


for _slicing in (take_part, put_part):
    _slicing.variant("cpu")(functools.partial(_on_bits, _slicing.reference))


def _tokens_in_a_cache(plan: Plan, hidden: int, classes: int, outputs: int) -> int:
    return max(2**24 // (max(classes, 2 * hidden) * outputs), 256, min(hidden // 4, 1024))


# The passes over the logits are cheap beside the products, and a branch stores more.
use_tuning("cpu", Tuning(_tokens_in_a_cache, least_classes=512, least_step=256))
