"""Holds our global switches, and restores a call's JAX settings for its backward rule."""

import contextlib
import os
from collections.abc import Callable, Hashable, Iterator
from typing import ParamSpec, TypeVar

import jax

from jaxops._base.types import Function

Settings = tuple[Hashable, ...]
_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
_SETTERS: dict[str, Function] = {
    "jax_default_matmul_precision": jax.default_matmul_precision,
    "jax_default_prng_impl": jax.default_prng_impl,
    "jax_disable_jit": jax.disable_jit,
    "jax_enable_x64": jax.enable_x64,
    "jax_threefry_partitionable": jax.threefry_partitionable,
}
plain_mode = jax.make_user_context(False)  # JAX keeps a trace for each of its values.
assumed_platform = jax.make_user_context(None)  # For whoever compiles for a device that is absent.
devices_in_use = jax.make_user_context(None)  # While lowering, if the process has more.
only_looking = jax.make_user_context(False)  # `advise` is tracing, so run nothing on a device.
_JAX_FOLDER = os.path.dirname(jax.__file__) + os.sep
USES_VARIANTS = os.environ.get("JAXOPS_VARIANTS") != "0"


def likely_platform() -> str:
    """Returns "cpu", "gpu" or "tpu", for a choice that cannot wait until lowering.

    The program may yet run elsewhere, so only its speed and memory may depend on this.
    """
    return assumed_platform.value or jax.default_backend()


def is_dot_general_patched() -> bool:
    """Tells whether a tool is intercepting matrix products, as a quantiser does while it runs."""
    code = getattr(jax.lax.dot_general, "__code__", None)  # qwix swaps this, and keeps the name.
    return code is None or not code.co_filename.startswith(_JAX_FOLDER)


def is_plain() -> bool:
    """Tells whether to trace ordinary JAX code, without our primitives and gradient rules.

    A quantiser must see every product, and what it makes of them must enter no cache of ours.
    """
    return bool(plain_mode.value) or is_dot_general_patched()


@contextlib.contextmanager
def plain() -> Iterator[None]:
    """Traces jaxops as ordinary JAX code, for ONNX exporters and Pallas.

    The block must surround the tracing. `jit` never reuses a trace across its edge. A quantiser
    that intercepts `jax.lax.dot_general`, such as qwix, has the same effect while it runs.

    Inside it, a function has no primitive or gradient rule of ours. Its values keep their bounds.
    Its gradients are JAX's own, so they may be less accurate in the tails, and summed in half
    precision. Attention and the heads hold all their scores or logits, and
    `implementation="cudnn"` raises.

    A stand-in for `jax.nn` or Flax runs stock's code, unless it has an argument that stock lacks.

    Example:
        >>> with jaxops.plain():
        ...     print("jaxops" in str(jax.make_jaxpr(jaxops.softplus)(1.0)))
        False
    """
    with plain_mode(True):
        yield


def setting(name: str) -> Hashable:
    """Returns the present value of one of JAX's settings."""
    return getattr(jax.config, name)


def current_settings() -> Settings:
    return *map(setting, _SETTERS), plain_mode.value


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
