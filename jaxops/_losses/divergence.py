"""The divergence between a student's and a teacher's softmax, as an objective on their logits.

Each side `A` with a weight `w` costs `w * KL(A, M)`. `M` is the other side if `beta` is 0 or 1, and
else their mixture. With `gap = log(M / A)`:

    KL(A, M) = sum(M - A - A * gap)         no term is negative, so a tiny sum stays accurate
    d/dz_A   = -w * A * (gap + KL(A, M))
    d/dz_M   = M - A                        if M is the other side; a mixture's parts add up to 0
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._base.arrays import polynomial
from jaxops._base.types import Shape, Tree
from jaxops._heads.objective import Given, Summary
from jaxops._losses.samples import Samples
from jaxops._losses.shell import RowLoss
from jaxops._math.classes import Classes
from jaxops._math.logits import Adjustment, Logits
from jaxops._math.products import cleared, underflow_absorbs_inf
from jaxops._math.softmax import Normalizer
from jaxops._math.special import exp_nonpositive, expm1_nonpositive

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
class Divergence(RowLoss):
    """The divergence of a student's logits, which come first, from a teacher's."""

    reads = (0, 1)
    beta: float

    def inputs(self, samples: Samples, classes: Classes, shape: Shape) -> Given:
        caps = map(samples.scalars.get, ("softcap", "teacher_softcap"))
        temperature = samples.scalars.get("temperature")
        adjustments = tuple(Adjustment(samples.where, cap, temperature) for cap in caps)
        return Given(samples.factor, adjustments=adjustments)

    def _sides(self, logits: Sequence[Logits], normalizers: Sequence[Normalizer]) -> list[Tree]:
        """Returns the student's side and the teacher's, or None for one without weight."""
        pairs = zip(logits, normalizers, strict=True)
        log_q, log_p = (normalizer.log_probabilities(z.values) for z, normalizer in pairs)
        q, p = exp_nonpositive(log_q), exp_nonpositive(log_p)
        absent = (log_q == -jnp.inf) & (log_p == -jnp.inf)
        ratio = jnp.where(absent, 0, log_q) - jnp.where(absent, 0, log_p)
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

    def summarize(self, logits: Sequence[Logits], given: Given) -> Summary:
        normalizers = [Normalizer.of(z.values, z.peak(), z.classes) for z in logits]
        sides = self._sides(logits, normalizers)
        parts = [side and logits[0].classes.sum(side.terms) for side in sides]
        loss = sum(side.weight * part for side, part in zip(sides, parts, strict=True) if side)
        return Summary(loss, (normalizers, parts))

    def pull(
        self, logits: Sequence[Logits], given: Given, saved: Tree, d_terms: Tree, d_statistics: Tree
    ) -> tuple[Sequence[Array], None]:
        normalizers, parts = saved
        sides = self._sides(logits, normalizers)

        def slope(side: _Side | None, other: _Side, part: Array) -> Array:
            if side is None:
                return d_terms * other.surplus
            own = underflow_absorbs_inf(side.p, side.gap + part)
            return -side.weight * d_terms * cleared(own, given.weights == 0, ~jnp.isfinite(own))

        return list(map(slope, sides, reversed(sides), parts)), None
