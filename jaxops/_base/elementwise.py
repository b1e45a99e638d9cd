"""Builds an elementwise operator from a function for its value and partial derivatives.

We call that the operator's *declaration*. It is a function of float32 or float64 arrays that
returns `(value, partials)`, one partial per argument and None for zero. This module adds the
checks, dtypes, broadcasting, `jit` and the VJP. The residuals are the arguments, and the backward
pass evaluates the declaration again. The compiler removes whatever a pass does not use.
"""

import collections
import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from operator import attrgetter
from typing import Any, Literal, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_derivatives import SymbolicZero

from jaxops._base.arrays import cast, keep_weak, with_rank, working_dtype
from jaxops._base.autodiff import apply_rule, nonzero_tangents
from jaxops._base.bits import Bits, packs_bits
from jaxops._base.checks import (
    ANYTHING,
    Domain,
    as_parameter,
    as_real,
    check_option,
    is_floating,
    nan_unless,
    shape_of,
)
from jaxops._base.compiling import always_jit, operator_scope
from jaxops._base.declarations import (
    Condition,
    Declaration,
    Step,
    as_declared,
    as_domains,
    check_is_elementwise,
    check_steps,
    signature_of,
)
from jaxops._base.opaque import (
    Call,
    Dispatched,
    Opaque,
    jvp_skipping_zeros,
    kept_in_memory,
    stays_rounded,
)
from jaxops._base.settings import is_plain, plain, with_current_settings
from jaxops._base.trees import sum_of_present
from jaxops._base.types import Function, Input, Real, Shape, Tree

Keep = Literal["input", "output"]
KEEPS_OUTPUT = "keep_output"  # Such a call has this scope, within the operator's.


@Dispatched
def nan_if_invalid(result: Array, validity: Array) -> Array:
    """Makes a value or a partial NaN where a parameter is invalid, by a factor of NaN or 1."""
    return result * validity


def _rounded(x: Array, dtype: np.dtype) -> Array:
    return stays_rounded(cast(x, dtype)) if dtype.itemsize < x.dtype.itemsize else cast(x, dtype)


def _times(partial: Array | Step, factor: Array, validity: Array) -> Array:
    """Multiplies a tangent or a cotangent by a partial derivative."""
    factor = cast(factor, validity.dtype)
    if not isinstance(partial, Step):
        return factor * nan_if_invalid(cast(partial, validity.dtype), validity)
    outside = 0 if partial.outside is None else factor * partial.outside
    return jnp.where(partial.region, factor * partial.inside, outside) * validity


@overload
def elementwise(declaration: Declaration, /, **conditions: Condition) -> "Elementwise": ...
@overload
def elementwise(**conditions: Condition) -> Callable[[Declaration], "Elementwise"]: ...
def elementwise(declaration: Declaration | None = None, /, **conditions: Condition) -> Any:
    """Makes an elementwise operator from a function that returns its value and partial derivatives.

    The function's first argument is the input, and the others are parameters. It receives them as
    float32 or float64 arrays. It returns `(value, partials)`, with one partial for each argument:
    an array, a `Step`, or None for zero. With one argument, it may return its slope bare.

    The operator broadcasts its arguments, returns the dtype of the input, and works in every mode
    and order of differentiation. The partials are its derivative even if they are not the value's
    own. The backward pass keeps only the arguments, and calls the function again.

    Args:
        declaration: The function.
        conditions: For a parameter, a function that tells which of its values are valid, or a
            pair of a description and such a function. An invalid value raises a `ValueError`, or
            gives NaN if it is traced.

    Example:
        >>> @jaxops.elementwise(b=("above 0", lambda b: b > 0))
        ... def squareplus(x, b=4.0):
        ...     root = jnp.sqrt(x * x + b)
        ...     return (x + root) / 2, ((1 + x / root) / 2, 1 / (4 * root))
        >>> print(squareplus(0.0), jax.grad(squareplus)(0.0), squareplus(0.0, b=16))
        1.0 0.5 2.0
    """
    if declaration is None:
        return functools.partial(Elementwise, conditions=conditions)
    return Elementwise(declaration, conditions)


def elementwise_with_options(
    *, name: str = "", inputs: int = 1, rounded: bool = True, **conditions: Condition
) -> Callable[[Declaration], "Elementwise"]:
    """Works like `elementwise`, with the options that only our own operators need.

    The result is `rounded` to the promoted dtype of the first `inputs` arguments, or else left in
    the working dtype. Profiles show `name`, which by default is the declaration's.
    """
    return lambda declaration: Elementwise(declaration, conditions, name, inputs, rounded)


class _ValueStep(Opaque):
    """Computes an operator's value. Differentiating it gives the declared partials."""

    def jvp(self, call: Call, primals: Sequence[Array], tangents: Sequence[Array]) -> Tree:
        def with_rule(*leaves: Array) -> list[Array]:
            return jax.tree.leaves(call.apply(_with_declared_partials, *leaves))

        return jvp_skipping_zeros(with_rule, primals, tangents)


@_ValueStep
def _value_and_region(
    *operands: Array, operator: "Elementwise", dtype: np.dtype
) -> tuple[Array, Array | None]:
    """Returns the result. If the derivative in the input is a `Step`, it returns its region too."""
    value, (slope, *_), validity = operator.declare(dtype, operands)
    value = jnp.broadcast_to(cast(value, validity.dtype), operator.broadcast_shape(*operands))
    if isinstance(slope, Step):  # The value is a mere selection, and needs no platform's help.
        return cast(value * validity, dtype), jnp.asarray(slope.region)
    return _rounded(nan_if_invalid(value, validity), dtype), None


def _with_declared_partials(*operands: Array, operator: "Elementwise", dtype: np.dtype) -> Tree:
    """Calls `_value_and_region` through a `jax.custom_jvp`."""

    def jvp(primals: Sequence[Array], tangents: Sequence[Array]) -> Tree:
        results = operator.value_and_region(dtype, primals)
        _, partials, validity = operator.declare(dtype, primals)
        pairs = zip(partials, nonzero_tangents(primals, tangents), strict=True)
        terms = [_times(p, t, validity) for p, t in pairs if p is not None and t is not None]
        zeros = jax.tree.map(lambda y: SymbolicZero(jax.typeof(y).to_tangent_aval()), results)
        if not terms:
            return results, zeros
        return results, (cast(sum_of_present(*terms), dtype) * jnp.ones_like(results[0]), zeros[1])

    f = jax.custom_jvp(lambda *xs: _value_and_region(*xs, operator=operator, dtype=dtype))
    f.defjvp(with_current_settings(jvp), symbolic_zeros=True)
    return f(*operands)


class Elementwise:
    """An elementwise operator. It takes the arguments of its declaration."""

    def __init__(
        self,
        declaration: Declaration,
        conditions: Mapping[str, Condition],
        name: str = "",
        inputs: int = 1,
        rounded: bool = True,
    ) -> None:
        functools.update_wrapper(self, declaration, updated=())
        self.declaration, self._inputs, self._rounded = declaration, inputs, rounded
        self._name = name or getattr(declaration, "__name__", "elementwise").lstrip("_")
        self._signature = signature_of(declaration)
        parameters = self._signature.parameters.values()
        self._names, self._defaults = [p.name for p in parameters], [p.default for p in parameters]
        required = max((i + 1 for i, p in enumerate(parameters) if p.default is p.empty), default=0)
        positional = sum(p.kind != p.KEYWORD_ONLY for p in parameters)
        self._positional_counts = range(required, positional + 1)
        self._conditions = conditions
        self._domains = as_domains(conditions, self._names[inputs:])
        # Our declarations are tested, and their values have the right derivatives of their own.
        self._is_ours = str(self.__module__).startswith("jaxops._")
        self._closes_over_tracer: bool | None = False if self._is_ours else None
        if self._signature.return_annotation is not self._signature.empty:
            self.__signature__ = self._signature.replace(return_annotation=Array)

        def evaluate(*operands: Array | None) -> Array:
            pairs = zip(operands, self._defaults, strict=True)
            with operator_scope(self._name):
                return self.trace(*(default if x is None else x for x, default in pairs))

        evaluate.__name__ = self._name
        self._compiled = always_jit()(evaluate)

    def __call__(self, *args: Input, **kwargs: Input) -> Array:
        if kwargs or len(args) not in self._positional_counts:
            bound = self._signature.bind(*args, **kwargs)
            bound.apply_defaults()
            args = tuple(bound.arguments.values())
        operands = self.check(*args, *self._defaults[len(args) :])
        if self._closes_over_tracer is None:
            self._closes_over_tracer = self._trace_once(operands)
        # A default is compiled in, which spares an eager call from sending it to the device.
        pairs = zip(operands, self._defaults, strict=True)
        given = [None if x is default and type(x) is float else x for x, default in pairs]
        if self._closes_over_tracer:  # Our primitives cannot hold a traced constant.
            with plain():
                return self._compiled(*given)
        return self._compiled(*given)

    def __repr__(self) -> str:
        return f"<elementwise operator {self._name}>"

    def __reduce__(self) -> str | tuple[Any, ...]:
        """Pickles by name, as a function does, unless the name still belongs to the declaration."""
        name = getattr(self, "__qualname__", "")
        with contextlib.suppress(AttributeError, KeyError):
            if attrgetter(name)(sys.modules[self.__module__]) is self:
                return name
        return functools.partial(elementwise, **self._conditions), (self.declaration,)

    def _trace_once(self, operands: Sequence[Real]) -> bool:
        """Tells whether the declaration reads a traced value that is not among its arguments."""
        closed = jax.make_jaxpr(lambda *xs: self.declare(*self._prepared(xs)))(*operands)
        return any(isinstance(constant, jax.core.Tracer) for constant in closed.consts)

    def check(self, *arguments: Input) -> list[Real]:
        """Validates as many of the leading arguments as are given."""
        return [
            as_real(name, value)
            if i < self._inputs
            else as_parameter(name, value, self._domains.get(name, ANYTHING))
            for i, (name, value) in enumerate(zip(self._names, arguments, strict=False))
        ]

    def _prepared(self, operands: Sequence[Real]) -> tuple[np.dtype, list[Array]]:
        """Returns the result's dtype, and the operands as scalars or arrays of one rank."""
        arrays = list(map(jnp.asarray, operands))
        rank = len(self.broadcast_shape(*arrays))
        dtype = jnp.result_type(*arrays[: self._inputs])
        return dtype if self._rounded else working_dtype(dtype), [
            with_rank(x, rank) for x in arrays
        ]

    def trace(self, *operands: Real) -> Array:
        """Applies the operator to arguments that passed `check`, inside a jitted function."""
        dtype, arrays = self._prepared(operands)
        if not self._is_ours:
            check_is_elementwise(self._name, self.declare(dtype, arrays)[:2], arrays)
            check_steps(self._name, lambda *xs: self.declare(dtype, xs), arrays)
        forward = functools.partial(self._forward, dtype)
        y = apply_rule(forward, functools.partial(self._backward, dtype), *arrays)
        return keep_weak(y, *operands[: self._inputs]) if self._rounded else y

    def keeping_output(self, **domains: Domain) -> Callable[[Function], "Elementwise"]:
        """Makes a copy of the operator whose residual is its result, and not its input.

        Decorate the slope as a function of the result and the parameters. `domains` narrow the
        parameters to where the result determines the slope.
        """
        return functools.partial(_KeepingOutput, self.declaration, self._domains | domains)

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

    def declare(self, dtype: np.dtype, operands: Sequence[Array]) -> tuple[Array, Tree, Array]:
        """Returns the value, the partials, and a factor that is NaN for an invalid parameter."""
        operands, validity = self._widened(dtype, operands)
        named = dict(zip(self._names, operands, strict=True))
        bound = inspect.BoundArguments(self._signature, collections.OrderedDict(named))
        returned = self.declaration(*bound.args, **bound.kwargs)
        return *as_declared(self._name, returned, named), validity

    def _widened(self, dtype: np.dtype, operands: Sequence[Array]) -> tuple[list[Array], Array]:
        wide = working_dtype(dtype)
        operands = [cast(x, wide) if is_floating(x.dtype) else x for x in operands]
        valid: Array | bool = True
        for name, domain in self._domains.items():
            valid = valid & domain.contains(operands[self._names.index(name)])
        return operands, nan_unless(valid, wide)

    def value_and_region(self, dtype: np.dtype, operands: Sequence[Array]) -> Tree:
        if is_plain() and not self._is_ours:
            return _with_declared_partials(*operands, operator=self, dtype=dtype)
        return _value_and_region(*operands, operator=self, dtype=dtype)

    def _forward(
        self, dtype: np.dtype, wanted: tuple[bool, ...], x: Array, *others: Array
    ) -> tuple[Array, Tree]:
        value, region = self.value_and_region(dtype, (x, *others))
        if region is None or any(wanted[1:]):
            return value, (x, None, others)
        if wanted[0] and region.ndim and packs_bits():
            region = jax.tree.map(kept_in_memory, Bits.of(region))
        return value, (None, region, others)

    def _backward(
        self, dtype: np.dtype, wanted: tuple[bool, ...], residuals: Tree, cotangent: Array
    ) -> list[Array | None]:
        x, region, others = residuals
        region = region.unpacked() if isinstance(region, Bits) else region
        if x is None:  # Only the two slopes of the Step are used, so any `x` will do.
            x = jnp.zeros_like(region, dtype)
        _, partials, validity = self.declare(dtype, (x, *others))
        cotangent = cast(cotangent, validity.dtype)

        def chain(partial: Array | Step, operand: Array) -> Array:
            if isinstance(partial, Step):
                step = partial if region is None else partial._replace(region=region)
                return _times(step, cotangent, validity)
            gradient = _times(partial, cotangent, validity)
            is_summed = gradient.shape != operand.shape
            return gradient if is_summed else _rounded(gradient, operand.dtype)

        return [
            chain(partial, operand) if needed and partial is not None else None
            for partial, operand, needed in zip(partials, (x, *others), wanted, strict=True)
        ]


class _KeepingOutput(Elementwise):
    """Finds the slope from the result. A parameter that is differentiated still needs `x`."""

    def __init__(
        self, declaration: Declaration, domains: dict[str, Domain], slope: Function
    ) -> None:
        super().__init__(declaration, domains)
        self._slope = slope

    def trace(self, *operands: Real) -> Array:
        with jax.named_scope(KEEPS_OUTPUT):
            return super().trace(*operands)

    def _forward(
        self, dtype: np.dtype, wanted: tuple[bool, ...], x: Array, *others: Array
    ) -> tuple[Array, Tree]:
        y, residuals = super()._forward(dtype, wanted, x, *others)
        if not wanted[0] or any(wanted[1:]):
            return y, residuals
        y = kept_in_memory(y)
        return y, (y, others)

    def _backward(
        self, dtype: np.dtype, wanted: tuple[bool, ...], residuals: Tree, cotangent: Array
    ) -> list[Array | None]:
        if any(wanted[1:]):
            return super()._backward(dtype, wanted, residuals, cotangent)
        y, others = residuals
        operands, validity = self._widened(dtype, (y, *others))
        slope = nan_if_invalid(self._slope(*operands), validity)
        return [cast(cotangent, slope.dtype) * slope, *[None] * len(others)]


def keeping(keep: Keep, its_input: Elementwise, its_output: Elementwise) -> Elementwise:
    """Returns the form of an operator that `keep` names."""
    check_option("keep", keep, ("input", "output"))
    return its_input if keep == "input" else its_output
