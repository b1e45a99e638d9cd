"""A language model's head that scores its labels."""

from collections.abc import Hashable
from typing import Any

from jax.lax import PrecisionLike

from jaxops._core.checks import as_bool
from jaxops._core.types import Input
from jaxops._heads.options import Optimize, check_head, check_options
from jaxops._losses.on_heads import check_labels, head_losses
from jaxops._losses.scalars import check_scalars
from jaxops._losses.targets import Targets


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
    precision: PrecisionLike = None,
    axis_name: Hashable | None = None,
    optimize: Optimize = None,
    chunk_size: int | None = None,
) -> Any:
    r"""Each label's log-probability under a head, in less memory than the unfused form.

    $$z = (x W + b) / T \qquad y = z_\text{label} - \log \sum_j e^{z_j} \qquad
    \frac{dy}{dz_i} = [i = \text{label}] - p_i$$

    It serves DPO, GRPO, PPO and scoring. The order is product, bias, cap, temperature. The other
    arguments are those of `linear_cross_entropy`.

    Args:
        labels: Integers of shape `[...]`, which is the shape of the result.
        temperature: A positive scalar. It gets a gradient.
        ignore_index: A label that marks tokens to skip. Their result is 0.
        return_stats: Whether to return `(log_probs, stats)`, with a `TokenStats`.

    Example:
        >>> logits = jnp.array([[2.0, 0.0, -1.0]])
        >>> print(jaxops.linear_log_probs(logits, jnp.eye(3), jnp.array([1]), temperature=0.5))
        [-4.0206]
    """
    options = check_options([transposed], precision, axis_name, optimize, chunk_size)
    head, words = check_head(x, kernel, bias, options)
    # A log-probability is a loss under a weight of -1.
    given = Targets(labels, ignore_index, None, -1.0)
    targets, where = check_labels(given, where, "none", head, words, options)
    scalars = check_scalars(temperature=temperature, softcap=softcap)
    return_stats = as_bool("return_stats", return_stats)
    log_probs, stats = head_losses(head, targets, where, scalars, options, "none", return_stats)
    return (log_probs, stats) if return_stats else log_probs
