"""Builds an elementwise operator from a declaration of its value and partial derivatives.

A declaration is a function of float32 or float64 arrays that returns `(value, partials)`, one
partial per argument and None for zero. This module adds the checks, dtypes, broadcasting, `jit`
and the gradient rule. The backward pass keeps the arguments and evaluates the declaration again;
the compiler removes whatever a pass does not use.
"""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, ParamSpec

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._base.arrays import cast, keep_weak, with_rank, working_dtype
from jaxops._base.autodiff import apply_rule
from jaxops._base.bits import Bits, packs_bits
from jaxops._base.checks import (
    Domain,
    as_parameter,
    as_real,
    check_option,
    is_floating,
    nan_unless,
    shape_of,
)
from jaxops._base.compiling import always_jit, operator_scope
from jaxops._base.opaque import Dispatched, in_one_step, kept_in_memory, stays_rounded
from jaxops._base.types import Function, Input, Real, Shape, Tree


class Step(NamedTuple):
    """A slope of `inside` where `region` holds, else `outside` (None: exactly 0).

    Neither may depend on `x`. The backward pass then keeps `region` and not `x`: a bit an
    element where packing pays, and else a byte.
    """

    region: Array
    inside: Array | float
    outside: Array | float | None = None


Declared = tuple[Array, Sequence[Any]]  # Each partial is an array, a Step or None.
Declaration = Callable[..., Declared]
Keep = Literal["input", "output"]
KEEPS_OUTPUT = "keep_output"  # Such a call has this scope, within the operator's.
_Arguments = ParamSpec("_Arguments")


@Dispatched
def nan_if_invalid(result: Array, validity: Array) -> Array:
    """Makes a value or a partial NaN where a parameter is invalid, by a factor of NaN or 1."""
    return result * validity


def _rounded(x: Array, dtype: np.dtype) -> Array:
    return stays_rounded(cast(x, dtype)) if dtype.itemsize < x.dtype.itemsize else cast(x, dtype)


def elementwise(
    *, name: str = "", rounded: bool = True, **domains: Domain
) -> Callable[[Declaration], "Elementwise"]:
    """Declares an operator. The arguments named in `domains` are its parameters, and come last.

    The result is `rounded` to the dtype of the other arguments, or else left in the working dtype.
    Profiles show `name`, which by default is the declaration's.
    """
    return lambda f: Elementwise(f, name or f.__name__.lstrip("_"), domains, rounded)


def defaults_compiled_in(function: Callable[_Arguments, Array]) -> Callable[_Arguments, Array]:
    """Spares an eager `function(x)` from sending each default parameter to the device."""
    compiled = always_jit()(function)

    @functools.wraps(function)
    def call(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> Array:
        if len(args) != 1 or kwargs or isinstance(args[0], jax.core.Tracer):
            return function(*args, **kwargs)
        return compiled(as_real("x", args[0]))

    return call


class Elementwise:
    """An elementwise operator, called with the arguments of its declaration, by position."""

    def __init__(
        self, declaration: Declaration, name: str, domains: dict[str, Domain], rounded: bool
    ) -> None:
        self.declaration, self._name, self._rounded = declaration, name, rounded
        self._names = list(inspect.signature(declaration).parameters)
        self._domains = [domains.get(name) for name in self._names]
        self._inputs = len(self._names) - len(domains)

        def evaluate(*operands: Array) -> Array:
            with operator_scope(name):
                return self.trace(*operands)

        evaluate.__name__ = name
        self._compiled = always_jit()(evaluate)

    def __call__(self, *arguments: Input) -> Array:
        return self._compiled(*self.check(*arguments))

    def check(self, *arguments: Input) -> list[Real]:
        """Validates as many of the leading arguments as are given."""
        return [
            as_real(name, value) if domain is None else as_parameter(name, value, domain)
            for name, domain, value in zip(self._names, self._domains, arguments, strict=False)
        ]

    def trace(self, *operands: Real) -> Array:
        """Applies the operator to checked arguments, from within a jitted function."""
        arrays = list(map(jnp.asarray, operands))
        rank = len(self.broadcast_shape(*arrays))
        inputs = arrays[: self._inputs]
        dtype = jnp.result_type(*inputs)
        dtype = dtype if self._rounded else working_dtype(dtype)
        y = apply_rule(
            functools.partial(self._forward, dtype),
            functools.partial(self._backward, dtype),
            *(with_rank(array, rank) for array in arrays),
        )
        return keep_weak(y, *inputs) if self._rounded else y

    def keeping_output(self, **domains: Domain) -> Callable[[Function], "Elementwise"]:
        """Declares a twin that keeps its result for the backward pass, and not its input.

        Decorate the slope as a function of the result and the parameters. `domains` narrow the
        parameters to where the result determines the slope.
        """
        own = zip(self._names, self._domains, strict=True)
        domains = {name: domain for name, domain in own if domain is not None} | domains
        return functools.partial(_KeepingOutput, self.declaration, self._name, domains)

    def broadcast_shape(self, *operands: Real) -> Shape:
        try:
            return jnp.broadcast_shapes(*map(shape_of, operands))
        except (TypeError, ValueError):
            pairs = zip(self._names, map(shape_of, operands), strict=False)
            shapes = ", ".join(f"`{name}` {shape}" for name, shape in pairs if shape)
            raise ValueError(
                f"The shapes do not broadcast: {shapes}. Counted from the last axis, sizes must "
                "match or be 1."
            ) from None

    def _declare(self, dtype: np.dtype, operands: Sequence[Array]) -> tuple[Array, Tree, Array]:
        """Returns the value, the partials, and a factor that is NaN for an invalid parameter."""
        operands, validity = self._widened(dtype, operands)
        return *self.declaration(*operands), validity

    def _widened(self, dtype: np.dtype, operands: Sequence[Array]) -> tuple[list[Array], Array]:
        wide = working_dtype(dtype)
        operands = [cast(x, wide) if is_floating(x.dtype) else x for x in operands]
        valid: Array | bool = True
        for domain, operand in zip(self._domains, operands, strict=True):
            if domain is not None:
                valid = valid & domain.contains(operand)
        return operands, nan_unless(valid, wide)

    def _value_and_region(self, *operands: Array, dtype: np.dtype) -> tuple[Array, Array | None]:
        value, (slope, *_), validity = self._declare(dtype, operands)
        if isinstance(slope, Step):  # The value is a mere selection, and needs no platform's help.
            return cast(value * validity, dtype), slope.region
        return _rounded(nan_if_invalid(value, validity), dtype), None

    def _forward(
        self, dtype: np.dtype, wanted: tuple[bool, ...], x: Array, *others: Array
    ) -> tuple[Array, Tree]:
        value, region = in_one_step(x, *others, f=self._value_and_region, dtype=dtype)
        if region is None or any(wanted[1:]):
            return value, (x, None, others)
        if wanted[0] and region.ndim and packs_bits():
            region = jax.tree.map(kept_in_memory, Bits.of(region))
        return value, (None, region, others)

    def _backward(
        self, dtype: np.dtype, wanted: tuple[bool, ...], saved: Tree, cotangent: Array
    ) -> list[Array | None]:
        x, region, others = saved
        region = region.unpacked() if isinstance(region, Bits) else region
        if x is None:  # Only the two slopes of the Step are used, so any `x` will do.
            x = jnp.zeros_like(region, dtype)
        _, partials, validity = self._declare(dtype, (x, *others))
        cotangent = cast(cotangent, validity.dtype)

        def chain(partial: Array | Step, operand: Array) -> Array:
            if not isinstance(partial, Step):
                gradient = cotangent * nan_if_invalid(partial, validity)
                is_summed = gradient.shape != operand.shape
                return gradient if is_summed else _rounded(gradient, operand.dtype)
            outside = 0 if partial.outside is None else cotangent * partial.outside
            inside = partial.region if region is None else region
            return jnp.where(inside, cotangent * partial.inside, outside) * validity

        return [
            chain(partial, operand) if needed and partial is not None else None
            for partial, operand, needed in zip(partials, (x, *others), wanted, strict=True)
        ]


class _KeepingOutput(Elementwise):
    """Finds the slope from the result. A parameter that is differentiated still needs `x`."""

    def __init__(
        self, declaration: Declaration, name: str, domains: dict[str, Domain], slope: Function
    ) -> None:
        super().__init__(declaration, name, domains, rounded=True)
        self._slope = slope

    def trace(self, *operands: Real) -> Array:
        with jax.named_scope(KEEPS_OUTPUT):
            return super().trace(*operands)

    def _forward(
        self, dtype: np.dtype, wanted: tuple[bool, ...], x: Array, *others: Array
    ) -> tuple[Array, Tree]:
        y, saved = super()._forward(dtype, wanted, x, *others)
        if not wanted[0] or any(wanted[1:]):
            return y, saved
        y = kept_in_memory(y)
        return y, (y, others)

    def _backward(
        self, dtype: np.dtype, wanted: tuple[bool, ...], saved: Tree, cotangent: Array
    ) -> list[Array | None]:
        if any(wanted[1:]):
            return super()._backward(dtype, wanted, saved, cotangent)
        y, others = saved
        operands, validity = self._widened(dtype, (y, *others))
        slope = nan_if_invalid(self._slope(*operands), validity)
        return [cast(cotangent, slope.dtype) * slope, *[None] * len(others)]


def keeping(keep: Keep, its_input: Elementwise, its_output: Elementwise) -> Elementwise:
    """Returns the form of an operator that `keep` names."""
    check_option("keep", keep, ("input", "output"))
    return its_input if keep == "input" else its_output
