"""Checks `f` under JAX's transformations. Each check raises a `Mismatch`, or returns a remark."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._base.checks import is_floating
from jaxops._base.types import Function, Tree
from jaxops._testing.comparing import Mismatch, entry_name
from jaxops._testing.compiling import quick_jit
from jaxops._testing.flattening import Arrays, FlatFunction, floats_of
from jaxops._testing.subject import (
    Passes,
    Subject,
    both_passes,
    compiled_passes,
    on_device,
    scanned,
)


def jit(subject: Subject) -> str:
    def eager(point: Arrays) -> Passes:
        passes = both_passes(subject.f, on_device(point), subject.cotangents)
        return passes._replace(results=subject.f(on_device(point)))

    passes = jax.jit(functools.partial(both_passes, subject.f))(subject.point, subject.cotangents)
    compiled = passes._replace(results=jax.jit(subject.f)(subject.point))
    subject.compare_passes(compiled, eager, "under jit")
    return ""


def checkpoint(subject: Subject) -> str:
    found = compiled_passes(jax.checkpoint(subject.f))(subject.point, subject.cotangents)
    subject.compare_passes(found, subject.passes, "under checkpoint")
    return ""


def _vmapped(f: FlatFunction, mapped: Sequence[str]) -> FlatFunction:
    return lambda arrays: jax.vmap(lambda item: f(arrays | item))({k: arrays[k] for k in mapped})


def _another(x: Any) -> Any:
    """Returns an array that is likely to be a valid argument too."""
    if is_floating(x.dtype):
        return np.asarray(0.9 * x, x.dtype)
    return jnp.roll(x, 1) if x.ndim else x


def _stacked(items: Sequence[Tree]) -> Tree:
    return jax.tree.map(lambda *xs: jnp.stack(xs), *items)


class _TwoItems:
    """Two calls that differ in the `mapped` arrays and in their cotangents."""

    def __init__(self, subject: Subject, mapped: Sequence[str]) -> None:
        self._subject, self._mapped = subject, mapped
        self._cotangents = subject.cotangents, subject.other_cotangents
        items = [{name: item[name] for name in mapped} for item in self._items(subject.point)]
        self._batch = subject.point | _stacked(items), _stacked(self._cotangents)

    def _items(self, point: Arrays) -> list[Arrays]:
        return [point, point | {name: _another(point[name]) for name in self._mapped}]

    def _one_by_one(self, point: Arrays) -> Passes:
        return _stacked(list(map(self._subject.passes, self._items(point), self._cotangents)))

    def compare_gradient_of(self, transform: Function, how: str) -> None:
        def summed(point: Arrays) -> Passes:
            results, each = self._one_by_one(point)
            return Passes(
                results, {k: g if k in self._mapped else g.sum(0) for k, g in each.items()}
            )

        found = compiled_passes(transform(self._subject.f, self._mapped))(*self._batch)
        self._subject.compare_passes(found, summed, how)

    def compare_vmap_of_gradient(self, how: str) -> None:
        """All arrays must be mapped."""
        found = quick_jit(jax.vmap(functools.partial(both_passes, self._subject.f)))(*self._batch)
        self._subject.compare_passes(found, self._one_by_one, how)


def vmap(subject: Subject) -> str:
    if len(subject.members) > 1:
        for argument, names in subject.members.items():
            _TwoItems(subject, names).compare_gradient_of(_vmapped, f"under vmap over `{argument}`")
    together = _TwoItems(subject, list(subject.point))
    together.compare_gradient_of(_vmapped, "under vmap over all arguments")
    together.compare_vmap_of_gradient("under vmap over the gradient")
    return ""


def scan(subject: Subject) -> str:
    _TwoItems(subject, subject.first_argument).compare_gradient_of(scanned, "inside scan")
    return ""


def dtypes(subject: Subject) -> str:
    """Runs with all arguments in each half precision, and in the mixture that was given."""
    real = {k: x for k, x in floats_of(subject.point).items() if not k.endswith((".real", ".imag"))}
    refused = []
    for dtype in (jnp.bfloat16, jnp.float16):
        half, largest = np.dtype(dtype).name, float(jnp.finfo(dtype).max)
        narrow = {name: np.clip(x, -largest, largest).astype(dtype) for name, x in real.items()}
        if _takes(subject.f, subject.point | narrow):
            _compare_with_float32(subject, subject.point | narrow, half)
        else:
            refused.append(half)
    if len({subject.given[name].dtype for name in real}) > 1:
        _compare_with_float32(subject, subject.given, "the given dtypes")
    return f"`f` does not take {' or '.join(refused)}" if refused else ""


def _takes(f: FlatFunction, point: Arrays) -> bool:
    try:
        jax.jit(f).lower(point)
    except (TypeError, ValueError, NotImplementedError):
        return False
    return True


def _compare_with_float32(subject: Subject, point: Arrays, half: str) -> None:
    widened = {name: point[name].astype(x.dtype) for name, x in floats_of(subject.point).items()}
    expected = subject.passes(point | widened).gradients
    for name, found in subject.passes(point).gradients.items():
        x = point[name]
        if found.dtype != x.dtype:
            raise Mismatch(f"{name} has dtype {x.dtype}, but its gradient has dtype {found.dtype}")
        fits = np.abs(expected[name]) < 0.99 * float(jnp.finfo(x.dtype).max)
        for i in np.flatnonzero(fits & ~np.isfinite(found))[:1]:
            raise Mismatch(
                f"the gradient of {entry_name(name, x.shape, i)} = {x.flat[i]} is {found.flat[i]} "
                f"in {half}, but {expected[name].flat[i]:.7g} in float32"
            )
