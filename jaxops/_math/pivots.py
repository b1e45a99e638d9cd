"""A softmax whose denominator leaves out one class, the pivot, so that `1 - p` does not cancel."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxops._base.arrays import slope_only
from jaxops._base.types import Tree
from jaxops._math.hints import stored
from jaxops._math.logits import Logits
from jaxops._math.products import underflow_absorbs_inf
from jaxops._math.softmax import Normalizer, centred, depth_sum, exponentials, rival_sum
from jaxops._math.special import exp_nonpositive


class Pivoted(NamedTuple):
    """The statistics of each row. Without labels, there is only the normalizer."""

    normalizer: Normalizer
    pivot: Tree = None
    at_pivot: Tree = None  # Its exponential.
    rivals: Tree = None  # The sum of the exponentials but the label's.
    log_p: Tree = None  # The label's log-probability.
    entropy: Tree = None

    def exponentials(self, logits: Logits) -> tuple[Array, Array]:
        """Returns the terms of the denominator, and then those with anything at the label."""
        if self.pivot is None:
            return (exponentials(logits.values, self.normalizer.peak),) * 2
        is_pivot = logits.indices == self.pivot
        others = exponentials(logits.values, self.normalizer.peak, is_pivot)
        e = jnp.where(is_pivot, self.at_pivot, others)
        return e, others if self.entropy is None else e


def around_label(logits: Logits, labels: Array) -> Pivoted:
    """Takes the label as the pivot."""
    entry, peak = _entry_and_peak(logits, labels)
    return _around(logits, peak, entry, labels)


def around_prediction(logits: Logits, labels: Array) -> Pivoted:
    """Takes the largest logit as the pivot, so that a tiny entropy stays accurate too."""
    z, classes = logits.values, logits.classes
    entry, peak = _entry_and_peak(logits, labels)
    predictions = classes.first_largest(logits.unscaled)
    top = logits.at(predictions)
    found = _around(logits, peak, top, predictions)
    rest = found.normalizer.rest
    others = exponentials(z, peak, logits.indices == predictions)
    depth = classes.across_shards(depth_sum(others, z, peak, axes=classes.axes))
    depth += underflow_absorbs_inf(found.at_pivot, slope_only(centred(top, peak)))
    wrong = 1 + (rest - exp_nonpositive(centred(entry, peak)))
    return found._replace(
        rivals=jnp.where(labels == predictions, found.rivals, wrong),
        log_p=found.normalizer.log_probabilities(entry),
        entropy=jnp.log1p(rest) - depth / (1 + rest),
    )


def _entry_and_peak(logits: Logits, labels: Array) -> tuple[Array, Array]:
    # Once the entry is read, the logits' gradient can take their place. The maximum orders that.
    entry = logits.at(labels)
    return entry, jnp.maximum(logits.peak(), lax.stop_gradient(entry))


def _around(logits: Logits, peak: Array, entry: Array, pivot: Array) -> Pivoted:
    """Sums the exponentials around the class `pivot`, whose logit is `entry`."""
    z, classes = logits.values, logits.classes
    rivals = rival_sum(exponentials(z, peak, logits.indices == pivot), axes=classes.axes)
    rivals = stored(classes.across_shards(rivals))
    normalizer = Normalizer.around_label(entry, peak, rivals)
    own = exp_nonpositive(centred(entry, peak))
    return Pivoted(normalizer, pivot, own, rivals, normalizer.log_probabilities(entry))
