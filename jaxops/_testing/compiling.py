"""Compiles quickly, since most of a test's time goes to compiling tiny programs."""

import functools
from typing import Any

import jax

from jaxops._base import compat
from jaxops._base.types import Function


@functools.cache
def _quick_options() -> dict[str, Any] | None:
    if jax.default_backend() != "cpu":
        return None
    options = {"xla_backend_optimization_level": 0, "xla_llvm_disable_expensive_passes": True}
    return options | compat.quicker_cpu_emitters()


def quick_jit(f: Function, **kwargs: Any) -> Any:
    """Works like `jax.jit`, but leaves the machine code unoptimised. It may round differently."""
    return jax.jit(f, compiler_options=_quick_options(), **kwargs)
