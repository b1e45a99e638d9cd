"""Runs Flax's attention functions on ours, for NNX and Linen alike."""

import functools
import inspect
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from jaxops._attention.stand_in import attention_or_none
from jaxops._base.arrays import cast, working_dtype
from jaxops._base.checks import concrete
from jaxops._base.plain import is_plain
from jaxops._base.types import Function, Tree

_SERVED = {
    *("query", "key", "value", "bias", "mask", "is_causal", "precision"),
    *("broadcast_dropout", "dropout_rng", "dropout_rate", "deterministic"),
    *("dtype", "promote_dtype", "force_fp32_for_softmax"),
}


def attend_like(original: Function, promote: Function, *args: Tree, **kwargs: Tree) -> Array:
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
    rate = given["dropout_rate"]
    if concrete(rate) == 0 or given["deterministic"]:  # At a rate of 0, that flag may be traced.
        rate = 0.0
    if needs_weights or rate >= 1:
        return original(*args, **kwargs)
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
        return original(*args, **kwargs)
    result, _ = found
    return (
        cast(result, working_dtype(result.dtype)) if given.get("force_fp32_for_softmax") else result
    )


def with_signature_of(original: Function) -> Callable[[Function], Function]:
    """Shows the signature of `original`, from which Linen chooses the arguments to pass."""
    return functools.wraps(original, assigned=(), updated=())
