"""Chooses how a head gets its gradients.

| plan | the forward pass keeps | the backward pass | products |
| --- | --- | --- | --- |
| accumulate | the gradients of `x` and kernel, summed chunk by chunk | scales them | 3 |
| store | the logits' gradient, in bfloat16 where that is allowed | multiplies it out | 3 |
| recompute | a few numbers per token | makes the logits again, by classes | 4 |

What is kept has a type, so the choice is made while tracing, before the platform is known.
"""

import math
from collections.abc import Sequence
from typing import Literal

import numpy as np

from jaxops._base.trees import any_leaf
from jaxops._heads.linear import Head
from jaxops._heads.objective import Given
from jaxops._heads.options import Options

Plan = Literal["accumulate", "store", "recompute"]
_MOST_STORED_BYTES = 2**32  # Per device.


def stored_dtype(options: Options, heads: Sequence[Head], wanted: Sequence[Head]) -> np.dtype:
    """Returns the dtype in which "store" keeps the logits' gradient."""
    pairs = zip(options.products(heads), wanted, strict=True)
    return max((each.backward for each, wants in pairs if any(wants)), key=lambda d: d.itemsize)


def stored_classes(options: Options, heads: Sequence[Head], wanted: Sequence[Head]) -> int:
    """Returns the width of the stored rows. A GPU would copy bfloat16 rows to align them."""
    classes = options.logits_shape(heads)[-1]
    aligns = stored_dtype(options, heads, wanted).itemsize == 2 and options.possible_shards == 1
    return -(-classes // 8) * 8 if aligns else classes


def choose_plan(
    options: Options,
    heads: Sequence[Head],
    wanted: Sequence[Head],
    given: Given,
    packed: bool,
) -> tuple[Plan, str]:
    """Returns the plan and the reason. `wanted` and `given` flag the gradients asked for."""
    if not options.one_loss_per_token:
        return "recompute", "the other plans need one loss per token"
    live = [i for i, head in enumerate(wanted) if any(head)]
    outputs = sorted(set(map(options.output_of, live)))
    if len(outputs) != 1 or any_leaf(given.broadcast):
        return "recompute", "the other plans give the gradients of one head, and no others"
    (output,) = outputs
    head, wants, products = heads[output], wanted[output], options.products(heads)[output]
    if wants.bias and math.prod(head.bias.shape[:-1]) != 1:
        return "recompute", "each sequence has a bias of its own"

    tokens, hidden = math.prod(head.x.shape[:-1]), head.x.shape[-1]
    classes = head.kernel.shape[products.class_axis]
    is_static = all(isinstance(size, int) for size in (tokens, hidden, classes))
    if is_static and options.optimize != "memory" and options.chunk_size is None:
        if classes <= 4 * hidden and tokens * classes <= 2**25:
            return "store", "the logits are too few for chunks to save memory"
        if classes <= 2 * hidden and head.x.dtype != products.wide:
            return "store", "the logits are no larger than a float32 gradient of `x`"
    kernel_dtype = head.kernel.dtype if options.optimize == "memory" else products.operand
    converts_kernel = kernel_dtype != products.backward
    sums_tokens = any(wanted[i].kernel or wanted[i].bias for i in live)
    copies_kernel = converts_kernel or options.gathers_by_blocks
    if not (wants.kernel or copies_kernel) and (options.summed or not sums_tokens):
        return "accumulate", "the kernel is frozen, so nothing large is summed"
    if options.optimize == "memory":
        return "recompute", "it holds nothing of the size of the kernel or the logits"
    if not is_static:
        return "accumulate" if options.summed else "recompute", "the sizes are symbolic"

    # A narrow kernel's gradient is summed in an array of twice its size, which each chunk reads.
    is_wide = head.kernel.dtype == products.wide
    sum_pays = tokens >= (hidden if is_wide else min(max(8192, 4 * hidden), 16 * hidden))
    # To stop early, "store" too must sum that gradient chunk by chunk.
    sum_pays |= packed and 2 * tokens >= 3 * hidden
    if options.summed and sum_pays and options.devices in (None, 1):
        return "accumulate", "the tokens are many enough to pay for a sum of the kernel's size"
    # From here on, accumulating is a last resort: on a mesh it communicates once per chunk.
    if (options.chunk_size or tokens) >= tokens:
        if options.optimize == "speed":
            return "store", "it needs the fewest products"
        stored = stored_dtype(options, heads, wanted)
        stored_bytes = tokens * classes * stored.itemsize // (options.devices or 1)
        is_small = stored != products.wide or tokens < hidden
        if is_small and stored_bytes <= _MOST_STORED_BYTES and not converts_kernel:
            return "store", "the logits' gradient is in bfloat16 or smaller than the kernel"
    if options.summed and (sum_pays or options.optimize == "speed"):
        return "accumulate", "the logits' gradient may not be stored, and a sum saves a product"
    return "recompute", "neither the logits' gradient nor a sum of the kernel's size would pay"
