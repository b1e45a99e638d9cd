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
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._core.arrays import polynomial
from jaxops._heads.objective import Given, Summary
from jaxops._math.classes import Classes
from jaxops._math.logits import Adjustment, frozen_where, spoilt
from jaxops._math.products import underflow_absorbs_inf, zero_absorbs_nan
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
        """`M - A`."""
        near, curve = self._is_near_and_curve()
        return jnp.where(near, self.p * (jnp.where(near, self.gap, 0) + curve), self.mixed - self.p)

    @property
    def terms(self) -> Array:
        near, curve = self._is_near_and_curve()
        far = self.mixed - self.p - self.p * jnp.where(jnp.isinf(self.gap), 0, self.gap)
        return jnp.where(near, self.p * curve, jnp.where(self.gap == -jnp.inf, jnp.inf, far))


class Tokens(NamedTuple):
    masked: Any
    unshared: Array


@dataclasses.dataclass(frozen=True)
class Divergence:
    """The logits are the student's, then the teacher's. `columns` is an `Adjustment` for each."""

    beta: float

    def _sides(self, zs: Sequence[Array], normalizers: Sequence[Normalizer]) -> list[Any]:
        pairs = list(zip(zs, normalizers, strict=True))
        log_q, log_p = (n.log_probabilities(z) for z, n in pairs)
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

    def summarize(
        self, logits: tuple[Array, ...], given: Given, classes: Classes, differentiated: bool
    ) -> Summary:
        masked = given.tokens.masked if differentiated else None
        pairs = list(zip(given.columns, logits, strict=True))
        zs = [adjust(raw, masked) for adjust, raw in pairs]
        peaks = [adjust.peak(raw, masked, classes) for adjust, raw in pairs]
        normalizers = [Normalizer.of(z, peak, classes) for z, peak in zip(zs, peaks, strict=True)]
        sides = self._sides(zs, normalizers)
        parts = [side and classes.sum(side.terms) for side in sides]
        loss = sum(side.weight * part for side, part in zip(sides, parts, strict=True) if side)
        is_spoilt = spoilt(
            [adjust.existing(raw) for adjust, raw in pairs], given.tokens.masked, classes
        )
        return Summary((loss, is_spoilt), None, (normalizers, parts))

    def pull(
        self, logits: tuple[Array, ...], given: Given, saved: Any, d_terms: Any, d_statistics: Any
    ) -> tuple[tuple[Array, ...], Any]:
        (normalizers, parts), g = saved, d_terms[0]
        pairs = zip(given.columns, logits, strict=True)
        zs, pulls = zip(
            *(adjust.with_pullback(raw, given.tokens.masked) for adjust, raw in pairs), strict=True
        )
        sides = self._sides(zs, normalizers)

        def slope(side: Any, other: Any, part: Any) -> Array:
            if side is None:
                return g * other.surplus
            own = underflow_absorbs_inf(side.p, side.gap + part)
            unused = given.tokens.unshared & ~jnp.isfinite(own)
            return -side.weight * g * jnp.where(unused, 0, own)

        slopes = map(slope, sides, reversed(sides), parts)
        d_logits, d_columns = zip(
            *(pull(d) for pull, d in zip(pulls, slopes, strict=True)), strict=True
        )
        return d_logits, d_columns

    def finish(self, terms: Any, share: Array) -> Array:
        loss, is_spoilt = terms
        return zero_absorbs_nan(frozen_where(is_spoilt, share), loss)


def divergence_inputs(share: Array, masked: Any, scalars: dict[str, Any], where: Any) -> Given:
    caps = map(scalars.get, ("softcap", "teacher_softcap"))
    adjustments = tuple(Adjustment(cap, scalars.get("temperature"), where) for cap in caps)
    return Given(Tokens(masked, share == 0), adjustments, share)
