"""A stand-in for `jax.nn`: `from jaxops import nn` is the whole switch.

Each activation that the two share has the signature and the function of `jax.nn`, and runs on
jaxops. Every other name is JAX's own.
"""

import math as _math
import typing as _typing

import jax as _jax

from jaxops._activations import piecewise as _piecewise
from jaxops._activations import rectifiers as _rectifiers
from jaxops._activations import smooth as _smooth
from jaxops._activations.gated import glu
from jaxops._activations.piecewise import hard_swish
from jaxops._activations.rectifiers import celu, elu, relu, relu6
from jaxops._activations.smooth import gelu, log_sigmoid, mish, sigmoid, soft_sign, tanh
from jaxops._activations.softmax import log_softmax, softmax
from jaxops._core.checks import Input as _Input
from jaxops._core.elementwise import defaults_compiled_in as _defaults_compiled_in


@_defaults_compiled_in
def softplus(x: _Input) -> _jax.Array:
    """`jaxops.softplus` with no threshold."""
    return _smooth.softplus(x, 1.0, _math.inf)


@_defaults_compiled_in
def leaky_relu(x: _Input, negative_slope: _Input = 0.01) -> _jax.Array:
    """`jaxops.leaky_relu`."""
    return _rectifiers.leaky_relu(x, negative_slope=negative_slope)


@_defaults_compiled_in
def hard_sigmoid(x: _Input) -> _jax.Array:
    """`jaxops.hard_sigmoid` with a slope of 1/6."""
    return _piecewise.hard_sigmoid(x, 1 / 6)


def hard_tanh(x: _Input) -> _jax.Array:
    """`jaxops.hard_tanh` between -1 and 1."""
    return _piecewise.hard_tanh(x)


def selu(x: _Input) -> _jax.Array:
    """`jaxops.selu` with the standard constants."""
    return _rectifiers.selu(x)


def silu(x: _Input) -> _jax.Array:
    """`jaxops.silu` with `alpha=1`."""
    return _smooth.silu(x)


swish = silu
hard_silu = hard_swish

__all__ = [
    "celu",
    "elu",
    "gelu",
    "glu",
    "hard_sigmoid",
    "hard_silu",
    "hard_swish",
    "hard_tanh",
    "leaky_relu",
    "log_sigmoid",
    "log_softmax",
    "mish",
    "relu",
    "relu6",
    "selu",
    "sigmoid",
    "silu",
    "soft_sign",
    "softmax",
    "softplus",
    "swish",
    "tanh",
]
__all__ += [name for name in dir(_jax.nn) if not name.startswith("_") and name not in __all__]


def __getattr__(name: str) -> _typing.Any:
    if name.startswith("_"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(_jax.nn, name)


def __dir__() -> list[str]:
    return sorted(__all__)
