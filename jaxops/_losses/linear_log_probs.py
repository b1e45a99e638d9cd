"""A language model's head that scores its labels."""

import dataclasses
import functools
from collections.abc import Hashable, Sequence
from typing import Any, Literal, Unpack, overload

import jax.numpy as jnp
from jax import Array
from jax.lax import PrecisionLike
from jax.typing import DTypeLike

from jaxops._base.checks import as_array, as_bool
from jaxops._base.trees import sum_of_present
from jaxops._base.types import Input, Tree
from jaxops._heads.objective import LossInputs, Summary
from jaxops._heads.options import LowRank, Optimize
from jaxops._losses.cross_entropy import CrossEntropy, Terms, TokenStats, token_stats
from jaxops._losses.label_pivot import HeadCrossEntropy
from jaxops._losses.on_heads import HeadKeywords, head_loss
from jaxops._math.logits import Logits, around_prediction


@functools.partial(jnp.vectorize, signature="(n),(k),(k)->(n)")
def _added_at(row: Array, places: Array, amounts: Array) -> Array:
    return row.at[places].add(amounts, mode="promise_in_bounds")


@dataclasses.dataclass(frozen=True)
class SeveralLabels(CrossEntropy):
    """The cross-entropy of several labels per token, which lie along the axis of the classes.

    With a cotangent `g` for each label, the logits' gradient is `sum(g) * p`, less each `g` at its
    label. Only the predicted class can have `p` near 1, so only its part is written not to cancel.
    """

    def summarize(self, logits: Sequence[Logits], inputs: LossInputs) -> Summary:
        (z,) = logits
        softmax = around_prediction(z)
        log_p = softmax.denominator.log_probabilities(z.at(inputs.labels))
        statistics = token_stats(softmax, log_p) if self.with_statistics else None
        return Summary(Terms(-log_p), (softmax, None), statistics)

    def vjp(
        self,
        logits: Sequence[Logits],
        inputs: LossInputs,
        residuals: Tree,
        d_terms: Terms | None,
        d_statistics: TokenStats | None,
    ) -> tuple[Sequence[Array], Tree]:
        (z,), (softmax, _), labels = logits, residuals, inputs.labels
        d_log_p, d_entropy, d_log_total, _ = d_statistics or (None,) * 4
        if d_terms is not None and d_terms.labelled is not None:
            d_log_p = sum_of_present(d_log_p, -d_terms.labelled)
        if d_log_p is None:
            return super().vjp(logits, inputs._replace(labels=None), residuals, None, d_statistics)
        d_predicted = jnp.where(labels == softmax.pivot, d_log_p, 0).sum(-1, keepdims=True)
        d_others = jnp.where(labels == softmax.pivot, 0, d_log_p)
        d_log_total = sum_of_present(d_log_total, -d_others.sum(-1, keepdims=True))
        d_rows = d_predicted, d_entropy, d_log_total, None
        (d_z,), _ = super().vjp(
            logits, inputs._replace(labels=softmax.pivot), residuals, None, d_rows
        )

        present = jnp.asarray(z.indices).ravel()  # They rise, with gaps if the vocabulary is split.
        places = jnp.searchsorted(present, labels, method="scan_unrolled")  # One kernel, no loop.
        places = jnp.minimum(places, present.size - 1)
        found = present.at[places].get(mode="promise_in_bounds") == labels
        return [_added_at(d_z, places, jnp.where(found, d_others, 0))], None


class _Keywords(HeadKeywords, total=False):
    temperature: Input


@overload
def linear_log_probs(
    x: Input,
    kernel: Input,
    labels: Input,
    *,
    return_stats: Literal[False] = False,
    **keywords: Unpack[_Keywords],
) -> Array: ...
@overload
def linear_log_probs(
    x: Input, kernel: Input, labels: Input, *, return_stats: bool, **keywords: Unpack[_Keywords]
) -> tuple[Array, TokenStats] | Any: ...
def linear_log_probs(
    x: Input,
    kernel: Input,
    labels: Input,
    *,
    temperature: Input = 1.0,
    ignore_index: Input | None = None,
    return_stats: bool = False,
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
) -> Array | tuple[Array, TokenStats]:
    r"""Each label's log-probability under a head, in less memory than the unfused form.

    $$z = (x W + b) / T \qquad y = z_\text{label} - \log \sum_j e^{z_j} \qquad
    \frac{dy}{dz_i} = [i = \text{label}] - p_i$$

    It serves DPO, GRPO, PPO and scoring. The order is product, bias, cap, temperature. The other
    arguments are those of `linear_cross_entropy`.

    Args:
        labels: Integers of shape `[...]`, or `[..., k]` for several classes per token from the
            same pass. Classes may repeat. Of the statistics, only `log_probs` has that last axis.
        temperature: Positive. A scalar, or an array of the tokens' rank that broadcasts to them:
            one per sequence is `[batch, 1]`. It gets a gradient.
        ignore_index: A label whose result is 0. A token is ignored if all of its labels are.
        return_stats: Whether to return `(log_probs, stats)`, with a `TokenStats`.

    Returns:
        An array in the shape of `labels`. With `return_stats`, a pair of that and the statistics.

    Example:
        >>> logits = jnp.array([[2.0, 0.0, -1.0]])
        >>> print(jaxops.linear_log_probs(logits, jnp.eye(3), jnp.array([1]), temperature=0.5))
        [-4.0206]
    """
    arguments: dict[str, Any] = dict(locals())
    return_stats = as_bool("return_stats", arguments.pop("return_stats"))
    shape = as_array("labels", labels).shape
    label_axes = shape[-1:] if len(shape) == as_array("x", x).ndim else ()
    if label_axes == (0,):
        raise ValueError(f"`labels` must name at least one class per token, got shape {shape}.")
    objective = (HeadCrossEntropy if label_axes in ((), (1,)) else SeveralLabels)(return_stats)
    # A log-probability is a loss under a weight of -1.
    arguments |= {"reduction": "none", "sample_weights": -1.0, "label_axes": label_axes}
    found = head_loss("linear_log_probs", objective, **arguments)
    if label_axes != (1,):
        return found
    if not return_stats:  # An axis of size 1 was dropped as if it were that of the classes.
        return found[..., None]
    return found[0][..., None], found[1]._replace(log_probs=found[1].log_probs[..., None])
