"""A language model's head and loss in one, a chunk of tokens at a time.

For a sum or a mean, each chunk's gradients are made while its logits exist, and the backward rule
only scales them: three matrix products, as without fusion. For `reduction="none"` every token has
its own cotangent, so the backward rule makes the logits again: four.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import PrecisionLike

from jaxops._core.arrays import cast, with_rank, working_dtype
from jaxops._core.autodiff import apply_rule
from jaxops._core.checks import Input, as_int, as_real, shape_of
from jaxops._core.chunks import Chunk, Grouping, fold_chunks
from jaxops._core.sharding import visible_devices, with_auto_axes
from jaxops._losses.logits import Options, check_options, sample_losses
from jaxops._losses.samples import (
    Reduction,
    Samples,
    Targets,
    check_targets,
    reduce,
    weigh_labelled_samples,
)

_DEFAULT_LOGITS = 2**24  # Per device and chunk.
_KERNEL_BLOCK = 2**19


class _Head(NamedTuple):
    """The operands. `x` and `samples` are grouped by token: `[*groups, rows, ...]`."""

    x: Any
    samples: Any
    kernel: Any
    bias: Any
    class_weights: Any
    options: Any


class _Plan(NamedTuple):
    rows: int
    vocabulary_groups: int
    precision: Any


def _add_kernel_gradient(total: Array, x: Array, d_logits: Array, plan: _Plan) -> Array:
    """Adds `x.T @ d_logits` block by block; one product would need a second kernel of memory."""
    hidden, vocabulary = total.shape
    groups = plan.vocabulary_groups
    columns = (groups, vocabulary // groups) if groups > 1 else (vocabulary,)
    d_logits = d_logits.reshape(*d_logits.shape[:-1], *columns)
    x = jnp.moveaxis(x, -1, 0)  # Inside the loop, XLA would fold this into a slower product.

    def step(total: Array, block: Chunk) -> Array:
        part = jnp.tensordot(x, block.take(d_logits, -1), x.ndim - 1, precision=plan.precision)
        return block.add(total, part, -1)

    width = max(_KERNEL_BLOCK // max(hidden, 1), 2048)
    updated = fold_chunks(step, total.reshape(hidden, *columns), columns[-1], width)
    return updated.reshape(total.shape)


def _sweep(head: _Head, wanted: _Head, cotangent: Array | None, plan: _Plan) -> tuple[Array, Any]:
    """Each token's loss, and the wanted gradients under `cotangent` (None: ones), unrounded."""
    dtype = head.samples.factor.dtype
    axis = head.x.ndim - 2
    operands, tree = jax.tree.flatten(head)
    flags = jax.tree.leaves(wanted)
    zeros = [
        jnp.zeros_like(x, dtype) if flag else None for x, flag in zip(operands, flags, strict=True)
    ]

    def step(carry: tuple[Array, _Head], chunk: Chunk) -> tuple[Array, _Head]:
        losses, totals = carry
        x, samples = jax.tree.map(lambda a: chunk.take(a, axis), (head.x, head.samples))
        logits = jnp.matmul(x, head.kernel, precision=plan.precision, preferred_element_type=dtype)
        if head.bias is not None:
            logits += with_rank(cast(head.bias, dtype), logits.ndim)
        loss = functools.partial(sample_losses, axis=axis + 1)
        arguments = (logits, samples, head.class_weights, head.options)
        if not any(flags):
            return chunk.add(losses, loss(*arguments), axis), totals

        part, pull = jax.vjp(loss, *arguments)
        losses = chunk.add(losses, part, axis)
        upstream = jnp.ones_like(part) if cotangent is None else chunk.take(cotangent, axis)
        d_logits, d_samples, *d_shared = pull(chunk.only_fresh(upstream, axis))
        d_x, d_kernel, d_bias = totals.x, totals.kernel, totals.bias
        if d_x is not None:
            part = jnp.tensordot(
                d_logits, cast(head.kernel, dtype), (-1, 1), precision=plan.precision
            )
            d_x = chunk.add(d_x, part, axis)
        if d_kernel is not None:
            d_kernel = _add_kernel_gradient(d_kernel, cast(x, dtype), d_logits, plan)
        if d_bias is not None:
            d_bias += jnp.sum(d_logits, tuple(range(axis + 1)))
        d_samples = _update(functools.partial(chunk.add, axis=axis), totals.samples, d_samples)
        d_shared = _update(jnp.add, [totals.class_weights, totals.options], d_shared)
        return losses, _Head(d_x, d_samples, d_kernel, d_bias, *d_shared)

    start = (jnp.zeros_like(head.samples.factor), jax.tree.unflatten(tree, zeros))
    return fold_chunks(step, start, head.x.shape[axis], plan.rows)


def _update(add: Any, totals: Any, parts: Any) -> Any:
    """Applies `add` to the totals that are wanted, which are those that are not None."""
    return jax.tree.map(
        lambda total, part: None if total is None else add(total, part),
        totals,
        parts,
        is_leaf=lambda total: total is None,
    )


def _head_losses(head: _Head, plan: _Plan, summed: bool) -> Array:
    def forward(wanted: tuple[_Head], head: _Head) -> tuple[Array, Any]:
        if summed:
            losses, gradients = _sweep(head, wanted[0], None, plan)
            return jnp.sum(losses), gradients
        return _sweep(head, jax.tree.map(lambda _: False, head), None, plan)[0], head

    def backward(wanted: tuple[_Head], saved: Any, cotangent: Array) -> tuple[_Head]:
        if summed:  # Still in float32, so a loss scale arrives before anything is rounded.
            return (jax.tree.map(lambda gradient: cotangent * gradient, saved),)
        return (_sweep(saved, wanted[0], cotangent, plan)[1],)

    return apply_rule(forward, backward, head)


def _clear_unusable(x: Array, samples: Samples, options: Options) -> tuple[Array, Samples]:
    """Zeroes masked tokens that hold an inf or NaN, which would reach the kernel's gradient."""
    weightless = samples.class_weight == 0
    if options.label_smoothing is not None:
        weightless &= options.label_smoothing == 0
    unusable = ((samples.factor == 0) | weightless) & ~jnp.all(jnp.isfinite(x), -1)
    factor = jnp.where(unusable, 0, samples.factor)
    return jnp.where(unusable[..., None], 0, x), samples._replace(factor=factor)


@functools.partial(jax.jit, static_argnames=("reduction", "precision", "chunk_size"))
def _linear_cross_entropy(
    x: Array,
    kernel: Array,
    bias: Array | None,
    targets: Targets,
    options: Options,
    reduction: Reduction,
    precision: Any,
    chunk_size: int | None,
) -> Array:
    def loss(x: Array, kernel: Array, bias: Any, targets: Targets, options: Options) -> Array:
        dtype = working_dtype(*(a.dtype for a in (x, kernel, bias) if a is not None))
        vocabulary = kernel.shape[1]
        samples, divisor = weigh_labelled_samples(targets, vocabulary, reduction, dtype)
        x, samples = _clear_unusable(x, samples, options)
        if x.dtype != kernel.dtype or dtype == jnp.float64 or x.dtype.itemsize == 1:
            x, kernel = cast(x, dtype), cast(kernel, dtype)

        visible = visible_devices(x, kernel)
        devices = visible or jax.device_count()
        grouping = Grouping.of(x.shape[:-1], devices)
        tokens = chunk_size or _default_chunk_size(kernel.shape) * (visible or 1)
        rows = max(tokens // math.prod(grouping.groups), 1)
        plan = _Plan(rows, math.gcd(vocabulary, devices), precision)

        shared = jax.tree.map(lambda a: cast(a, dtype), (targets.class_weights, options))
        head = _Head(
            grouping.split(x), jax.tree.map(grouping.split, samples), kernel, bias, *shared
        )
        losses = _head_losses(head, plan, summed=reduction != "none")
        return grouping.merge(losses) if reduction == "none" else reduce(losses, divisor, reduction)

    kept = range(x.ndim - 1) if reduction == "none" else ()
    return with_auto_axes(loss, x, kernel, bias, targets, options, result_axes=kept)


def _default_chunk_size(kernel_shape: tuple[int, ...]) -> int:
    hidden, vocabulary = kernel_shape
    return max(_DEFAULT_LOGITS // vocabulary, 256, min(hidden // 4, 1024))


def linear_cross_entropy(
    x: Input,
    kernel: Input,
    labels: Input,
    *,
    bias: Input | None = None,
    reduction: Reduction = "mean",
    ignore_index: Input | None = None,
    class_weights: Input | None = None,
    sample_weights: Input | None = None,
    label_smoothing: Input = 0.0,
    z_loss: Input = 0.0,
    softcap: Input | None = None,
    precision: PrecisionLike = None,
    chunk_size: int | None = None,
) -> Array:
    r"""`cross_entropy(x @ kernel + bias, labels)`, without ever holding all the logits.

    $$z = x W + b \qquad \frac{d\ell}{dx} = \frac{d\ell}{dz} \, W^\top \qquad
    \frac{d\ell}{dW} = x^\top \frac{d\ell}{dz}$$

    Logits and gradients accumulate in float32, and the gradients are rounded only after the
    upstream cotangent is applied, so float16 loss scaling works. No gradient is filtered out. The
    edges, and the options not listed here, are those of `cross_entropy`.

    Args:
        x: Activations of shape `[..., hidden]`.
        kernel: Weights of shape `[hidden, vocabulary]`. For tied embeddings, pass `embedding.T`.
        labels: Integers of shape `[...]`.
        bias: Offsets of shape `[vocabulary]`.
        precision: The precision of the matrix products, as in `jnp.matmul`.
        chunk_size: How many tokens to take at a time, over all devices; None picks a number. It
            need not divide anything. It changes memory and time, and the result only by rounding.

    Example:
        >>> x, kernel = jnp.ones((2, 3, 4)), jnp.zeros((4, 10))
        >>> print(f"{jaxops.linear_cross_entropy(x, kernel, jnp.zeros((2, 3), int)):.4f}")
        2.3026
    """
    x, kernel = as_real("x", x), as_real("kernel", kernel)
    x_shape, kernel_shape = shape_of(x), shape_of(kernel)
    if len(kernel_shape) != 2 or x_shape[-1:] != kernel_shape[:1]:
        raise ValueError(
            f"`x` must have shape [..., hidden] and `kernel` [hidden, vocabulary], got {x_shape} "
            f"and {kernel_shape}. For tied embeddings, pass `embedding.T`."
        )
    if bias is not None and (shape := shape_of(bias := as_real("bias", bias))) != kernel_shape[1:]:
        raise ValueError(f"`bias` must have shape {kernel_shape[1:]}, one per class, got {shape}.")
    if chunk_size is not None and (chunk_size := as_int("chunk_size", chunk_size)) < 1:
        raise ValueError(f"`chunk_size` must be at least 1, or None, got {chunk_size}.")
    given = Targets(labels, ignore_index, class_weights, sample_weights)
    targets = check_targets(given, reduction, x_shape[:-1], kernel_shape[1])
    options = check_options(label_smoothing, z_loss, softcap)
    return _linear_cross_entropy(
        x, kernel, bias, targets, options, reduction, precision, chunk_size
    )
