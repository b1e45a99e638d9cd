"""The scalar options of the losses. One that is off is left out, and costs nothing."""

from collections.abc import Mapping

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._base.arrays import cast, with_rank
from jaxops._base.checks import (
    NONNEGATIVE,
    POSITIVE,
    UNIT_INTERVAL,
    Domain,
    as_parameter,
    as_scalar,
    check_broadcasts_to,
    nan_unless,
)
from jaxops._base.types import Input, Real, Shape
from jaxops._math.products import cleared

# Each option's domain, and the value that turns it off.
SCALAR_OPTIONS = {
    "focal_gamma": (NONNEGATIVE, 0.0),
    "label_smoothing": (UNIT_INTERVAL, 0.0),
    "label_weight": (NONNEGATIVE, 0.0),
    "softcap": (POSITIVE, None),
    "teacher_softcap": (POSITIVE, None),
    "temperature": (POSITIVE, 1.0),
    "z_loss": (NONNEGATIVE, 0.0),
}


def check_scalars(**given: Input | None) -> dict[str, Array]:
    scalars = {}
    for name, value in given.items():
        domain, off = SCALAR_OPTIONS[name]
        if value is not None or off is not None:
            checked = as_scalar(name, value, domain)
            if type(checked) is not float or checked != off:
                scalars[name] = checked
    return scalars


def check_per_token(name: str, value: Input, tokens: Shape) -> Array:
    """Checks an option that differs between tokens, and gives it the rank of the logits."""
    array = as_parameter(name, value, SCALAR_OPTIONS[name][0])
    if array.ndim != len(tokens):
        raise ValueError(
            f"`{name}` must be a scalar or have the rank of the tokens, {tokens}, got shape "
            f"{array.shape}. Pass one per sequence as `{name}[:, None]`."
        )
    check_broadcasts_to(name, array, tokens, "the tokens")
    return array[..., None]


def harmless_if_unused(option: Array, domain: Domain, masked: Array) -> Array:
    """Puts 1 for each bad entry of an array of options that only masked samples read."""
    if not option.ndim or not masked.ndim:
        return option
    option = with_rank(option, masked.ndim)
    readers = tuple(axis for axis, size in enumerate(option.shape) if size == 1)
    return cleared(option, jnp.all(masked, readers, keepdims=True), ~domain.contains(option), 1)


def for_counted_samples(scalars: Mapping[str, Array], masked: Array) -> dict[str, Array]:
    return {
        name: harmless_if_unused(value, SCALAR_OPTIONS[name][0], masked)
        for name, value in scalars.items()
    }


def in_dtype(scalars: Mapping[str, Real], dtype: np.dtype) -> tuple[dict[str, Array], Array]:
    """Returns the options, and a factor that is NaN if one of them is invalid."""
    converted = {name: cast(value, dtype) for name, value in scalars.items()}
    valid = True
    for name, value in converted.items():
        valid &= SCALAR_OPTIONS[name][0].contains(value)
    return converted, nan_unless(valid, dtype)
