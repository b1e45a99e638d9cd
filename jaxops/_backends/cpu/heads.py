"""The fused heads: smaller pieces, and sums and slices that copy nothing."""

import functools
import math

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.arrays import bits_of
from jaxops._core.checks import is_floating
from jaxops._core.chunks import Chunk, put_part, take_part, walk_chunks
from jaxops._core.sharding import visible_devices
from jaxops._core.types import Function, Tree
from jaxops._heads.backward import sweep_classes
from jaxops._heads.forward import sweep_tokens
from jaxops._heads.linear import add_outer_products, narrow_rows
from jaxops._heads.plans import Plan
from jaxops._heads.stored import multiply_out

_BLOCK = 2**19


def _tokens_per_chunk(plan: Plan, hidden: int, classes: int, heads: int) -> int:
    return max(2**24 // (max(classes, 2 * hidden) * heads), 256, min(hidden // 4, 1024))


for _sweep, _sizes in (
    (sweep_tokens, {"tokens_per_chunk": _tokens_per_chunk}),
    (sweep_classes, {"least_classes": 512}),
    (multiply_out, {}),
):
    _sweep.variant("cpu")(functools.partial(_sweep.plain, least_tokens=256, **_sizes))


@narrow_rows.variant("cpu")
def _narrow_rows(x: Array) -> Array:
    """Hides a transposition. XLA would fold it into a product that it cannot run in bfloat16."""
    return lax.optimization_barrier(x)


@add_outer_products.variant("cpu")
def _add_outer_products(total: Array, x: Array, d_logits: Array, **options: Tree) -> Array:
    """Adds block by block, since XLA cannot add a product in place without a second kernel."""
    transposed, hidden = options["transposed"], x.shape[-1]
    if not all(isinstance(a.size, int) and a.size for a in (total, x)):
        return add_outer_products.plain(total, x, d_logits, **options)
    shards = math.gcd(d_logits.shape[-1], visible_devices(total) or jax.device_count())
    columns = (shards, -1) if shards > 1 else (-1,)
    d_logits = d_logits.reshape(*d_logits.shape[:-1], *columns)
    x = _narrow_rows(jnp.moveaxis(x, -1, 0))  # In float32, the folded product is slower.
    axis = -2 if transposed else -1

    def step(total: Array, block: Chunk) -> tuple[Array, None]:
        part = jnp.tensordot(
            x,
            block.take(d_logits, -1),
            x.ndim - 1,
            precision=options["precision"],
            preferred_element_type=total.dtype,
        )
        part = block.only_fresh(jnp.moveaxis(part, 0, -1) if transposed else part, axis)
        return block.put(total, block.take(total, axis) + part, axis), None

    grouped = total.reshape((*columns, hidden) if transposed else (hidden, *columns))
    width = max(_BLOCK // hidden, 2048)
    return walk_chunks(step, grouped, d_logits.shape[-1], width)[0].reshape(total.shape)


def _on_bits(plain: Function, *arrays: Array, **options: int) -> Array:
    """Slices integers, since to slice a narrow float XLA would convert the whole array."""
    *data, start = arrays
    dtype = data[0].dtype
    if not is_floating(dtype) or dtype.itemsize >= 4:
        return plain(*arrays, **options)
    data, start = lax.optimization_barrier((data, start))  # Or the bits are copied before the loop.
    return lax.bitcast_convert_type(plain(*map(bits_of, data), start, **options), dtype)


for _slicing in (take_part, put_part):
    _slicing.variant("cpu")(functools.partial(_on_bits, _slicing.plain))
