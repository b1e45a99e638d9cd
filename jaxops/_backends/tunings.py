"""How the fused heads walk their logits on each platform."""

import functools

from jaxops._base.opaque import Platform
from jaxops._heads.backward import multiply_out, recompute
from jaxops._heads.forward import sweep_tokens
from jaxops._heads.plans import TUNINGS, Plan, Tuning


def _tokens_in_a_cache(plan: Plan, hidden: int, classes: int, outputs: int) -> int:
    return max(2**24 // (max(classes, 2 * hidden) * outputs), 256, min(hidden // 4, 1024))


def _register(platform: Platform, tuning: Tuning) -> None:
    TUNINGS[platform] = tuning
    for step in (sweep_tokens, multiply_out, recompute):
        step.variant(platform)(functools.partial(step.plain, tuning=tuning))


# On a CPU the passes over the logits are cheap beside the products, and a branch stores more.
_register("cpu", Tuning(_tokens_in_a_cache, least_classes=512, least_counted=256))
_ACCELERATOR = Tuning(least_counted=1024, takes_shortcuts=True, rounds_float16=True)
_register("gpu", _ACCELERATOR._replace(pads_classes=True))
_register("tpu", _ACCELERATOR)
