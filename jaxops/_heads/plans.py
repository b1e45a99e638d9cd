"""Chooses how a head gets its gradients.

| plan | the forward pass keeps | the backward pass | products |
| --- | --- | --- | --- |
| accumulate | the gradients of `x` and kernel, summed chunk by chunk | scales them | 3 |
| store | the logits' gradient, in half precision where that is allowed | multiplies it out | 3 |
| recompute | a few numbers per token | makes the logits again, by classes | 4 |

What is kept has a type, so the choice is made while tracing.
"""

import math
from collections.abc import Sequence

import numpy as np

from jaxops._base.trees import any_leaf
from jaxops._heads.linear import Head, Products
from jaxops._heads.objective import Given
from jaxops._heads.options import Options
from jaxops._heads.tuning import Plan, likely_tuning

_MOST_STORED_BYTES = 2**32  # Per device.


def gradient_dtype(options: Options, heads: Sequence[Head], wanted: Sequence[Head]) -> np.dtype:
    """Returns the dtype to which the logits' gradient may be rounded."""
    pairs = zip(options.products(heads), wanted, strict=True)
    return max((each.backward for each, wants in pairs if any(wants)), key=lambda d: d.itemsize)


def padding_for(plan: Plan, options: Options, heads: Sequence[Head], wanted: Sequence[Head]) -> int:
    """Returns how many classes to append, once, where each product would otherwise do that."""
    if plan == "recompute" or options.optimize == "memory" or options.possible_shards > 1:
        return 0
    classes, tuning = options.logits_shape(heads)[-1], likely_tuning()
    pads = tuning.pads_classes and gradient_dtype(options, heads, wanted).itemsize == 2
    return -classes % 128 if pads and classes % 8 else 0


def choose_plan(
    options: Options, heads: Sequence[Head], wanted: Sequence[Head], given: Given, packed: bool
) -> tuple[Plan, str]:
    """Returns the plan and the reason. `wanted` and `given` flag the gradients asked for."""
    outputs = {options.output_of(i) for i, wants in enumerate(wanted) if any(wants)}
    biases = [head.bias for head, wants in zip(heads, wanted, strict=True) if wants.bias]
    has_others = any_leaf(given.broadcast) or any(math.prod(b.shape[:-1]) != 1 for b in biases)
    if len(outputs) != 1 or has_others or not options.one_loss_per_token:
        return "recompute", "the other plans serve one loss per token and one head's gradients"

    (output,) = outputs
    head, products = heads[output], options.products(heads)[output]
    sizes = math.prod(head.x.shape[:-1]), head.x.shape[-1], head.kernel.shape[products.class_axis]
    is_static = all(isinstance(size, int) for size in sizes)
    kernel_dtype = head.kernel.dtype if options.optimize == "memory" else products.operand
    copies_kernel = kernel_dtype != products.backward or options.gathers_by_blocks
    may_sum = options.summed or not any(wants.kernel or wants.bias for wants in wanted)
    may_store = is_static and options.optimize != "memory"
    may_store = may_store and (options.chunk_size or sizes[0]) >= sizes[0]

    if may_store and options.chunk_size is None and _are_few(*sizes, head.x.dtype != products.wide):
        return "store", "the logits are too few for chunks to save memory"
    if may_sum and not (wanted[output].kernel or copies_kernel):
        return "accumulate", "the kernel is frozen, so nothing large is summed"
    may_sum = options.summed and options.optimize != "memory"
    sum_pays = not is_static or _sum_pays(*sizes[:2], head, products, packed)
    # On a mesh a sum communicates in every chunk, and in float16 it is scaled in every chunk.
    is_dear = options.devices not in (None, 1) or (products.backward == np.float16 and not packed)
    if may_store and (is_dear or not (may_sum and sum_pays)):
        dtype = gradient_dtype(options, heads, wanted)
        fits = sizes[0] * sizes[2] * dtype.itemsize <= _MOST_STORED_BYTES * (options.devices or 1)
        is_small = (dtype != products.wide or sizes[0] < sizes[1]) and not copies_kernel
        if options.optimize == "speed" or (fits and is_small):
            return "store", "the logits' gradient is small enough to keep"
    if may_sum and (sum_pays or options.optimize == "speed"):
        return "accumulate", "the tokens are many enough to pay for a sum of the kernel's size"
    return "recompute", "neither the logits' gradient nor a sum of the kernel's size may be kept"


def _are_few(tokens: int, hidden: int, classes: int, is_narrow: bool) -> bool:
    """Tells whether the logits are small, or no larger than a float32 gradient of `x`."""
    is_small = classes <= 4 * hidden and tokens * classes <= 2**25
    return is_small or (is_narrow and classes <= 2 * hidden)


def _sum_pays(tokens: int, hidden: int, head: Head, products: Products, packed: bool) -> bool:
    """A narrow kernel's gradient is summed at twice its size, and each chunk reads that."""
    if head.kernel.dtype == products.wide:
        return tokens >= hidden
    if packed:  # To stop early, "store" too must sum that gradient chunk by chunk.
        return 2 * tokens >= 3 * hidden
    return tokens >= min(max(8192, 4 * hidden), 16 * hidden)
