"""The function under test at its arguments, with what all checks need to know about it."""

import contextlib
import functools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops._base.arrays import working_dtype
from jaxops._base.types import Function
from jaxops._testing.comparing import Tolerance
from jaxops._testing.compiling import quick_jit
from jaxops._testing.differences import random_signed
from jaxops._testing.flattening import Arguments, Arrays, FlatFunction, floats_of, with_floats_as

_IN_A_JAXPR = {"bf16": jnp.bfloat16, "f16": jnp.float16, "f32": jnp.float32, "f64": jnp.float64}


class Passes(NamedTuple):
    results: Arrays
    gradients: Arrays


def both_passes(
    f: FlatFunction, point: Arrays, cotangents: Arrays, names: Sequence[str] | None = None
) -> Passes:
    """Differentiates `f` in the arrays of these names, by default all floats."""

    def split(floats: Arrays) -> tuple[Arrays, Arrays]:
        results = f(point | floats)
        return floats_of(results), results

    varied = {name: x for name, x in floats_of(point).items() if names is None or name in names}
    floats, pull, results = jax.vjp(split, varied, has_aux=True)
    (gradients,) = pull(
        {name: jnp.asarray(cotangents[name], y.dtype) for name, y in floats.items()}
    )
    return Passes(results, gradients)


def compiled_passes(f: FlatFunction) -> Callable[[Arrays, Arrays], Passes]:
    compiled = quick_jit(functools.partial(both_passes, f))
    return lambda point, cotangents: jax.device_get(compiled(point, cotangents))


def cotangents_for(results: Arrays, seed: int) -> Arrays:
    """Returns random ones, and 0 where a result is not finite."""
    return {
        name: np.where(np.isfinite(y), random_signed(y.shape, seed, i), 0).astype(np.float32)
        for i, (name, y) in enumerate(sorted(floats_of(results).items()))
    }


def scanned(f: FlatFunction, mapped: Sequence[str]) -> FlatFunction:
    """Scans `f` over the `mapped` arrays. The others are constants of the loop."""

    def run(arrays: Arrays) -> Arrays:
        items = {name: arrays[name] for name in mapped}
        return lax.scan(lambda _, item: (None, f(arrays | item)), None, items)[1]

    return run


def on_device(arrays: Arrays) -> Arrays:
    return jax.tree.map(jnp.asarray, arrays)


class Subject:
    """`given` holds the arguments, and `point` the same with half precision widened."""

    def __init__(self, f: Function, arguments: Arguments, reference: Function | None) -> None:
        self.f, self.members = arguments.flat(f), arguments.members
        self.reference = None if reference is None else arguments.flat(reference)
        floats = floats_of(arguments.arrays)
        widened = {name: x.astype(working_dtype(x.dtype)) for name, x in floats.items()}
        self.given, self.point = arguments.arrays, arguments.arrays | widened
        self.results = jax.device_get(self.f(on_device(self.point)))
        self.cotangents, self.other_cotangents = (cotangents_for(self.results, s) for s in (0, 1))
        if not (floats and self.cotangents):
            raise ValueError("`f` must take and return at least one float, to have a gradient.")
        self.first_argument = next(iter(self.members.values()))
        self._passes = compiled_passes(self.f)

    def passes(self, point: Arrays, cotangents: Arrays | None = None) -> Passes:
        return self._passes(point, cotangents or self.cotangents)

    def _jaxpr(self, point: Arrays) -> str:
        try:
            return str(jax.make_jaxpr(self.f)(point))
        except jax.errors.JAXTypeError:  # The checks that compile `f` will report this.
            return ""

    def tolerance_at(self, point: Arrays) -> Tolerance:
        """Follows the narrowest float that `f` computes with."""
        jaxpr = self._jaxpr(point)
        used = [dtype for name, dtype in _IN_A_JAXPR.items() if re.search(rf":{name}\[", jaxpr)]
        return Tolerance(max(float(jnp.finfo(dtype).eps) for dtype in used or [jnp.float32]))

    @functools.cached_property
    def tolerance(self) -> Tolerance:
        return self.tolerance_at(self.point)

    @functools.cached_property
    def draws_at_random(self) -> bool:
        """A key gives other numbers in 64-bit mode, so results from there cannot be compared."""
        return "random_" in self._jaxpr(self.point)

    @functools.cached_property
    def _takes_float64(self) -> bool:
        with jax.enable_x64(True):
            try:
                jax.eval_shape(self.f, with_floats_as(np.float64, self.point))
            except (TypeError, ValueError):
                return False
        return True

    @contextlib.contextmanager
    def in_float64(self, point: Arrays) -> Iterator[Arrays]:
        """Turns 64-bit mode on and yields the widened arguments, if `f` can take them."""
        if not self._takes_float64:
            yield point
            return
        with jax.enable_x64(True):
            yield with_floats_as(np.float64, point)

    def neighbours(self) -> Iterator[Arrays]:
        """Yields the arguments with one of them changed by a few roundings."""
        for name, x in floats_of(self.point).items():
            for change in (-16 * self.tolerance.epsilon, 16 * self.tolerance.epsilon):
                yield self.point | {name: np.asarray(x * (1 + change), x.dtype)}

    def compare(self, found: Arrays, expect: FlatFunction, wording: str) -> None:
        """Raises a `Mismatch` unless `found` is `expect(self.point)`."""
        nearby = functools.cache(lambda: list(map(expect, self.neighbours())))
        self.tolerance.compare(found, expect(self.point), wording, nearby)

    def compare_passes(self, found: Passes, expect: Callable[[Arrays], Passes], how: str) -> None:
        wording = f"{{entry}} is {{found}} {how}, but {{expected}} otherwise"
        self.compare(found.results, lambda point: expect(point).results, wording)
        self.compare(
            found.gradients, lambda point: expect(point).gradients, f"the gradient of {wording}"
        )
