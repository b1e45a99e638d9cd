"""A stand-in for `jax.nn`: `from jaxops import nn` is the whole switch.

Each activation that the two share has the signature and the function of `jax.nn`, and runs on
jaxops. So does `dot_product_attention`. Every other name is JAX's own.
"""

import functools as _functools
import math as _math
import sys as _sys
import typing as _typing
from collections.abc import Sequence as _Sequence

import jax as _jax
import jax.numpy as _jnp

from jaxops._activations import gated as _gated
from jaxops._activations import piecewise as _piecewise
from jaxops._activations import rectifiers as _rectifiers
from jaxops._activations import smooth as _smooth
from jaxops._activations import softmax as _softmax
from jaxops._attention.stand_in import attention_or_none as _attention_or_none
from jaxops._base.checks import as_array as _as_array
from jaxops._base.settings import is_plain as _is_plain
from jaxops._base.types import Input as _Input

_Arguments = _typing.ParamSpec("_Arguments")


def _stand_in(
    ours: _typing.Callable[_Arguments, _jax.Array],
) -> _typing.Callable[_Arguments, _jax.Array]:
    """Makes a function of this module. Under `plain`, it calls its namesake in `jax.nn`."""

    @_functools.wraps(ours, assigned=("__name__", "__qualname__", "__doc__"))
    def call(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _jax.Array:
        return (getattr(_jax.nn, ours.__name__) if _is_plain() else ours)(*args, **kwargs)

    return call


glu = _stand_in(_gated.glu)
hard_swish = _stand_in(_piecewise.hard_swish)
log_sigmoid = _stand_in(_smooth.log_sigmoid)
mish = _stand_in(_smooth.mish)
relu6 = _stand_in(_rectifiers.relu6)
sigmoid = _stand_in(_smooth.sigmoid)
soft_sign = _stand_in(_smooth.soft_sign)
tanh = _stand_in(_smooth.tanh)


@_stand_in
def softplus(x: _Input) -> _jax.Array:
    """Applies `jaxops.softplus` with no threshold."""
    return _smooth.softplus(x, 1.0, _math.inf)


@_stand_in
def leaky_relu(x: _Input, negative_slope: _Input = 0.01) -> _jax.Array:
    """Applies `jaxops.leaky_relu`."""
    return _rectifiers.leaky_relu(x, negative_slope=negative_slope)


@_stand_in
def hard_sigmoid(x: _Input) -> _jax.Array:
    """Applies `jaxops.hard_sigmoid` with a slope of 1/6."""
    return _piecewise.hard_sigmoid(x, 1 / 6)


def _keeps_integers(
    name: str, ours: _typing.Callable[[_Input], _jax.Array], x: _Input
) -> _jax.Array:
    if isinstance(x, float) or not _jnp.issubdtype(
        (array := _as_array("x", x)).dtype, _jnp.integer
    ):
        return ours(x)
    return getattr(_jax.nn, name)(x if isinstance(x, int) else array)


@_stand_in
def relu(x: _Input) -> _jax.Array:
    """Applies `jaxops.relu`. Integers stay integers."""
    return _keeps_integers("relu", _rectifiers.relu, x)


@_stand_in
def hard_tanh(x: _Input) -> _jax.Array:
    """Applies `jaxops.hard_tanh` between -1 and 1. Integers stay integers."""
    return _keeps_integers("hard_tanh", _piecewise.hard_tanh, x)


@_stand_in
def gelu(x: _Input, approximate: bool = True) -> _jax.Array:
    """Applies `jaxops.gelu`. Anything but a string may stand for the bool."""
    return _smooth.gelu(x, approximate if isinstance(approximate, str) else bool(approximate))


@_stand_in
def softmax(
    x: _Input, axis: int | _Sequence[int] | None = -1, where: _Input | None = None
) -> _jax.Array:
    """Applies `jaxops.softmax`. `x` may broadcast to `where` too."""
    x, where = _softmax.broadcast_to_mask(x, where)
    return _softmax.softmax(x, axis, where)


@_stand_in
def log_softmax(
    x: _Input, axis: int | _Sequence[int] | None = -1, where: _Input | None = None
) -> _jax.Array:
    """Applies `jaxops.log_softmax`. `x` may broadcast to `where` too."""
    x, where = _softmax.broadcast_to_mask(x, where)
    return _softmax.log_softmax(x, axis, where)


@_stand_in
def elu(x: _Input, alpha: _Input = 1.0) -> _jax.Array:
    """Applies `jaxops.elu`."""
    return _rectifiers.elu(x, alpha)


@_stand_in
def celu(x: _Input, alpha: _Input = 1.0) -> _jax.Array:
    """Applies `jaxops.celu`."""
    return _rectifiers.celu(x, alpha)


@_stand_in
def selu(x: _Input) -> _jax.Array:
    """Applies `jaxops.selu` with the standard constants."""
    return _rectifiers.selu(x)


@_stand_in
def silu(x: _Input) -> _jax.Array:
    """Applies `jaxops.silu` with `alpha=1`."""
    return _smooth.silu(x)


def dot_product_attention(
    query: _Input,
    key: _Input,
    value: _Input,
    bias: _Input | None = None,
    mask: _Input | None = None,
    *,
    scale: float | None = None,
    is_causal: bool = False,
    query_seq_lengths: _Input | None = None,
    key_value_seq_lengths: _Input | None = None,
    local_window_size: int | tuple[int, int] | None = None,
    implementation: _typing.Literal["xla", "cudnn"] | None = None,
    return_residual: bool = False,
) -> _jax.Array | tuple[_jax.Array, _jax.Array]:
    """Applies `jaxops.dot_product_attention`. A query without a key gets what JAX gives it.

    JAX's own code runs for `implementation="cudnn"`, for a call that ours would refuse, and on an
    accelerator without cuDNN while its scores take at most 2 GiB a device.
    """
    arguments: dict[str, _typing.Any] = dict(locals())
    shared = {name: value for name, value in arguments.items() if name != "return_residual"}
    if implementation == "cudnn" or (found := _attention_or_none(**shared)) is None:
        return _jax.nn.dot_product_attention(**arguments)
    result, residual = found
    return (result, residual.astype(result.dtype)) if return_residual else result


swish = silu
hard_silu = hard_swish
initializers = _sys.modules[f"{__name__}.initializers"] = _jax.nn.initializers  # For `import`.

__all__ = [
    "celu",
    "dot_product_attention",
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
