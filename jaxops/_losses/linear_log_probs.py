"""A language model's head that scores its labels."""

from collections.abc import Hashable
from typing import Literal, Unpack, overload

from jax import Array
from jax.lax import PrecisionLike
from jax.typing import DTypeLike

from jaxops._base.checks import as_array, as_bool
from jaxops._base.types import Input
from jaxops._heads.options import LowRank, Optimize
from jaxops._losses.logits import CrossEntropy, TokenStats
from jaxops._losses.on_heads import HeadKeywords, head_loss
from jaxops._losses.several_labels import SeveralLabels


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
    x: Input,
    kernel: Input,
    labels: Input,
    *,
    return_stats: Literal[True],
    **keywords: Unpack[_Keywords],
) -> tuple[Array, TokenStats]: ...
@overload
def linear_log_probs(
    x: Input, kernel: Input, labels: Input, *, return_stats: bool, **keywords: Unpack[_Keywords]
) -> Array | tuple[Array, TokenStats]: ...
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
    shape = as_array("labels", labels).shape
    if (has_several := len(shape) == as_array("x", x).ndim > 0) and shape[-1] == 0:
        raise ValueError(f"`labels` must name at least one class per token, got shape {shape}.")
    objective = SeveralLabels if has_several else CrossEntropy
    return head_loss(
        "linear_log_probs",
        objective(as_bool("return_stats", return_stats)),
        x,
        kernel,
        labels,
        reduction="none",
        ignore_index=ignore_index,
        sample_weights=-1.0,  # A log-probability is a loss under this weight.
        scalars={"temperature": temperature, "softcap": softcap},
        bias=bias,
        where=where,
        transposed=transposed,
        dtype=dtype,
        low_rank=low_rank,
        precision=precision,
        axis_name=axis_name,
        optimize=optimize,
        chunk_size=chunk_size,
    )
