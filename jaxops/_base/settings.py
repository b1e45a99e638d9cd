"""Carries JAX's settings from a call to the rules that JAX traces later, outside its `with`."""

import contextlib
from collections.abc import Callable, Hashable, Iterator
from typing import ParamSpec, TypeVar

import jax

from jaxops._base import compat
from jaxops._base.plain import is_plain, plain_mode
from jaxops._base.types import Function

Settings = tuple[Hashable, ...]
_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

_SETTERS: dict[str, Function] = {
    "jax_default_matmul_precision": jax.default_matmul_precision,
    "jax_default_prng_impl": jax.default_prng_impl,
    "jax_disable_jit": jax.disable_jit,
    "jax_enable_x64": compat.enable_x64,
    "jax_threefry_partitionable": jax.threefry_partitionable,
}


def setting(name: str) -> Hashable:
    """Returns the present value of one of JAX's settings."""
    return getattr(jax.config, name)


def current_settings() -> Settings:
    return *map(setting, _SETTERS), is_plain()


@contextlib.contextmanager
def restored(settings: Settings) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        setters = *_SETTERS.values(), plain_mode
        for setter, present, value in zip(setters, current_settings(), settings, strict=True):
            if present != value:
                stack.enter_context(setter(value))
        yield


def with_current_settings(f: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Makes `f` run under the settings of now, whenever it is called."""
    return restored(current_settings())(f)
