"""Small helpers for dtypes, ranks, rows and bounds."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core.primitives import convert_element_type_p
from jax.typing import ArrayLike, DTypeLike

from jaxops._base.settings import is_plain
from jaxops._base.types import Axes


def working_dtype(*dtypes: DTypeLike) -> np.dtype:
    """Returns the dtype to compute in: float64 if any input is, else float32."""
    return np.dtype(np.float64 if any(dtype == np.float64 for dtype in dtypes) else np.float32)


def cast(x: ArrayLike, dtype: DTypeLike) -> Array:
    return lax.convert_element_type(x, dtype)


def widened(x: Array) -> Array:
    """Converts `x` to the working dtype. It rounds first, as XLA may skip a producer's rounding."""
    z = cast(x, working_dtype(x.dtype))
    return z if z.dtype == x.dtype else lax.reduce_precision(z, 8, jnp.finfo(x.dtype).nmant)


def slope_only(x: Array) -> Array:
    """Returns 0, with the derivatives of `x` where that is finite. Add it to pass a gradient."""
    x = jnp.where(jnp.isinf(x), 0, x)
    return x - lax.stop_gradient(x)


def rounded_to(x: Array, dtype: np.dtype | None) -> Array:
    """Returns the values that a cast to `dtype` would, in the dtype of `x` and with slope 1."""
    if dtype is None or dtype.itemsize >= x.dtype.itemsize:
        return x
    return cast(widened(cast(lax.stop_gradient(x), dtype)), x.dtype) + slope_only(x)


def keep_weak(y: Array, *inputs: ArrayLike) -> Array:
    """Returns `y`, weakly typed if all the inputs are."""
    if not all(jax.typeof(x).weak_type for x in inputs):
        return y
    return convert_element_type_p.bind(y, new_dtype=y.dtype, weak_type=True, sharding=None)


def with_rank(x: Array, rank: int) -> Array:
    """Returns `x` with leading axes of size 1, since the user may have forbidden rank promotion."""
    return x if x.ndim in (0, rank) else lax.expand_dims(x, range(rank - x.ndim))


def mapped_axis_first(x: Array, dim: int | None, rank: int) -> Array:
    """Gives `x` this `rank`, with the axis that `vmap` maps in front. Nothing is broadcast."""
    x = lax.expand_dims(x, [0]) if dim is None else jnp.moveaxis(x, dim, 0)
    return lax.expand_dims(x, range(1, 1 + rank - x.ndim))


def row_sum(x: Array, axes: Axes) -> Array:
    return jnp.sum(x, axes, keepdims=True)


def row_peak(x: Array, axes: Axes) -> Array:
    """Returns the largest entry, as a constant: any shift gives the same softmax.

    It cannot tell whether the row holds a NaN: JAX 0.10 on a CPU skips those in a large array.
    """
    axes = tuple(sorted(axis % x.ndim for axis in axes))
    return lax.expand_dims(lax.reduce_max(lax.stop_gradient(x), axes), axes)


def at_most(x: Array, bound: ArrayLike) -> Array:
    """Returns the minimum in one instruction. It keeps a NaN in `x`, and slope 1 at the bound."""
    return jnp.where(x > bound, bound, x)


def at_least(x: Array, bound: ArrayLike) -> Array:
    return jnp.where(x < bound, bound, x)


def bits_of(x: Array) -> Array:
    return lax.bitcast_convert_type(x, f"int{8 * x.dtype.itemsize}")


def polynomial(x: Array, coefficients: Sequence[float]) -> Array:
    """Horner's rule, highest power first."""
    result = x * coefficients[0] + coefficients[1]
    for coefficient in coefficients[2:]:
        result = result * x + coefficient
    return result


def inverse_power_of_two(size: Array) -> Array:
    """Returns a constant power of two near `1 / size`, as far as that is a safe normal number."""
    info = jnp.finfo(size.dtype)
    bound = 2.0 ** (info.maxexp - 8)
    size = lax.stop_gradient(size)
    if not is_plain():
        return 1 / jnp.clip(lax.reduce_precision(size, info.nexp, 0), 1 / bound, bound)
    # Other tools cannot round like that, so this climbs to the power in ever smaller steps.
    size, power = at_most(size, bound), jnp.full_like(size, 1 / bound)
    for step in (*[info.maxexp // 2] * 2, *(2**n for n in reversed(range(info.nexp - 1)))):
        power = jnp.where(power * 2.0**step <= size, power * 2.0**step, power)
    return 1 / power


def only_where(x: Array, where: Array | None, fill: float) -> Array:
    return x if where is None else jnp.where(where, x, fill)


def summed_like(x: Array, operand: Array) -> Array:
    """Returns `x` summed over the axes along which `operand`, of the same rank, was broadcast."""
    return row_sum(x, tuple(axis for axis, size in enumerate(operand.shape) if size == 1))


def resized(x: Array, length: int, axis: int, fill: float = 0) -> Array:
    """Cuts an axis to this length, or pads it with `fill`."""
    if x.shape[axis] == length:
        return x
    widths = [(0, (length - n) * (i == axis % x.ndim), 0) for i, n in enumerate(x.shape)]
    return lax.pad(x, np.array(fill, x.dtype), widths)


def largest_finite(x: Array, axes: Axes | None = None) -> Array:
    """Returns the largest size of a finite entry, along `axes` or as a scalar."""
    sizes = jnp.where(jnp.isfinite(x), jnp.abs(x), 0)
    return jnp.max(sizes, axes, keepdims=axes is not None, initial=0)


def in_float16(x: Array, bound: Array | None = None) -> tuple[Array, Array]:
    """Returns `x` as float16 times a power of two, so that its small entries do not underflow.

    Its finite entries must be within `bound`, which by default takes a pass over them.
    """
    bound = largest_finite(x) if bound is None else bound
    unit = inverse_power_of_two(bound * 2.0**-10)  # This leaves room for a tangent.
    return cast(x * unit, np.float16), 1 / unit
