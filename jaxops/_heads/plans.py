"""Chooses how a head gets its gradients, and the sizes of the pieces in which it works.

| plan | the forward pass keeps | the backward pass | products |
| --- | --- | --- | --- |
| accumulate | the gradients of `x` and kernel, summed chunk by chunk | scales them | 3 |
| store | the logits' gradient, in half precision where that is allowed | multiplies it out | 3 |
| recompute | a few numbers per token | recomputes the logits, by classes | 4 |

The plans have different residuals, so the choice is made while tracing.
"""

import math
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import numpy as np
from jax import Array

from jaxops._base.settings import likely_platform
from jaxops._base.trees import any_leaf
from jaxops._base.types import Shape
from jaxops._heads.linear import Head, Products
from jaxops._heads.objective import LossInputs
from jaxops._heads.options import Options

Plan = Literal["accumulate", "store", "recompute"]
_LOGITS_PER_BLOCK = 2**24  # Per device.
_MOST_STORED_BYTES = 2**32  # Per device.


def _tokens_per_chunk(plan: Plan, hidden: int, classes: int, outputs: int) -> int:
    """Suggests a size that pays for reading the kernel, and for updating its gradient."""
    least = {"accumulate": 2048 // outputs, "store": 1024}.get(plan, 256)
    return max(least, 2**26 // (max(classes, 2 * hidden) * outputs) // 128 * 128)


class EarlyStop(NamedTuple):
    """Tells a loop over packed tokens to stop after the `needed` rows, in steps of `size`."""

    needed: Array
    size: int


class Tuning(NamedTuple):
    """A platform's chunk sizes and optimisations. With the defaults, JAX can differentiate it."""

    tokens_per_chunk: Callable[[Plan, int, int, int], int] = _tokens_per_chunk
    least_classes: int = 2048  # In a block.
    least_step: int | None = None  # The tokens in a step. None never stops early.
    fuses_gradient: bool = False  # See `Objective.fused_value_and_grad`.
    rounds_float16: bool = False  # Whether the backward products gain by it.
    pads_classes: bool = False  # Whether a half-precision product wants a multiple of 8.

    def early_stop(self, needed: Array | None, tokens: Shape, options: Options) -> EarlyStop | None:
        """Returns how to stop early. The steps are small, since `needed` is rounded up to one."""
        if needed is None or self.least_step is None:
            return None
        groups = math.prod(tokens[:-1])
        if options.chunk_size is not None:
            return EarlyStop(needed, options.chunk_size // groups)
        least = self.least_step * (options.devices or 1) // groups
        return EarlyStop(needed, max(least, tokens[-1] // 16, 128) // 128 * 128)

    def chunk_size(
        self, options: Options, plan: Plan, logits: Shape, hidden: int, sums_kernel: bool
    ) -> int:
        """Returns how many tokens a chunk of the forward pass has, over all devices."""
        tokens, classes, devices = math.prod(logits[:-1]), logits[-1], options.devices or 1
        if options.chunk_size is not None or not isinstance(hidden * classes, int):
            return options.chunk_size or 256
        size = self.tokens_per_chunk(plan, hidden, classes, options.outputs)
        if isinstance(tokens, int) and tokens * classes > 2**22:
            size = min(size, max(tokens // (2 * devices) // 128 * 128, 128))
            if plan == "accumulate" and not sums_kernel:  # Small chunks then cost little.
                size = min(size, max(tokens // (8 * devices) // 128 * 128, 256))
        return size * devices

    def block_size(self, options: Options, logits: Shape, stop: EarlyStop | None) -> int:
        """Returns how many classes a block of recomputed logits has."""
        tokens, classes, least = math.prod(logits[:-1]), logits[-1], self.least_classes
        if stop:  # Each chunk reads and writes its gradient of `x` once per block.
            least *= min(math.ceil(logits[-2] / stop.size), 4)
        if not isinstance(tokens * classes, int) or not tokens:
            return least
        fitting = _LOGITS_PER_BLOCK * (options.devices or 1) // (tokens * options.outputs)
        size = max(fitting // 128 * 128, least)
        if tokens * classes > 2**22:
            size = min(size, max(classes // 8 // 128 * 128, 128))
        return min(size, options.chunk_size * classes // tokens) if options.chunk_size else size


DEFAULT_TUNING = Tuning()
TUNINGS: dict[str, Tuning] = {}  # The back ends enter theirs by platform.


def likely_tuning() -> Tuning:
    """Returns the tuning for a choice that must be made while tracing."""
    return TUNINGS.get(likely_platform(), DEFAULT_TUNING)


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
    options: Options,
    heads: Sequence[Head],
    wanted: Sequence[Head],
    inputs: LossInputs,
    packed: bool,
) -> tuple[Plan, str]:
    """Returns the plan and the reason. `wanted` and `inputs` flag the gradients asked for."""
    outputs = {options.output_of(i) for i, wants in enumerate(wanted) if any(wants)}
    biases = [head.bias for head, wants in zip(heads, wanted, strict=True) if wants.bias]
    has_others = any_leaf(inputs.broadcast) or any(math.prod(b.shape[:-1]) != 1 for b in biases)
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
