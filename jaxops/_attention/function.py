"""The public function."""

from typing import Any, Literal, TypedDict, Unpack, overload

from jax import Array
from jax.lax import PrecisionLike

from jaxops._attention.arguments import (
    Arguments,
    Implementation,
    Statics,
    Window,
    as_operands,
    check_arguments,
    check_not_ambiguous,
)
from jaxops._attention.attend import attend
from jaxops._attention.cudnn.choice import choose
from jaxops._attention.operands import like_query
from jaxops._base.compiling import always_jit, operator_scope
from jaxops._base.sharding import with_auto_axes
from jaxops._base.types import Input


def attention(arguments: Arguments, statics: Statics) -> tuple[Any, Any]:
    """Returns the result and the logsumexp, or two Nones under `only_on_cudnn` without cuDNN."""

    def run(arguments: Arguments) -> tuple[Array | None, Array | None]:
        operands = as_operands(arguments, statics)
        method = choose(operands, statics)
        if method.cudnn is None and statics.only_on_cudnn:
            return None, None
        result, logsumexp = attend(operands, method=method)
        shape = arguments.query.shape[:-1]
        return result.reshape(*shape, result.shape[-1]), like_query(logsumexp).reshape(shape)

    axes = range(arguments.query.ndim - 1)
    with operator_scope("dot_product_attention"):
        return with_auto_axes(run, arguments, result_axes=[axes, axes])


@always_jit("statics")
def _dot_product_attention(arguments: Arguments, statics: Statics) -> Array | tuple[Array, Array]:
    result, logsumexp = attention(arguments, statics)
    return (result, logsumexp) if statics.return_logsumexp else result


class _Keywords(TypedDict, total=False):
    scale: Input | None
    is_causal: bool
    query_seq_lengths: Input | None
    key_value_seq_lengths: Input | None
    local_window_size: Window
    query_offset: Input
    segment_ids: Input | tuple[Input, Input] | None
    softcap: Input | None
    sinks: Input | None
    dropout_key: Input | None
    dropout_rate: Input
    broadcast_dropout: bool
    precision: PrecisionLike
    implementation: Implementation


@overload
def dot_product_attention(
    query: Input,
    key: Input,
    value: Input,
    bias: Input | None = None,
    mask: Input | None = None,
    *,
    return_logsumexp: Literal[False] = False,
    **keywords: Unpack[_Keywords],
) -> Array: ...
@overload
def dot_product_attention(
    query: Input,
    key: Input,
    value: Input,
    bias: Input | None = None,
    mask: Input | None = None,
    *,
    return_logsumexp: bool,
    **keywords: Unpack[_Keywords],
) -> tuple[Array, Array] | Any: ...
def dot_product_attention(
    query: Input,
    key: Input,
    value: Input,
    bias: Input | None = None,
    mask: Input | None = None,
    *,
    scale: Input | None = None,
    is_causal: bool = False,
    query_seq_lengths: Input | None = None,
    key_value_seq_lengths: Input | None = None,
    local_window_size: Window = None,
    query_offset: Input = 0,
    segment_ids: Input | tuple[Input, Input] | None = None,
    softcap: Input | None = None,
    sinks: Input | None = None,
    dropout_key: Input | None = None,
    dropout_rate: Input = 0.0,
    broadcast_dropout: bool = False,
    precision: PrecisionLike = None,
    implementation: Implementation = None,
    return_logsumexp: bool = False,
) -> Array | tuple[Array, Array]:
    r"""Averages the values for each query, under the softmax of its scores with the keys.

    $$y_i = \sum_j p_{ij} \, v_j \qquad
    p_{ij} = \text{softmax}_j \big(\text{cap}(\text{scale} \cdot q_i \cdot k_j) + b_{ij}\big)$$

    It works through the scores in tiles, skips those in which nothing is visible, and makes them
    again in the backward pass, so its memory grows with the lengths and not with their product.
    The arguments that `jax.nn.dot_product_attention` has mean the same. Query `i` stands at
    `p = i + query_offset`, and sees key `j` if every rule that is given allows it. A query that
    sees no key gives 0. One whose visible scores hold NaN or `+inf`, or have all overflowed to
    `-inf`, gives NaN. `bias`, `scale`, `softcap` and `sinks` get their gradients.

    Args:
        query: Of shape `[..., T, N, H]`: any batch axes, length, heads and width.
        key: Of shape `[..., S, K, H]`. `K` divides `N`, and head `n` reads key head `n // (N / K)`.
        value: Of shape `[..., S, K, V]`.
        bias: Floats that broadcast to `[..., N, T, S]`, added to the scores. `-inf` hides a key.
        mask: Booleans that broadcast to `[..., N, T, S]`. False hides a key. One per sequence
            is `mask[:, None]`: of three axes, the first is the heads'. If the batch has that size
            too, such a mask or bias is ambiguous, and raises.
        scale: A finite scalar. The default is `1 / sqrt(H)`.
        is_causal: Whether only keys `j <= p` are visible.
        query_seq_lengths: Integers of shape `[...]`. Later queries see nothing, and may hold NaN.
        key_value_seq_lengths: The same for keys and values. A NaN that only another rule hides
            may spread.
        local_window_size: `(left, right)` allows `p - left <= j <= p + right`. One number stands
            for both, and None leaves a side open. A model's "window of W" is `(W - 1, 0)`.
        query_offset: An integer or integers of shape `[...]`, for a cache of keys.
        segment_ids: Integers of shape `[..., T]`, or a pair for queries and keys. Only equal ids
            see each other.
        softcap: Maps the scores to `softcap * tanh(score / softcap)`, before the bias.
        sinks: Of shape `[N]`. Each head gets one more score, whose value is 0.
        dropout_key: A PRNG key. It is needed unless `dropout_rate` is the constant 0 or 1.
        dropout_rate: The share of weights to drop. The mask is that of `dropout` on
            `[..., N, T, S]`, which is Flax's.
        broadcast_dropout: Whether all heads and sequences share one mask of shape `[T, S]`.
        precision: The precision of the matrix products, as in `jnp.matmul`.
        implementation: "xla" is ours, in plain JAX. "cudnn" is NVIDIA's kernel, and raises where
            that does not apply. None takes it where it applies and has passed a check on your GPU.
        return_logsumexp: Whether to return the logarithm of the softmax's denominator too.

    Returns:
        An array of shape `[..., T, N, V]`, in the promoted dtype of `query`, `key` and `value`.
        With `return_logsumexp`, a pair of that and `[..., T, N]` in at least float32, which has
        its gradient, includes the sinks, and is `-inf` for a query that sees nothing.

    References:
        Vaswani et al., arXiv:1706.03762. Dao et al., arXiv:2205.14135, for the tiles.

    Example:
        >>> value = jnp.array([1.0, 2.0, 4.0, 8.0]).reshape(4, 1, 1)
        >>> print(jaxops.dot_product_attention(0 * value, value, value, is_causal=True).ravel())
        [1.     1.5    2.3333 3.75  ]
    """
    arguments, statics = check_arguments(**locals())
    check_not_ambiguous(arguments)
    return _dot_product_attention(arguments, statics)
