"""Softmax and its logarithm. The backward pass keeps one array and two numbers per row."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

from jaxops._base.arrays import (
    cast,
    keep_weak,
    only_where,
    row_peak,
    with_rank,
    working_dtype,
)
from jaxops._base.autodiff import apply_rule
from jaxops._base.checks import as_array, as_axes, as_mask, as_real, check_broadcasts_to, shape_of
from jaxops._base.compiling import always_jit, operator_scope
from jaxops._base.opaque import Dispatched
from jaxops._base.types import AnyArray, Axes, Input, Real, Tree
from jaxops._math.denominators import (
    Classes,
    Denominator,
    SplitDenominator,
    cotangent_sum,
    existing_logits,
    exponentials,
    softmax_value,
    softmax_vjp,
)


def keeps_result(x: Array) -> bool:
    """Tells whether a softmax saves its result, which the next layer usually keeps anyway.

    A result that was rounded to half precision is too coarse, so then it saves its input.
    """
    return x.dtype == working_dtype(x.dtype)


@Dispatched
def softmax_forward(x: Array, where: Array | None, *, axes: Axes) -> tuple[Array, Denominator]:
    denominator = Denominator.of(existing_logits(x, where), axes)
    return cast(denominator.probabilities(x, where), x.dtype), denominator


@Dispatched
def softmax_backward(
    kept: Array, where: Array | None, denominator: Denominator, cotangent: Array, *, axes: Axes
) -> Array:
    p = kept if keeps_result(kept) else denominator.probabilities(kept, where)
    gradient = softmax_vjp(p, only_where(cast(cotangent, p.dtype), where, 0), axes=axes)
    return jnp.where(denominator.is_empty, 0, only_where(gradient, where, 0))


def _softmax(x: Array, where: Array | None, axes: Axes) -> Array:
    def forward(wanted: tuple[bool, ...], x: Array, where: Array | None) -> tuple[Array, Tree]:
        if not wanted[0]:
            return softmax_value(x, where, axes=axes), None
        p, denominator = softmax_forward(x, where, axes=axes)
        return p, (p if keeps_result(x) else x, where, denominator)

    def backward(_: object, residuals: Tree, cotangent: Array) -> tuple[Array, None]:
        return softmax_backward(*residuals, cotangent, axes=axes), None

    return apply_rule(forward, backward, x, where)


@Dispatched
def log_softmax_forward(
    x: Array, where: Array | None, *, axes: Axes
) -> tuple[Array, SplitDenominator]:
    z = existing_logits(x, where)
    denominator = SplitDenominator.of(z, row_peak(z, axes), Classes(axes))
    return cast(only_where(denominator.log_probabilities(z), where, -jnp.inf), x.dtype), denominator


@Dispatched
def log_softmax_backward(
    x: Array, where: Array | None, denominator: SplitDenominator, cotangent: Array, *, axes: Axes
) -> Array:
    e = exponentials(existing_logits(x, where), denominator.peak)
    g = only_where(cast(cotangent, e.dtype), where, 0)
    gradient = denominator.log_softmax_vjp(e, g, cotangent_sum(g, axes=axes))
    return jnp.where(denominator.is_empty, 0, only_where(gradient, where, 0))


def _log_softmax(x: Array, where: Array | None, axes: Axes) -> Array:
    def forward(_: object, x: Array, where: Array | None) -> tuple[Array, Tree]:
        y, denominator = log_softmax_forward(x, where, axes=axes)
        return y, (x, where, denominator)

    def backward(_: object, residuals: Tree, cotangent: Array) -> tuple[Array, None]:
        return log_softmax_backward(*residuals, cotangent, axes=axes), None

    return apply_rule(forward, backward, x, where)


@always_jit("axes", "log")
def _along_axes(x: Array, where: Array | None, axes: Axes, log: bool) -> Array:
    x = jnp.asarray(x)
    where = None if where is None else with_rank(jnp.asarray(where), x.ndim)
    with operator_scope("log_softmax" if log else "softmax"):
        return keep_weak((_log_softmax if log else _softmax)(x, where, axes), x)


def broadcast_to_mask(x: Input, where: Input | None) -> tuple[Input, Input | None]:
    """Accepts what `jax.nn` does: a mask of any dtype, and one that is larger than `x`."""
    if where is None:
        return x, None
    logits, mask = as_array("x", x), as_array("where", where)
    shape = jnp.broadcast_shapes(logits.shape, mask.shape)
    return x if shape == logits.shape else jnp.broadcast_to(logits, shape), mask.astype(bool)


def check_logits(
    x: Input, axis: int | Sequence[int] | None, where: Input | None
) -> tuple[Real, AnyArray | None, Axes]:
    x = as_real("x", x)
    shape = shape_of(x)
    where = as_mask("where", where)
    check_broadcasts_to("where", where, shape, "`x`")
    if axis is None or (not shape and axis in (-1, 0)):
        return x, where, tuple(range(len(shape)))
    return x, where, as_axes("axis", axis, len(shape))


def softmax(x: Input, axis: int | Sequence[int] | None = -1, where: Input | None = None) -> Array:
    r"""Exponentiates and normalises along an axis.

    $$y_i = \frac{e^{x_i}}{\sum_j e^{x_j}} \qquad \frac{dy_i}{dx_j} = y_i \, (\delta_{ij} - y_j)$$

    A row that is masked entirely, by `where` or by `-inf`, gives zeros and a zero gradient.
    Entries of `+inf` share all the mass.

    Args:
        x: The logits.
        axis: An axis, a tuple of axes, or None for all.
        where: Booleans that broadcast to `x`. An entry that is False gives 0 and affects nothing.

    Returns:
        An array with the shape and dtype of `x`.

    Example:
        >>> print(jaxops.softmax(jnp.array([[0.0, 1.0], [-jnp.inf, -jnp.inf]])))
        [[0.2689 0.7311]
         [0.     0.    ]]
    """
    return _along_axes(*check_logits(x, axis, where), log=False)


def log_softmax(
    x: Input, axis: int | Sequence[int] | None = -1, where: Input | None = None
) -> Array:
    r"""The logarithm of `softmax`.

    $$y_i = x_i - \log \sum_j e^{x_j} \qquad \frac{dy_i}{dx_j} = \delta_{ij} - e^{y_j}$$

    A result near 0 keeps its relative accuracy. A row that is masked entirely, by `where` or by
    `-inf`, gives `-inf` and a zero gradient.

    Args:
        x: The logits.
        axis: An axis, a tuple of axes, or None for all.
        where: Booleans that broadcast to `x`. An entry that is False gives `-inf` and affects
            nothing.

    Returns:
        An array with the shape and dtype of `x`.

    Example:
        >>> print(f"{jaxops.log_softmax(jnp.array([20.0, 0.0]))[0]:.4e}")
        -2.0612e-09
    """
    return _along_axes(*check_logits(x, axis, where), log=True)
