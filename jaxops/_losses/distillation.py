"""Losses that teach a student its teacher's distribution."""

from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import PrecisionLike

from jaxops._core.arrays import cast, with_rank, working_dtype
from jaxops._core.checks import (
    UNIT_INTERVAL,
    as_axis,
    as_mask,
    as_real,
    as_scalar,
    check_broadcasts_to,
    concrete,
    shape_of,
)
from jaxops._core.compiling import always_jit
from jaxops._core.sharding import with_auto_axes
from jaxops._core.types import Input
from jaxops._heads.engine import fused
from jaxops._heads.linear import Head
from jaxops._heads.objective import Both, Given, Objective, on_logits
from jaxops._heads.options import Optimize, Options, check_head, check_options, check_where
from jaxops._losses.divergence import Divergence, divergence_inputs
from jaxops._losses.logits import CrossEntropy, cross_entropy_inputs
from jaxops._losses.on_heads import check_labels, logits_shape, weigh_tokens, without_unusable
from jaxops._losses.samples import per_token, weigh_samples
from jaxops._losses.scalars import Scalars, check_scalars, in_dtype
from jaxops._losses.targets import Reduction, Targets, check_unlabelled, without_axis


def _check_beta(beta: Any) -> Divergence:
    beta = as_scalar("beta", beta, UNIT_INTERVAL)
    if (known := concrete(beta)) is None:
        raise TypeError("`beta` must be a Python number. Under jit, list it in static_argnames.")
    return Divergence(float(known))


@always_jit("objective", "reduction", "axis")
def _distillation_loss(
    logits: tuple[Array, Array],
    weights: Any,
    where: Any,
    scalars: Scalars,
    objective: Divergence,
    reduction: Reduction,
    axis: int,
) -> Array:
    def loss(logits: tuple[Array, ...], weights: Any, where: Any, scalars: Scalars) -> Array:
        dtype, shape = working_dtype(*(z.dtype for z in logits)), logits[0].shape
        if dtype == np.float64:
            logits = tuple(cast(z, dtype) for z in logits)
        scalars, validity = in_dtype(scalars, dtype)
        samples = weigh_samples(weights, without_axis(shape, axis), reduction, dtype)
        where = None if where is None else with_rank(where, len(shape))
        share = per_token(samples.factor * validity, shape, axis)
        given = divergence_inputs(share, share == 0, scalars, where)
        return samples.reduce(on_logits(objective, logits, given, axis), reduction)

    kept = without_axis(range(logits[0].ndim), axis) if reduction == "none" else ()
    return with_auto_axes(loss, logits, weights, where, scalars, result_axes=kept)


def distillation_loss(
    logits: Input,
    teacher_logits: Input,
    *,
    beta: float = 0.0,
    temperature: Input = 1.0,
    reduction: Reduction = "mean",
    sample_weights: Input | None = None,
    where: Input | None = None,
    axis: int = -1,
) -> Array:
    r"""The divergence of a student's softmax `Q` from its teacher's, `P`.

    $$\ell = \beta \, \text{KL}(P, M) + (1 - \beta) \, \text{KL}(Q, M) \qquad
    M = \beta P + (1 - \beta) \, Q$$

    That is the generalised Jensen-Shannon divergence. Its ends follow TRL's convention, and are
    not its limits, which are 0: `beta=0` gives `KL(P, Q)`, the usual distillation loss, and
    `beta=1` gives `KL(Q, P)`. No factor `temperature**2` is applied. `0 * log(0)` is 0, and a tiny
    divergence is never negative. The teacher gets its gradient only if it is differentiated.

    Args:
        logits: The student's. Half precision gives a float32 loss.
        teacher_logits: In the shape of `logits`.
        beta: A Python number in [0, 1].
        temperature: A positive scalar that divides both sides' logits. It gets a gradient.
        reduction: "mean", "sum" or "none". The mean divides by the sum of `sample_weights`.
        sample_weights: Weights or a boolean mask that broadcast to the samples, from the last
            axis. For samples `[batch, length]`, pass one weight per sequence as `w[:, None]`.
        where: Booleans that broadcast to `logits`. A class where it is False does not exist.
        axis: The class axis.

    Example:
        >>> print(f"{jaxops.distillation_loss(jnp.zeros(2), jnp.log(jnp.array([0.9, 0.1]))):.4f}")
        0.3681
    """
    logits, teacher_logits = as_real("logits", logits), as_real("teacher_logits", teacher_logits)
    shape = shape_of(logits)
    if shape_of(teacher_logits) != shape:
        raise ValueError(
            f"`teacher_logits` must have the shape of `logits`, {shape}, got "
            f"{shape_of(teacher_logits)}. Pad the smaller vocabulary, and pass `where`."
        )
    axis = as_axis("axis", axis, len(shape))
    weights = check_unlabelled(reduction, sample_weights, without_axis(shape, axis)).sample_weights
    where = as_mask("where", where)
    check_broadcasts_to("where", where, shape, "`logits`")
    scalars = check_scalars(temperature=temperature)
    both = (logits, teacher_logits)
    return _distillation_loss(both, weights, where, scalars, _check_beta(beta), reduction, axis)


@always_jit("divergence", "options", "reduction")
def _linear_distillation_loss(
    heads: tuple[Head, ...],
    targets: Targets,
    where: Any,
    scalars: Scalars,
    divergence: Divergence,
    options: Options,
    reduction: Reduction,
) -> Array:
    def loss(heads: tuple[Head, ...], targets: Targets, where: Any, scalars: Scalars) -> Array:
        dtype = working_dtype(*(leaf.dtype for leaf in jax.tree.leaves(heads)))
        shape = logits_shape(heads[0], options)
        scalars, validity = in_dtype(scalars, dtype)
        samples = weigh_tokens(targets, where, shape, options, reduction, dtype)
        heads, unusable = without_unusable(heads, samples.factor == 0, targets)
        factor = jnp.where(unusable, 0, samples.factor) * validity
        where = None if where is None else with_rank(where, len(shape))
        objective: Objective = divergence
        given = divergence_inputs(per_token(factor, shape, len(shape) - 1), None, scalars, where)
        if "label_weight" in scalars:
            labelled = samples._replace(factor=factor * scalars["label_weight"])
            cap = {"softcap": scalars.get("softcap")}
            extra = cross_entropy_inputs(labelled, cap, where, options.classes, shape, in_head=True)
            objective = Both(divergence, CrossEntropy())
            given = Given(*zip(given, extra, strict=True))
        losses, _ = fused(objective, heads, given, options, reduction != "none")
        return samples.reduce(losses, reduction)

    kept = range(heads[0].x.ndim - 1) if reduction == "none" else ()
    return with_auto_axes(loss, heads, targets, where, scalars, result_axes=kept)


def linear_distillation_loss(
    x: Input,
    kernel: Input,
    teacher_x: Input,
    teacher_kernel: Input,
    *,
    beta: float = 0.0,
    temperature: Input = 1.0,
    reduction: Reduction = "mean",
    sample_weights: Input | None = None,
    labels: Input | None = None,
    ignore_index: Input | None = None,
    label_weight: Input = 0.0,
    teacher_bias: Input | None = None,
    teacher_softcap: Input | None = None,
    teacher_transposed: bool = False,
    bias: Input | None = None,
    softcap: Input | None = None,
    where: Input | None = None,
    transposed: bool = False,
    precision: PrecisionLike = None,
    axis_name: Hashable | None = None,
    optimize: Optimize = None,
    chunk_size: int | None = None,
) -> Array:
    r"""`distillation_loss` of two heads, in less memory than their logits would take.

    $$\ell = D(x W + b, \; x_t W_t + b_t) - \text{label weight} \cdot \log q_\text{label}$$

    The heads' hidden widths and dtypes may differ; their tokens and vocabularies may not. A
    teacher that is not differentiated costs one matrix product and no backward work. The arguments
    not listed here are those of `distillation_loss` and `linear_cross_entropy`.

    Args:
        teacher_x: Activations of shape `[..., teacher's hidden]`.
        teacher_kernel: Like `kernel`. It goes with `teacher_bias`, `teacher_softcap` and
            `teacher_transposed`.
        labels: Integers of shape `[...]`, or None.
        ignore_index: A label that masks the whole token.
        label_weight: Adds this times the student's cross-entropy at temperature 1. At least 0.

    Example:
        >>> x, teacher_x = jnp.zeros((1, 2)), jnp.log(jnp.array([[0.9, 0.1]]))
        >>> print(f"{jaxops.linear_distillation_loss(x, jnp.eye(2), teacher_x, jnp.eye(2)):.4f}")
        0.3681
    """
    options = check_options(
        [transposed, teacher_transposed], precision, axis_name, optimize, chunk_size
    )
    student, words = check_head(x, kernel, bias, options)
    teacher, teacher_words = check_head(teacher_x, teacher_kernel, teacher_bias, options, 1)
    tokens = student.x.shape[:-1]
    if (teacher.x.shape[:-1], teacher_words) != (tokens, words):
        raise ValueError(
            f"`teacher_x` and `teacher_kernel` must give the student's logits' shape, "
            f"{(*tokens, words)}, got {(*teacher.x.shape[:-1], teacher_words)}. Pad the smaller "
            "vocabulary, and pass `where`."
        )
    scalars = check_scalars(
        temperature=temperature,
        softcap=softcap,
        teacher_softcap=teacher_softcap,
        label_weight=label_weight,
    )
    if labels is not None:
        given = Targets(labels, ignore_index, None, sample_weights)
        targets, where = check_labels(given, where, reduction, student, words, options)
    elif ignore_index is not None or "label_weight" in scalars:
        raise ValueError("`ignore_index` and `label_weight` need `labels`. Pass them too.")
    else:
        targets, where = (
            check_unlabelled(reduction, sample_weights, tokens),
            check_where(where, words, options),
        )
    heads, divergence = (student, teacher), _check_beta(beta)
    return _linear_distillation_loss(heads, targets, where, scalars, divergence, options, reduction)
