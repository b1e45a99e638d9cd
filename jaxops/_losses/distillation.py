"""Losses that teach a student its teacher's distribution, by the divergence of their softmaxes.

Each side `A` with a weight `w` costs `w * KL(A, M)`. `M` is the other side if `beta` is 0 or 1, and
else their mixture. With `gap = log(M / A)`:

    KL(A, M) = sum(M - A - A * gap)         no term is negative, so a tiny sum stays accurate
    d/dz_A   = -w * A * (gap + KL(A, M))
    d/dz_M   = M - A                        if M is the other side; a mixture's parts add up to 0
"""

import dataclasses
import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import PrecisionLike
from jax.typing import DTypeLike

from jaxops._base.arrays import polynomial
from jaxops._base.checks import (
    UNIT_INTERVAL,
    as_axis,
    as_real,
    as_scalar,
    concrete,
    shape_of,
)
from jaxops._base.trees import sum_of_present
from jaxops._base.types import Input, Shape, Tree
from jaxops._heads.objective import LossInputs, Objective, Summary, Targets
from jaxops._heads.options import LowRank, Optimize, check_heads
from jaxops._losses.cross_entropy import CrossEntropy, Terms
from jaxops._losses.evaluation import loss_on_logits
from jaxops._losses.on_heads import loss_on_heads
from jaxops._losses.targets import (
    Reduction,
    as_targets,
    check_scalars,
    check_weights,
    check_where,
    without_axis,
)
from jaxops._math.denominators import Classes, SplitDenominator
from jaxops._math.logits import Adjustment, Logits
from jaxops._math.special import cleared, exp_nonpositive, expm1_nonpositive, underflow_absorbs_inf

_NEAR = 0.25
# (exp(gap) - 1 - gap) / gap**2, for gaps under `_NEAR`. float32 needs the last six.
_SERIES = tuple(1 / math.factorial(k) for k in range(13, 1, -1))


class _Side(NamedTuple):
    weight: float
    p: Array
    mixed: Array
    gap: Array

    def _is_near_and_curve(self) -> tuple[Array, Array]:
        near = jnp.abs(self.gap) < _NEAR
        gap = jnp.where(near, self.gap, 0)
        return near, gap * gap * polynomial(gap, _SERIES[-6 if gap.dtype == np.float32 else 0 :])

    @property
    def surplus(self) -> Array:
        """The difference `M - A`."""
        near, curve = self._is_near_and_curve()
        return jnp.where(near, self.p * (jnp.where(near, self.gap, 0) + curve), self.mixed - self.p)

    @property
    def terms(self) -> Array:
        near, curve = self._is_near_and_curve()
        far = self.mixed - self.p - self.p * jnp.where(jnp.isinf(self.gap), 0, self.gap)
        return jnp.where(near, self.p * curve, jnp.where(self.gap == -jnp.inf, jnp.inf, far))


@dataclasses.dataclass(frozen=True)
class Divergence(Objective):
    """The divergence of a student's logits, which come first, from a teacher's."""

    reads = (0, 1)
    beta: float

    def prepare(
        self, weights: Array, targets: Targets, classes: Classes, shape: Shape
    ) -> LossInputs:
        caps = map(targets.scalars.get, ("softcap", "teacher_softcap"))
        temperature = targets.scalars.get("temperature")
        adjustments = tuple(Adjustment(targets.where, cap, temperature) for cap in caps)
        return LossInputs(weights, adjustments=adjustments)

    def _sides(
        self, logits: Sequence[Logits], denominators: Sequence[SplitDenominator]
    ) -> list[_Side | None]:
        """Returns the student's side and the teacher's, or None for one without weight."""
        pairs = zip(logits, denominators, strict=True)
        log_q, log_p = (denominator.log_probabilities(z.values) for z, denominator in pairs)
        q, p = exp_nonpositive(log_q), exp_nonpositive(log_p)
        exists = (log_q != -jnp.inf) | (log_p != -jnp.inf)
        ratio = jnp.where(exists, log_q, 0) - jnp.where(exists, log_p, 0)
        if self.beta == 0:
            return [None, _Side(1.0, p, q, ratio)]
        if self.beta == 1:
            return [_Side(1.0, q, p, -ratio), None]
        q_leads = ratio >= 0
        distance = jnp.where(q_leads, ratio, -ratio)
        lesser_share = jnp.where(q_leads, self.beta, jnp.full_like(ratio, 1 - self.beta))
        over_greater = jnp.log1p(lesser_share * expm1_nonpositive(-distance))
        mixed = self.beta * p + (1 - self.beta) * q
        return [
            _Side(1 - self.beta, q, mixed, over_greater + jnp.where(q_leads, 0, distance)),
            _Side(self.beta, p, mixed, over_greater + jnp.where(q_leads, distance, 0)),
        ]

    def summarize(self, logits: Sequence[Logits], inputs: LossInputs) -> Summary:
        denominators = [SplitDenominator.of(z.values, z.peak(), z.classes) for z in logits]
        sides = self._sides(logits, denominators)
        parts: list[Tree] = [side and logits[0].classes.sum(side.terms) for side in sides]
        pairs = zip(sides, parts, strict=True)
        loss = sum_of_present(*(side.weight * part for side, part in pairs if side))
        return Summary(loss, (denominators, parts))

    def vjp(
        self,
        logits: Sequence[Logits],
        inputs: LossInputs,
        residuals: Tree,
        d_terms: Array,
        d_statistics: None,
    ) -> tuple[Sequence[Array], None]:
        denominators, parts = residuals
        sides = self._sides(logits, denominators)

        def slope(side: _Side | None, other: _Side | None, part: Array) -> Array:
            if side is None:
                assert other is not None
                return d_terms * other.surplus
            own = underflow_absorbs_inf(side.p, side.gap + part)
            return -side.weight * d_terms * cleared(own, inputs.weights == 0, ~jnp.isfinite(own))

        return list(map(slope, sides, reversed(sides), parts)), None


def _check_beta(beta: float) -> Divergence:
    if (known := concrete(as_scalar("beta", beta, UNIT_INTERVAL))) is None:
        raise TypeError("`beta` must be a Python number. Under jit, list it in static_argnames.")
    return Divergence(float(known))


@dataclasses.dataclass(frozen=True)
class Distillation(Objective):
    """A divergence plus the student's cross-entropy. Weights and terms are pairs, in that order."""

    reads = (0, 1, 0)  # The student is read again, without the temperature.
    divergence: Divergence

    def prepare(
        self, weights: Array, targets: Targets, classes: Classes, shape: Shape
    ) -> LossInputs:
        soft = self.divergence.prepare(weights, targets, classes, shape)
        unscaled = {name: value for name, value in targets.scalars.items() if name != "temperature"}
        weights, targets = weights * unscaled["label_weight"], targets._replace(scalars=unscaled)
        hard = CrossEntropy().prepare(weights, targets, classes, shape)
        adjustments = soft.adjustments + hard.adjustments
        return hard._replace(weights=(soft.weights, hard.weights), adjustments=adjustments)

    def summarize(self, logits: Sequence[Logits], inputs: LossInputs) -> Summary:
        soft = self.divergence.summarize(logits[:2], LossInputs(inputs.weights[0]))
        hard = CrossEntropy().summarize(logits[2:], inputs._replace(weights=inputs.weights[1]))
        return Summary((soft.terms, hard.terms), (soft.residuals, hard.residuals))

    def vjp(
        self,
        logits: Sequence[Logits],
        inputs: LossInputs,
        residuals: Tree,
        d_terms: tuple[Array, Terms],
        d_statistics: None,
    ) -> tuple[Sequence[Array], None]:
        soft, hard = (inputs._replace(weights=weights) for weights in inputs.weights)
        d_soft, _ = self.divergence.vjp(logits[:2], soft, residuals[0], d_terms[0], None)
        d_hard, _ = CrossEntropy().vjp(logits[2:], hard, residuals[1], d_terms[1], None)
        return [*d_soft, *d_hard], None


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

    Returns:
        A scalar, or with `reduction="none"` a loss for each row of `logits`.

    References:
        Hinton et al., arXiv:1503.02531. Agarwal et al., arXiv:2306.13649, for `beta`.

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
    scalars = check_scalars(temperature=temperature)
    targets = as_targets(sample_weights=sample_weights, where=where, scalars=scalars)
    check_weights(targets, reduction, without_axis(shape, axis))
    check_where(targets, shape, axis)
    both = logits, teacher_logits
    return loss_on_logits("distillation_loss", _check_beta(beta), both, targets, axis, reduction)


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
    dtype: DTypeLike | None = None,
    low_rank: LowRank | None = None,
    precision: PrecisionLike = None,
    axis_name: Hashable | None = None,
    optimize: Optimize = None,
    chunk_size: int | None = None,
) -> Array:
    r"""Computes the `distillation_loss` of two heads in less memory than their logits would take.

    $$\ell = D(x W + b, \; x_t W_t + b_t) - \text{label weight} \cdot \log q_\text{label}$$

    The heads' hidden widths and dtypes may differ; their tokens and vocabularies may not. A
    teacher that is not differentiated costs one matrix product and no backward work. The arguments
    not listed here are those of `distillation_loss` and `linear_cross_entropy`.

    Args:
        teacher_x: Activations of shape `[..., teacher's hidden]`.
        teacher_kernel: Like `kernel`. It goes with `teacher_bias`, `teacher_softcap` and
            `teacher_transposed`.
        low_rank: The student's adapter.
        labels: Integers of shape `[...]`, or None.
        ignore_index: A label that masks the whole token.
        label_weight: Adds this times the student's cross-entropy at temperature 1. At least 0.

    Returns:
        A scalar, or with `reduction="none"` a loss for each token.

    Example:
        >>> x, teacher_x = jnp.zeros((1, 2)), jnp.log(jnp.array([[0.9, 0.1]]))
        >>> print(f"{jaxops.linear_distillation_loss(x, jnp.eye(2), teacher_x, jnp.eye(2)):.4f}")
        0.3681
    """
    named = {
        "": (x, kernel, bias, transposed),
        "teacher_": (teacher_x, teacher_kernel, teacher_bias, teacher_transposed),
    }
    heads, options = check_heads(named, precision, axis_name, optimize, chunk_size, dtype, low_rank)
    shape, teacher_shape = options.logits_shape(heads), options.logits_shape(heads, 1)
    if teacher_shape != shape:
        raise ValueError(
            f"`teacher_x` and `teacher_kernel` must give the student's logits' shape, {shape}, got "
            f"{teacher_shape}. Pad the smaller vocabulary, and pass `where`."
        )
    scalars = check_scalars(
        temperature=temperature,
        softcap=softcap,
        teacher_softcap=teacher_softcap,
        label_weight=label_weight,
    )
    if labels is None and (ignore_index is not None or "label_weight" in scalars):
        raise ValueError("`ignore_index` and `label_weight` need `labels`. Pass them too.")
    divergence = _check_beta(beta)
    objective = Distillation(divergence) if "label_weight" in scalars else divergence
    targets: dict[str, Any] = {"labels": labels, "ignore_index": ignore_index, "where": where}
    targets |= {"sample_weights": sample_weights, "scalars": scalars}
    return loss_on_heads(
        "linear_distillation_loss", objective, heads, options, reduction, **targets
    )
