"""Sizes the pieces in which a head walks its logits."""

import math
from collections.abc import Callable
from typing import Literal, NamedTuple

from jax import Array

from jaxops._base.settings import likely_platform
from jaxops._base.types import Shape
from jaxops._heads.options import Options

Plan = Literal["accumulate", "store", "recompute"]
_LOGITS_PER_BLOCK = 2**24  # Per device.


def _tokens_per_chunk(plan: Plan, hidden: int, classes: int, outputs: int) -> int:
    """Suggests a size that pays for reading the kernel, and for updating its gradient."""
    least = {"accumulate": 2048 // outputs, "store": 1024}.get(plan, 256)
    return max(least, 2**26 // (max(classes, 2 * hidden) * outputs) // 128 * 128)


class Counted(NamedTuple):
    """A walk over packed tokens that may stop after the `needed` rows, in steps of `size`."""

    needed: Array
    size: int


class Tuning(NamedTuple):
    """What suits a platform. The default is the plain form, which JAX can differentiate."""

    tokens_per_chunk: Callable[[Plan, int, int, int], int] = _tokens_per_chunk
    least_classes: int = 2048  # In a block.
    least_counted: int | None = None  # The tokens in a step. None walks them all.
    takes_shortcuts: bool = False  # See `Objective.shortcut`.
    rounds_float16: bool = False  # Whether the backward products gain by it.
    pads_classes: bool = False  # Whether a half-precision product wants a multiple of 8.

    def counted(self, needed: Array | None, tokens: Shape, options: Options) -> Counted | None:
        """Returns how to stop early. The steps are small, since `needed` is rounded up to one."""
        if needed is None or self.least_counted is None:
            return None
        groups = math.prod(tokens[:-1])
        if options.chunk_size is not None:
            return Counted(needed, options.chunk_size // groups)
        least = self.least_counted * (options.devices or 1) // groups
        return Counted(needed, max(least, tokens[-1] // 16, 128) // 128 * 128)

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

    def block_size(self, options: Options, logits: Shape, counted: Counted | None) -> int:
        """Returns how many classes a block of logits that are made again has."""
        tokens, classes, least = math.prod(logits[:-1]), logits[-1], self.least_classes
        if counted:  # Each chunk reads and writes its gradient of `x` once per block.
            least *= min(math.ceil(logits[-2] / counted.size), 4)
        if not isinstance(tokens * classes, int) or not tokens:
            return least
        fitting = _LOGITS_PER_BLOCK * (options.devices or 1) // (tokens * options.outputs)
        size = max(fitting // 128 * 128, least)
        if tokens * classes > 2**22:
            size = min(size, max(classes // 8 // 128 * 128, 128))
        return min(size, options.chunk_size * classes // tokens) if options.chunk_size else size


PLAIN = Tuning()
TUNINGS: dict[str, Tuning] = {}  # The back ends enter theirs by platform.


def likely_tuning() -> Tuning:
    """Returns the tuning for a choice that must be made while tracing."""
    return TUNINGS.get(likely_platform(), PLAIN)
