"""Makes our modules, classes and functions stand in for Flax's, for NNX and Linen alike."""

import abc
import functools
import importlib
import inspect
import pkgutil
import sys
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxops._attention.stand_in import attention_or_none
from jaxops._base.arrays import cast, working_dtype
from jaxops._base.checks import UNIT_INTERVAL, as_key, as_scalar, concrete, is_floating
from jaxops._base.settings import is_plain
from jaxops._base.types import Function, Real
from jaxops._embedding import look_up

# The arguments of Flax's attention that need no weights.
_SERVED = {
    *("query", "key", "value", "bias", "mask", "is_causal", "precision"),
    *("broadcast_dropout", "dropout_rng", "dropout_rate", "deterministic"),
    *("dtype", "promote_dtype", "force_fp32_for_softmax"),
}


class StandIn(abc.ABC):  # noqa: B024
    """Counts instances of Flax's class of the same name as its own. A user's subclass does not."""

    @classmethod
    def __subclasshook__(cls, other: type) -> bool:
        if not cls.__module__.startswith("jaxops._flax."):
            return NotImplemented
        original = (base for base in cls.__mro__[1:] if base.__name__ == cls.__name__)
        return next(original, None) in other.__mro__ or NotImplemented


def share_submodules(original: ModuleType, name: str) -> None:
    """Lets `import` find each submodule of the package `original` under the package `name`."""
    for found in pkgutil.walk_packages(original.__path__, f"{original.__name__}."):
        alias = name + found.name.removeprefix(original.__name__)
        sys.modules[alias] = importlib.import_module(found.name)
    for short, module in vars(original).items():
        if isinstance(module, ModuleType):
            sys.modules.setdefault(f"{name}.{short}", module)


def attend_like(original: Function, promote: Function, *args: object, **kwargs: object) -> Array:
    """Returns `original(*args, **kwargs)`. It runs that only for what needs the weights themselves.

    `promote(given)` returns the query, the key and the value in the dtype of the call.
    """
    if is_plain():
        return original(*args, **kwargs)
    bound = inspect.signature(original).bind(*args, **kwargs)
    needs_weights = any(
        value is not None for name, value in bound.arguments.items() if name not in _SERVED
    )
    bound.apply_defaults()
    given = bound.arguments
    rate = _dropout_rate(given)
    if rate in (0, 1):  # Flax would divide 0 by 0 at a rate of 1, or refuse it.
        given["dropout_rate"] = 0.0
    if rate == 1:
        return jnp.zeros_like(attend_like(original, promote, *bound.args, **bound.kwargs))
    if needs_weights:
        return original(*bound.args, **bound.kwargs)
    found = attention_or_none(
        *promote(given),
        given["bias"],
        None if given["mask"] is None else jnp.asarray(given["mask"], bool),
        is_causal=given.get("is_causal", False),
        dropout_key=given["dropout_rng"] if rate else None,
        dropout_rate=rate,
        broadcast_dropout=given["broadcast_dropout"],
        precision=given["precision"],
    )
    if found is None:
        return original(*bound.args, **bound.kwargs)
    result, _ = found
    return (
        cast(result, working_dtype(result.dtype)) if given.get("force_fp32_for_softmax") else result
    )


def _dropout_rate(given: Mapping[str, Any]) -> Real:
    """Checks attention's dropout, and returns the rate that is in force."""
    if given["dropout_rate"] is None and given["deterministic"]:
        return 0.0
    rate = as_scalar("dropout_rate", given["dropout_rate"], UNIT_INTERVAL)
    if concrete(rate) == 0 or given["deterministic"]:  # At a rate of 0, that flag may be traced.
        return 0.0
    if rate < 1:
        as_key(given["dropout_rng"], "dropout_rng")
    return rate


def with_signature_of(original: Function) -> Callable[[Function], Function]:
    """Shows the signature of `original`, from which Linen chooses the arguments to pass."""
    return functools.wraps(original, assigned=(), updated=())


def look_up_like_flax(table: Array, ids: Array, dtype: DTypeLike | None) -> Array | None:
    """Returns the rows, or None if Flax's own code should run, as it must without floats or ids."""
    dtype = jax.dtypes.canonicalize_dtype(dtype or table.dtype)
    if is_plain() or not (
        is_floating(table.dtype) and is_floating(dtype) and jnp.issubdtype(ids.dtype, jnp.integer)
    ):
        return None
    # Flax gives a table's only row for any id.
    return look_up(jnp.zeros_like(ids) if table.shape[0] == 1 else ids, table, dtype, True)
