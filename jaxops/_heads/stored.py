"""The backward pass of a fused head that has stored the gradient of its logits."""

import numpy as np
from jax import Array

from jaxops._base.arrays import cast, summed_like
from jaxops._base.chunks import Chunk, Grouping, walk_chunks
from jaxops._base.opaque import Dispatched, in_order
from jaxops._base.sharding import visible_devices
from jaxops._heads.linear import Head, Products, first_classes, sum_of_groups
from jaxops._heads.options import Options
from jaxops._heads.packing import rows_per_step

_SUMS_PER_BLOCK = 2**25


def _in_order_on_a_mesh(first: Array | None, then: Array) -> tuple[Array | None, Array]:
    return (first, then) if visible_devices(then) in (None, 1) else in_order(first, then)


@Dispatched
def multiply_out(
    d_logits: Array,
    scale: Array,
    head: Head,
    needed: Array | None,
    *,
    options: Options,
    products: Products,
    wants: Head,
    dtype: np.dtype,
    least_tokens: int | None = None,
    pads: bool = False,
) -> Head:
    """Returns a head's gradients from `scale * d_logits`. The kernel's is in `dtype`.

    With `least_tokens`, the products stop after `needed` packed rows. The stored rows may be
    padded. With `pads`, so is the kernel; otherwise they are cut.
    """
    classes, d_bias = head.kernel.shape[products.class_axis], None
    if wants.bias:
        d_bias = summed_like(
            scale * cast(first_classes(d_logits, classes, -1), products.wide), head.bias
        )
    if pads:
        head = products.padded(head, d_logits.shape[-1])
    else:
        d_logits = first_classes(d_logits, classes, -1)
    d_x = d_kernel = None
    # A kernel that was gathered is freed after `d_x`, and its gradient can take its place.
    if needed is not None and least_tokens is not None:
        counted = products, needed, rows_per_step(head.x.shape[:-1], least_tokens, options)
        if wants.x:
            d_x = _counted_d_x(d_logits, scale, head, *counted)
        d_x, d_logits = _in_order_on_a_mesh(d_x, d_logits)
        if wants.kernel:
            d_kernel = _counted_d_kernel(d_logits, scale, head.x, *counted, options, dtype)
    else:
        if wants.x:
            d_x = cast(products.scaled_d_x(scale, d_logits, head.kernel), head.x.dtype)
        d_x, rounded = _in_order_on_a_mesh(
            d_x, cast(scale * cast(d_logits, products.wide), products.backward)
        )
        if wants.kernel:
            d_kernel = products.d_kernel(head.x, rounded, dtype)
    if d_kernel is not None:
        d_kernel = first_classes(d_kernel, classes, products.class_axis)
    return Head(d_x, d_kernel, d_bias)


def _counted_d_x(
    d_logits: Array, scale: Array, head: Head, products: Products, needed: Array, size: int
) -> Array:
    def step(_: None, chunk: Chunk) -> tuple[None, Array]:
        factor = chunk.take(scale, -2) if scale.ndim else scale
        d_x = products.scaled_d_x(factor, chunk.take(d_logits, -2), head.kernel)
        return None, cast(d_x, head.x.dtype)

    return walk_chunks(step, None, d_logits.shape[-2], size, -2, needed)[1]


def _counted_d_kernel(
    d_logits: Array,
    scale: Array,
    x: Array,
    products: Products,
    needed: Array,
    size: int,
    options: Options,
    dtype: np.dtype,
) -> Array:
    """Goes by blocks of classes, so that the sum over the chunks is small."""
    classes, axis = d_logits.shape[-1], products.class_axis
    grouping = Grouping.of((classes,), options.possible_shards)
    by_group = grouping.split(d_logits, -1)
    rows = x.ndim - 2

    def of_block(_: None, block: Chunk) -> tuple[None, Array]:
        def step(_: None, chunk: Chunk) -> tuple[None, Array]:
            part = grouping.merge(block.take(chunk.take(by_group, rows), -1), -1)
            factor = chunk.take(scale, -2) if scale.ndim else scale
            rows_of_x = chunk.zero_overlap(chunk.take(x, -2), -2)
            return None, products.d_kernel_of_groups(rows_of_x, factor * cast(part, products.wide))

        d_kernels = walk_chunks(step, None, x.shape[-2], size, needed=needed)[1]
        return None, grouping.split(sum_of_groups(d_kernels, dtype), axis)

    width = max(_SUMS_PER_BLOCK // (x.shape[-1] or 1) // grouping.parts // 128 * 128, 128)
    return grouping.merge(walk_chunks(of_block, None, grouping.rows, width, axis)[1], axis)
