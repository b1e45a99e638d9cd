"""Jits an operator in every context, and shows it by name in profiles and logs."""

import contextlib
import functools
import inspect
import logging
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp

from jaxops._base import taylor
from jaxops._base.settings import is_plain, setting

_Result = TypeVar("_Result")
logger = logging.getLogger("jaxops")  # At level DEBUG, it tells which plan an operator took.


def is_jit_disabled() -> bool:
    return bool(setting("jax_disable_jit"))


def operator_scope(name: str) -> contextlib.AbstractContextManager[None]:
    """Gives the operator's name to what is traced inside, for compiled programs and profiles."""
    return jax.named_scope(f"jaxops.{name}")


def always_jit(*static: str) -> Callable[[Callable[..., _Result]], Callable[..., _Result]]:
    """Works like `jax.jit` with these `static` arguments, also under `disable_jit` and `jet`.

    `debug_nans` and `debug_infs` then see an operator's results, and not the branches that it
    discards. Under `jaxops.plain`, the function is called without `jit`.
    """

    def decorate(f: Callable[..., _Result]) -> Callable[..., _Result]:
        compiled = jax.jit(f, static_argnames=static)

        def in_line(*args: object, **kwargs: object) -> _Result:
            bound = inspect.signature(f).bind(*args, **kwargs)
            for name in bound.arguments.keys() - static:
                bound.arguments[name] = jax.tree.map(jnp.asarray, bound.arguments[name])
            return f(*bound.args, **bound.kwargs)

        @functools.wraps(f)
        def call(*args: object, **kwargs: object) -> _Result:
            if is_plain():
                return in_line(*args, **kwargs)
            if taylor.has_series(args):
                return taylor.expand(functools.partial(call, **kwargs), args)
            if not is_jit_disabled():
                return compiled(*args, **kwargs)
            with jax.disable_jit(False):
                return compiled(*args, **kwargs)

        return call

    return decorate
