"""Checks on arguments. A bad value raises where it is concrete and gives NaN where it is traced."""

import contextlib
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import PrecisionLike
from jax.typing import ArrayLike, DTypeLike

from jaxops._base.types import Axes, Shape


class Domain(NamedTuple):
    """The valid values of a parameter. `contains` takes numbers, NumPy arrays and tracers."""

    description: str
    contains: Callable[[Any], Any]


ANYTHING = Domain("anything", lambda _: True)
NUMBER = Domain("a number or an infinity", lambda v: v == v)
FINITE = Domain("finite", lambda v: abs(v) < math.inf)
NONZERO = Domain("finite and not 0", lambda v: (abs(v) < math.inf) & (v != 0))
POSITIVE = Domain("finite and above 0", lambda v: (v > 0) & (v < math.inf))
NONNEGATIVE = Domain("finite and at least 0", lambda v: (v >= 0) & (v < math.inf))
UNIT_INTERVAL = Domain("in [0, 1]", lambda v: (v >= 0) & (v <= 1))


@functools.cache
def is_floating(dtype: DTypeLike) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.floating))


@functools.cache
def is_inexact(dtype: DTypeLike) -> bool:
    """Tells whether arrays of this dtype have derivatives: floats and complex numbers."""
    return bool(jnp.issubdtype(dtype, jnp.inexact))


def as_array(name: str, value: Any) -> Any:
    """Returns something with a shape and a dtype that `jit` accepts. Host data stays there."""
    if isinstance(value, Array | np.ndarray | np.generic):
        return value
    if isinstance(value, bool | int | float):
        return np.asarray(value)
    if hasattr(value, "__jax_array__"):
        return as_array(name, value.__jax_array__())
    try:
        jax.typeof(value)  # JAX's transformations wrap NumPy arguments in types of their own.
    except TypeError:
        raise TypeError(
            f"`{name}` must be an array or a number, got {type(value).__name__}. "
            "Convert it with jnp.asarray."
        ) from None
    return np.asarray(value)


def as_real(name: str, value: Any) -> Any:
    """Returns a Python float or an array of floats. Integers and booleans become float32."""
    if type(value) is float:
        return value
    array = as_array(name, value)
    if is_floating(array.dtype):
        return array
    if array.dtype == bool or jnp.issubdtype(array.dtype, jnp.integer):
        return array.astype(np.float32)
    raise TypeError(f"`{name}` must hold floats, integers or booleans, got dtype {array.dtype}.")


def concrete(value: object) -> np.ndarray | None:
    """Returns `value` on the host, or None if it is traced or partly held by another process."""
    if isinstance(value, jax.core.Tracer):
        return None
    if isinstance(value, Array) and not (value.is_fully_addressable or value.is_fully_replicated):
        return None
    return np.asarray(value)


def as_parameter(name: str, value: Any, domain: Domain) -> Any:
    """Checks a real parameter, and its `domain` if it is concrete. An `int` loses no precision."""
    if type(value) is float or type(value) is int:
        if domain.contains(value):
            return float(value)
        raise ValueError(f"`{name}` must be {domain.description}, got {value}.")
    value = as_real(name, value)
    if domain is not ANYTHING and (known := concrete(value)) is not None:
        known = known.astype(np.float64)
        if (outside := known[~domain.contains(known)]).size:
            raise ValueError(f"`{name}` must be {domain.description}, got {outside[0]}.")
    return value


def as_scalar(name: str, value: Any, domain: Domain) -> Any:
    value = as_parameter(name, value, domain)
    if shape := shape_of(value):
        raise ValueError(f"`{name}` must be a scalar, got an array of shape {shape}.")
    return value


def nan_unless(valid: ArrayLike, dtype: DTypeLike) -> Array:
    """Returns 1 where `valid` and NaN elsewhere: a factor that marks values and gradients."""
    return jnp.where(valid, np.ones((), dtype), np.full((), np.nan, dtype))


def as_mask(name: str, value: Any) -> Any:
    """Checks for an array of booleans, or None."""
    if value is None:
        return None
    mask = as_array(name, value)
    if mask.dtype != bool:
        raise TypeError(f"`{name}` must be boolean, got dtype {mask.dtype}. Pass `{name} != 0`.")
    return mask


def as_key(key: Any, name: str = "key", without: str = "deterministic=True") -> Any:
    """Checks for a single key, typed or raw."""
    if key is None:
        raise ValueError(
            f"`{name}` is None, but random numbers are needed. Pass a key such as "
            f"jax.random.key(0), or {without}."
        )
    key = as_array(name, key)
    typed = jnp.issubdtype(key.dtype, jax.dtypes.prng_key)
    if not typed and (key.dtype != np.uint32 or key.ndim == 0):
        raise TypeError(
            f"`{name}` must be a PRNG key such as jax.random.key(0), got dtype {key.dtype} and "
            f"shape {key.shape}."
        )
    if key.ndim != (0 if typed else 1):
        raise ValueError(
            f"`{name}` must be a single key, got shape {key.shape}. Use jax.vmap for many."
        )
    return key


def check_per_class(name: str, array: Any, classes: int) -> Any:
    if array is not None and (shape := shape_of(array)) != (classes,):
        raise ValueError(f"`{name}` must have shape ({classes},), one per class, got {shape}.")
    return array


def shape_of(value: object) -> Shape:
    return getattr(value, "shape", ())


def as_bool(name: str, value: object, hint: str = "") -> bool:
    if isinstance(value, bool | np.bool_):
        return bool(value)
    if isinstance(value, jax.core.Tracer):
        hint = f" Under jit, list `{name}` in static_argnames."
    raise TypeError(f"`{name}` must be True or False, got {value!r}.{hint}")


def check_option(name: str, value: object, options: Sequence[str]) -> None:
    if not isinstance(value, str) or value not in options:
        raise ValueError(f"`{name}` must be one of {', '.join(map(repr, options))}, got {value!r}.")


def as_int(name: str, value: object) -> int:
    if not isinstance(value, bool):
        try:
            return operator.index(value)  # type: ignore[arg-type]
        except TypeError:
            pass
    raise TypeError(f"`{name}` must be a Python integer (static under jit), got {value!r}.")


def as_axis(name: str, axis: object, ndim: int) -> int:
    axis = as_int(name, axis)
    if not -ndim <= axis < ndim:
        remedy = f"Use an axis from {-ndim} to {ndim - 1}." if ndim else "Add an axis to it."
        raise ValueError(f"`{name}` is {axis}, but the input has {ndim} axes. {remedy}")
    return axis % ndim


def as_axes(name: str, axis: int | Sequence[int], ndim: int) -> Axes:
    listed = axis if isinstance(axis, Sequence | np.ndarray) and np.ndim(axis) else (axis,)
    axes = tuple(as_axis(name, each, ndim) for each in listed)
    if len(set(axes)) < len(axes):
        raise ValueError(f"`{name}` must name each axis once, got {axis}.")
    return axes


def broadcasts_to(given: Shape, shape: Shape) -> bool:
    pairs = zip(reversed(given), reversed(shape), strict=False)
    return len(given) <= len(shape) and all(size == 1 or size == full for size, full in pairs)


def check_broadcasts_to(name: str, value: object, shape: Shape, target: str) -> None:
    if not broadcasts_to(given := shape_of(value), shape):
        raise ValueError(
            f"`{name}` has shape {given}, which does not broadcast to {shape}, the shape of "
            f"{target}. Each of its axes, counted from the last, must match or be 1."
        )


def as_dtype(name: str, dtype: DTypeLike | None) -> np.dtype | None:
    """Checks for a floating dtype or None."""
    if dtype is None:
        return None
    with contextlib.suppress(TypeError):
        if is_floating(np.dtype(dtype)):
            return jax.dtypes.canonicalize_dtype(dtype)
    raise TypeError(
        f"`{name}` must be a floating dtype or None, got {dtype!r}. Pass one such as jnp.bfloat16."
    )


def as_precision(precision: Any) -> PrecisionLike:
    """Makes a list a tuple, which can be a static argument."""
    return tuple(precision) if isinstance(precision, list) else precision
