"""The scalar options of the losses. One that is off is left out, and costs nothing."""

from collections.abc import Mapping

import numpy as np
from jax import Array

from jaxops._core.arrays import cast
from jaxops._core.checks import (
    NONNEGATIVE,
    POSITIVE,
    UNIT_INTERVAL,
    as_parameter,
    as_scalar,
    check_broadcasts_to,
    nan_unless,
)
from jaxops._core.types import Input, Real, Shape

# Each option's domain, and the value that turns it off.
_OPTIONS = {
    "focal_gamma": (NONNEGATIVE, 0.0),
    "label_smoothing": (UNIT_INTERVAL, 0.0),
    "label_weight": (NONNEGATIVE, 0.0),
    "softcap": (POSITIVE, None),
    "teacher_softcap": (POSITIVE, None),
    "temperature": (POSITIVE, 1.0),
    "z_loss": (NONNEGATIVE, 0.0),
}


def check_scalars(**given: Input | None) -> dict[str, Real]:
    scalars = {}
    for name, value in given.items():
        domain, off = _OPTIONS[name]
        if value is not None or off is not None:
            checked = as_scalar(name, value, domain)
            if type(checked) is not float or checked != off:
                scalars[name] = checked
    return scalars


def check_per_token(name: str, value: Input, tokens: Shape) -> Real:
    """Checks an option that differs between tokens, and gives it the rank of the logits."""
    array = as_parameter(name, value, _OPTIONS[name][0])
    if array.ndim != len(tokens):
        raise ValueError(
            f"`{name}` must be a scalar or have the rank of the tokens, {tokens}, got shape "
            f"{array.shape}. Pass one per sequence as `{name}[:, None]`."
        )
    check_broadcasts_to(name, array, tokens, "the tokens")
    return array[..., None]


def in_dtype(scalars: Mapping[str, Real], dtype: np.dtype) -> tuple[dict[str, Array], Array]:
    """Returns the options, and a factor that is NaN if one of them is invalid."""
    converted = {name: cast(value, dtype) for name, value in scalars.items()}
    valid = True
    for name, value in converted.items():
        valid &= _OPTIONS[name][0].contains(value)
    return converted, nan_unless(valid, dtype)
