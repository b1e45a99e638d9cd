"""What the fused heads on integer labels share."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._core.arrays import cast, with_rank, working_dtype
from jaxops._core.checks import as_real, nan_unless
from jaxops._core.compiling import always_jit
from jaxops._core.sharding import with_auto_axes
from jaxops._heads.engine import fused
from jaxops._heads.linear import Head
from jaxops._heads.options import Options, check_where, per_word
from jaxops._losses.logits import CrossEntropy, TokenStats, cross_entropy_inputs
from jaxops._losses.samples import Samples, weigh_labelled_samples, weigh_samples
from jaxops._losses.scalars import Scalars, in_dtype
from jaxops._losses.targets import Reduction, Targets, check_labels_exist, check_targets
from jaxops._math.products import zero_absorbs_nan


def check_labels(
    given: Targets, where: Any, reduction: Any, head: Head, words: int, options: Options
) -> tuple[Targets, Any]:
    """The checked targets and `where`."""
    if given.class_weights is not None:
        weights = per_word(
            "class_weights", as_real("class_weights", given.class_weights), words, options
        )
        given = given._replace(class_weights=weights)
    tokens = head.x.shape[:-1]
    targets = check_targets(given, reduction, tokens, options.classes.count(words))
    where = check_where(where, words, options)
    if options.axis_name is None:
        check_labels_exist(where, targets, (*tokens, words), len(tokens))
    return targets, where


def logits_shape(head: Head, options: Options) -> tuple[int, ...]:
    return *head.x.shape[:-1], head.kernel.shape[not options.transposed[0]]


def weigh_tokens(
    targets: Targets,
    where: Any,
    shape: tuple[int, ...],
    options: Options,
    reduction: Reduction,
    dtype: Any,
) -> Samples:
    """`shape` is that of the logits."""
    if targets.labels is None:
        return _divided(weigh_samples(targets.sample_weights, shape[:-1], reduction, dtype))

    def exists(labels: Array) -> Array:
        return options.classes.look_up(cast(where, np.int32), labels) != 0

    check = None if where is None else exists
    return _divided(
        weigh_labelled_samples(targets, options.classes, shape[-1], reduction, dtype, check)
    )


def _divided(samples: Samples) -> Samples:
    """With a mean's divisor in the factors, a stored gradient is rounded once, as it is made."""
    if samples.divisor is None:
        return samples
    return samples._replace(factor=samples.factor / samples.divisor, divisor=None)


def without_unusable(
    heads: Sequence[Head], masked: Array, targets: Targets
) -> tuple[tuple[Head, ...], Array]:
    """Zeroes masked tokens whose logits might not be finite, and tells which those are.

    They would reach a kernel's gradient. An objective then need not look for NaN.
    """
    if not jax.tree.leaves(targets._replace(labels=None)):
        return tuple(heads), jnp.zeros_like(masked)
    tame = (
        jnp.all(jnp.abs(cast(head.x, working_dtype(head.x.dtype))) < 1e18, -1) for head in heads
    )
    unusable = masked & ~functools.reduce(jnp.logical_and, tame)
    return tuple(h._replace(x=jnp.where(unusable[..., None], 0, h.x)) for h in heads), unusable


@always_jit("options", "reduction", "return_stats")
def head_losses(
    head: Head,
    targets: Targets,
    where: Any,
    scalars: Scalars,
    options: Options,
    reduction: Reduction,
    return_stats: bool,
) -> tuple[Array, TokenStats | None]:
    """The cross-entropy of a head, and its statistics if asked for."""

    def run(head: Head, targets: Targets, where: Any, scalars: Scalars) -> tuple[Array, Any]:
        dtype = working_dtype(*(leaf.dtype for leaf in jax.tree.leaves(head)))
        shape = logits_shape(head, options)
        scalars, validity = in_dtype(scalars, dtype)
        samples = weigh_tokens(targets, where, shape, options, reduction, dtype)
        weightless = (samples.class_weight == 0) & (scalars.get("label_smoothing", 0) == 0)
        heads, unusable = without_unusable([head], (samples.factor == 0) | weightless, targets)
        samples = samples._replace(factor=jnp.where(unusable, 0, samples.factor) * validity)
        where = None if where is None else with_rank(where, len(shape))
        given = cross_entropy_inputs(samples, scalars, where, options.classes, shape, in_head=True)
        summed = reduction != "none"
        losses, stats = fused(CrossEntropy(return_stats), heads, given, options, summed)
        if stats is not None:
            counted = samples.counted & ~unusable
            presence = cast(counted, dtype) * validity * nan_unless(samples.labels >= 0, dtype)
            floats = (zero_absorbs_nan(presence, field) for field in stats[:3])
            stats = TokenStats._make((*floats, jnp.where(counted, stats.predictions, -1)))
        return samples.reduce(losses, reduction), stats

    tokens = range(head.x.ndim - 1)
    kept = [tokens if reduction == "none" else (), tokens]
    return with_auto_axes(run, head, targets, where, scalars, result_axes=kept)
