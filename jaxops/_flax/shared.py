"""What the NNX and Linen modules share. Each function reads the module's fields."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxops._base.checks import as_int, is_floating, shape_of
from jaxops._base.settings import is_plain
from jaxops._base.types import Function, Input
from jaxops._math.masks import as_switch, needs_key
from jaxops._stochastic import rrelu

KeySource = Callable[[], Array]
_LABEL_OPTIONS = ("reduction", "ignore_index", "class_weights")
NLL_OPTIONS = (*_LABEL_OPTIONS, "log_probs", "axis")
LOGIT_OPTIONS = (*_LABEL_OPTIONS, "label_smoothing", "z_loss", "softcap", "where")
CROSS_ENTROPY_OPTIONS = (*LOGIT_OPTIONS, "focal_gamma", "axis")
BINARY_OPTIONS = ("reduction", "pos_weight", "ignore_index", "label_smoothing", "focal_gamma")
# The fields of our modules that may be arrays.
SETTINGS = {
    *CROSS_ENTROPY_OPTIONS,
    *BINARY_OPTIONS,
    "alpha",
    "beta",
    "threshold",
    "negative_slope",
    "lower",
    "upper",
}


def fields(module: Any, names: tuple[str, ...]) -> dict[str, Any]:
    return {name: getattr(module, name) for name in names}


def without_none(**keywords: Any) -> dict[str, Any]:
    """Leaves out the keywords that are None.

    Calls of NNX's own modules need that: jax2onnx patches them to take fewer keywords.
    """
    return {name: value for name, value in keywords.items() if value is not None}


def drops_as_flax(module: Any, deterministic: Input | None, rate: Input | None) -> bool:
    """Tells whether Flax's own `Dropout` should take this call."""
    is_static = not isinstance(deterministic, jax.core.Tracer)
    return is_plain() and is_static and rate is None and module.generator == "jax"


def drop(
    function: Function,
    module: Any,
    x: Any,
    rate: Input | None,
    deterministic: Input,
    next_key: KeySource,
) -> Array:
    """Applies a dropout module. It draws a key only where Flax would, to keep the later keys."""
    rate = module.rate if rate is None else rate
    is_off = as_switch(deterministic) is True or (isinstance(rate, int | float) and rate == 0)
    is_float = isinstance(x, float) or is_floating(getattr(x, "dtype", int))
    if is_off and (rate is None or not is_float):
        return x
    key = next_key() if needs_key(deterministic, rate) else None
    options = fields(module, ("broadcast_dims", "generator"))
    return function(x, key, rate, deterministic=deterministic, **options)


def randomize_slopes(module: Any, x: Any, deterministic: Input, next_key: KeySource) -> Array:
    key = None if as_switch(deterministic) is True else next_key()
    return rrelu(x, key, module.lower, module.upper, deterministic=deterministic)


def initial_slopes(value: Any, num_features: int | None, dtype: Any) -> Array:
    if num_features is None:
        return jnp.asarray(value, dtype)
    return jnp.full(as_int("num_features", num_features), value, dtype)


def check_features(x: Any, num_features: int | None) -> None:
    if num_features not in (None, 1) and shape_of(x)[-1:] != (num_features,):
        raise ValueError(
            f"`inputs` must have num_features={num_features} channels on its last axis, got "
            f"shape {shape_of(x)}."
        )
