"""A fused cross-entropy whose exponentials are taken relative to the label's logit.

The number that is subtracted from the logits is the *pivot*. Usually that is the largest logit,
which takes a pass to find.

With `e = exp(z - z[label])`, 0 at the label, and `S` its sum, the loss is `log1p(S)`. Its gradient
is `e / (1 + S)`, and `-S / (1 + S)` at the label. So one pass over the logits gives `e` and `S`,
and the products can take `e` as it is. A gradient that is to be stored takes a second pass.

If some label is far below its row's largest logit, the chunk is read again, and that row is done
around the largest.
"""

import dataclasses
import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._base.arrays import cast, resized
from jaxops._base.chunks import largest_in_batch
from jaxops._base.types import Function
from jaxops._heads.linear import LogitGradient
from jaxops._heads.objective import LossInputs, Read, Summary
from jaxops._losses.cross_entropy import CrossEntropy, Terms, z_loss_root
from jaxops._math.denominators import exponentials
from jaxops._math.logits import Logits, around_label
from jaxops._math.special import zero_absorbs_nan

# Overflow is too late a test: long before it, `x / (1 + S)` underflows under a small cotangent.
_LARGEST_SUM = 2.0**40
_LARGEST_PIVOT = 2.0**12  # The compiler may round a logit in two ways, and the gap must not show.


class _Softmax(NamedTuple):
    """Each row's softmax. But for the label's, a probability is `share * exp(z - pivot)`."""

    pivot: Array
    share: Array
    log_p: Array  # The label's.
    miss: Array  # `1 - p` of the label.
    log_total: Array
    spread: Array | None  # `Terms.spread`, from label smoothing.
    body: Array | None  # `exp(z - pivot)` as the products take it, or None if they do not.


def _as_body(z: Logits, e: Array, dtype: np.dtype | None, width: int) -> Array | None:
    return None if dtype is None else cast(resized(z.vjp(e)[0], width, -1), dtype)


def _again(z: Logits, read: Read, after: Array) -> Logits:
    """To apply a cap a second time is cheaper than to store its result."""
    return z if z.adjustment.softcap is None else read(after)[0]


def _around_label(
    z: Logits, read: Read, inputs: LossInputs, is_idle: Array | bool, as_body: Function, width: int
) -> tuple[_Softmax, Array]:
    """Returns the softmax, and the rows for which it is safe. An `is_idle` row gets a sum of 0."""
    entry, mass = jnp.where(is_idle, 0, z.at(inputs.labels)), inputs.parameters.mass

    def rivals_in(z: Logits) -> Array:
        return jnp.where(z.is_class(inputs.labels) | is_idle, 0, jnp.exp(z.values - entry))

    # A sum in the body's shape can share its pass.
    rivals, again = z.classes.sum(resized(rivals_in(z), width, -1)), _again(z, read, entry)
    log_p, share, spread = -jnp.log1p(rivals), 1 / (1 + rivals), None
    if mass is not None:
        depth = z.classes.sum(resized(zero_absorbs_nan(mass, z.values - entry), width, -1))
        spread = -depth - z.classes.sum(mass) * log_p
    body, log_total = as_body(again, rivals_in(again)), entry - log_p
    found = _Softmax(entry, share, log_p, rivals * share, log_total, spread, body)
    if body is None:  # `exponentials` makes them again, around a pivot that none exceeds.
        found = found._replace(pivot=log_total, share=share * jnp.exp(log_total - entry))
    return found, (rivals <= _LARGEST_SUM) & (jnp.abs(entry) <= _LARGEST_PIVOT)


def _around_peak(z: Logits, inputs: LossInputs, as_body: Function) -> _Softmax:
    softmax, mass = around_label(z, inputs.labels), inputs.parameters.mass
    denominator, spread = softmax.denominator, None
    if mass is not None:
        spread = -z.classes.sum(zero_absorbs_nan(mass, denominator.log_probabilities(z.values)))
    share, body = 1 / (1 + denominator.rest), as_body(z, softmax.exponentials(z)[1])
    miss, log_total = softmax.rivals * share, denominator.log_total
    return _Softmax(denominator.peak, share, softmax.log_p, miss, log_total, spread, body)


@dataclasses.dataclass(frozen=True)
class HeadCrossEntropy(CrossEntropy):
    """`CrossEntropy` on one integer label per token, without a focal factor."""

    has_fused_gradient = True

    def rank_one(self, inputs: LossInputs) -> tuple[Array, Array] | None:
        mass = inputs.parameters.mass
        return None if mass is None else (-inputs.weights.spread, mass)

    def fused_value_and_grad(
        self, read: Read, inputs: LossInputs, dtype: np.dtype | None, width: int, needs_masked: bool
    ) -> tuple[Summary, LogitGradient]:
        (z,), labels, weights, mass = (
            read(None),
            inputs.labels,
            inputs.weights,
            inputs.parameters.mass,
        )
        is_capped = z.adjustment.softcap is not None
        if mass is not None and (is_capped or math.prod(mass.shape[:-1]) > 1):
            dtype = None  # Smoothing is then not of rank one.
        as_body = functools.partial(_as_body, dtype=dtype, width=width)
        is_idle = False if needs_masked else inputs.masked
        softmax, is_safe = _around_label(z, read, inputs, is_idle, as_body, width)

        def mended(quick: _Softmax) -> _Softmax:
            careful = _around_peak(read(None)[0], inputs, as_body)
            return jax.tree.map(functools.partial(jnp.where, is_safe), quick, careful)

        # With the branches the other way round, the body would be copied.
        with jax.named_scope("every_label_is_near"):
            softmax = lax.cond(~largest_in_batch(~is_safe), lambda quick: quick, mended, softmax)

        terms, of_every_p = Terms(-softmax.log_p, softmax.spread), jnp.zeros_like(softmax.share)
        if mass is not None:
            of_every_p += weights.spread * z.classes.sum(mass)
        if weights.z_loss is not None:
            root = z_loss_root(softmax.log_total, inputs)
            terms = terms._replace(z_loss=root**2)
            of_every_p += 2 * weights.z_loss * root
        factor = (weights.labelled + of_every_p) * softmax.share
        at_label = of_every_p * jnp.exp(softmax.log_p) - weights.labelled * softmax.miss
        # The compiler drops the passes of the statistics that nobody reads.
        summary = self.summarize([z], inputs) if self.with_statistics else Summary(None)
        summary = summary._replace(terms=terms)
        if softmax.body is not None:
            return summary, LogitGradient(softmax.body, factor, z.only(labels).vjp(at_label)[0])
        z = _again(z, read, factor)
        d_values = factor * exponentials(z.values, softmax.pivot)
        d_values = jnp.where(z.is_class(labels), at_label, d_values)
        d_values = d_values if mass is None else d_values - weights.spread * mass
        return summary, LogitGradient(z.vjp(d_values)[0])
