"""The cross-entropy of several labels per token, from one pass over the logits.

With a cotangent `g` for each label, the logits' gradient is `sum(g) * p`, less each `g` at its
label. Only the predicted class can have `p` near 1, so only its part is written not to cancel.
"""

import dataclasses
import functools
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

from jaxops._base.trees import sum_of_present
from jaxops._base.types import Tree
from jaxops._heads.objective import Given, Summary
from jaxops._losses.logits import CrossEntropy, Terms, TokenStats
from jaxops._math.logits import Logits
from jaxops._math.pivots import around_prediction


@functools.partial(jnp.vectorize, signature="(n),(k),(k)->(n)")
def _added_at(row: Array, places: Array, amounts: Array) -> Array:
    return row.at[places].add(amounts, mode="promise_in_bounds")


def _places_in(rising: Array, values: Array) -> Array:
    """Bisects. On JAX 0.12.1, `jnp.searchsorted` cannot be lowered inside an opaque function."""
    length, places = rising.shape[0], jnp.zeros_like(values)
    for bit in reversed(range(length.bit_length() if isinstance(length, int) else 30)):
        further = jnp.minimum(places + 2**bit, length - 1)
        fits = rising.at[further].get(mode="promise_in_bounds") <= values
        places = jnp.where(fits, further, places)
    return places


@dataclasses.dataclass(frozen=True)
class SeveralLabels(CrossEntropy):
    """Its labels, weights and terms have a token's labels where the logits have the classes."""

    several_labels = True

    def summarize(self, logits: Sequence[Logits], given: Given) -> Summary:
        (z,) = logits
        softmax = around_prediction(z, z.classes.first_largest(z.unscaled))
        log_p, statistics = softmax.normalizer.log_probabilities(z.at(given.tokens)), None
        if self.with_statistics:
            log_total = softmax.normalizer.log_total
            statistics = TokenStats(log_p, softmax.entropy, log_total, softmax.pivot)
        return Summary(Terms(-log_p), (softmax, None), statistics)

    def pull(
        self, logits: Sequence[Logits], given: Given, saved: Tree, d_terms: Tree, d_statistics: Tree
    ) -> tuple[Sequence[Array], Tree]:
        (z,), (softmax, _), labels = logits, saved, given.tokens
        d_log_p, d_entropy, d_log_total, _ = d_statistics or (None,) * 4
        d_log_p = sum_of_present(d_log_p, None if d_terms is None else -d_terms.labelled)
        if d_log_p is None:
            return super().pull(logits, given._replace(tokens=None), saved, None, d_statistics)
        d_predicted = jnp.where(labels == softmax.pivot, d_log_p, 0).sum(-1, keepdims=True)
        d_others = jnp.where(labels == softmax.pivot, 0, d_log_p)
        d_log_total = sum_of_present(d_log_total, -d_others.sum(-1, keepdims=True))
        d_rows = d_predicted, d_entropy, d_log_total, None
        (d_z,), _ = super().pull(logits, given._replace(tokens=softmax.pivot), saved, None, d_rows)

        present = z.indices.ravel()  # They rise, but have gaps where the vocabulary is split.
        places = _places_in(present, labels)
        found = present.at[places].get(mode="promise_in_bounds") == labels
        return [_added_at(d_z, places, jnp.where(found, d_others, 0))], None
