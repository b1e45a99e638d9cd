"""A language model's head and loss in one."""

from collections.abc import Hashable
from typing import Any, Literal, Unpack, overload

from jax import Array
from jax.lax import PrecisionLike
from jax.typing import DTypeLike

from jaxops._base.checks import as_bool
from jaxops._base.types import Input
from jaxops._heads.options import LowRank, Optimize
from jaxops._losses.cross_entropy import TokenStats
from jaxops._losses.label_pivot import HeadCrossEntropy
from jaxops._losses.on_heads import HeadKeywords, head_loss
from jaxops._losses.targets import Reduction


class _Keywords(HeadKeywords, total=False):
    reduction: Reduction
    class_weights: Input | None
    sample_weights: Input | None
    label_smoothing: Input
    z_loss: Input


@overload
def linear_cross_entropy(
    x: Input,
    kernel: Input,
    labels: Input,
    *,
    return_stats: Literal[False] = False,
    **keywords: Unpack[_Keywords],
) -> Array: ...
@overload
def linear_cross_entropy(
    x: Input, kernel: Input, labels: Input, *, return_stats: bool, **keywords: Unpack[_Keywords]
) -> tuple[Array, TokenStats] | Any: ...
def linear_cross_entropy(
    x: Input,
    kernel: Input,
    labels: Input,
    *,
    reduction: Reduction = "mean",
    ignore_index: Input | None = None,
    class_weights: Input | None = None,
    sample_weights: Input | None = None,
    label_smoothing: Input = 0.0,
    z_loss: Input = 0.0,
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
    r"""Computes `cross_entropy(x @ kernel + bias, labels)` in less memory than that would take.

    $$z = x W + b \qquad \frac{d\ell}{dx} = \frac{d\ell}{dz} \, W^\top \qquad
    \frac{d\ell}{dW} = x^\top \frac{d\ell}{dz}$$

    Logits and sums accumulate in float32, no gradient is filtered out, and float16 loss scaling
    works. With half-precision inputs at default precision, the logits' gradient may be rounded to
    their dtype, as unfused code does. A gradient that nobody asks for costs nothing. The edges, and
    the options not listed here, are those of `cross_entropy`.

    Tokens that are ignored, or masked by booleans or integers, are not multiplied at all. The
    labels and the mask may be traced. A float weight of 0 is not skipped: it may have a gradient.

    Args:
        x: Activations of shape `[..., hidden]`.
        kernel: Weights of shape `[hidden, vocabulary]`, as in a Flax `Dense`.
        labels: Integers of shape `[...]`.
        sample_weights: Weights or a boolean mask that broadcast to `labels`, from the last axis.
            For labels `[batch, length]`, pass one weight per sequence as `w[:, None]`.
        return_stats: Whether to return `(loss, stats)`, with a `TokenStats` from the same pass.
        bias: Offsets of shape `[vocabulary]`.
        where: Booleans of shape `[vocabulary]`, False at the classes that only pad it.
        transposed: Whether `kernel` is an embedding table, `[vocabulary, hidden]`. It is then
            never copied, as `embedding.T` may be.
        dtype: As in Flax, the products run as if `x` and `kernel` were cast to it. A float32
            kernel keeps a float32 gradient. None promotes, as `x @ kernel` does, so a bfloat16
            model with float32 parameters should pass `dtype=jnp.bfloat16`.
        low_rank: A LoRA adapter `(a, b)`, of shapes `[hidden, r]` and `[r, vocabulary]`. It adds
            `(x @ a) @ b` to the product, and builds nothing of the kernel's size.
        precision: The precision of the matrix products, as in `jnp.matmul`.
        axis_name: Inside `shard_map`, the mesh axis that splits the vocabulary into equal, ordered
            parts. Labels and predictions stay global, and every shard gets the same result.
        optimize: "speed" may keep more in order to multiply less. "memory" holds nothing of the
            size of the kernel or the logits. None chooses by dtype and sizes, and may keep the
            logits' gradient, as the unfused loss does.
        chunk_size: No more than this many tokens' worth of logits exist at once, over all devices.
            Like `optimize`, it changes memory and time, and the result only by rounding.

    Returns:
        A scalar, or with `reduction="none"` a loss for each label. With `return_stats`, a pair of
        that and the statistics.

    Example:
        >>> x, kernel = jnp.ones((2, 3, 4)), jnp.zeros((4, 10))
        >>> print(f"{jaxops.linear_cross_entropy(x, kernel, jnp.zeros((2, 3), int)):.4f}")
        2.3026
    """
    arguments: dict[str, Any] = dict(locals())
    objective = HeadCrossEntropy(as_bool("return_stats", arguments.pop("return_stats")))
    return head_loss("linear_cross_entropy", objective, **arguments)
