"""Reads from a function's jaxpr how its results depend on its arguments.

Forward mode transposes a backward rule, and that is only right if the rule is linear.
"""

from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.core import JaxprEqn, Literal
from jax.interpreters import ad

from jaxops._base import compat
from jaxops._base.checks import concrete, is_inexact
from jaxops._base.types import Aval, Function

# How an array depends on the arguments. Any other string says in which way it is not linear.
_ZERO, _CONSTANT, _LINEAR = "zero", "constant", "linear"
_AFFINE = "it adds something that does not depend on the cotangent"
# These are linear in any one operand. The others with a transpose are linear in all together.
_PRODUCTS = (
    *("mul", "div", "dot_general", "ragged_dot_general", "conv_general_dilated"),
    *("triangular_solve", "custom_linear_solve", "select_and_scatter_add", "select_and_gather_add"),
)
# Some versions of JAX keep the transposes of these in a private table.
_ALSO_LINEAR = (
    *("add", "add_any", "sub", "neg", "convert_element_type", "select_n", "reshape"),
    *("slice", "dynamic_slice", "dynamic_update_slice", "gather", "scatter-add", "scatter"),
)
PASSES_OPERANDS = "jaxops_with_tangent"  # Its results are its first operands.


def _sum(kinds: Sequence[str]) -> str:
    present = set(kinds) - {_ZERO}
    if faults := present - {_CONSTANT, _LINEAR}:
        return min(faults)
    return _AFFINE if len(present) == 2 else next(iter(present), _ZERO)


def _of_value(value: Any) -> str:
    is_number = not jax.dtypes.issubdtype(jax.typeof(value).dtype, jax.dtypes.extended)
    known = concrete(value) if is_number else None
    return _CONSTANT if known is None or known.any() else _ZERO


def _is_float(variable: Any) -> bool:
    return is_inexact(variable.aval.dtype)


def _of_primitive(step: JaxprEqn, kinds: Sequence[str]) -> str:
    name, varying = step.primitive.name, set(kinds) - {_ZERO, _CONSTANT}
    if faults := varying - {_LINEAR}:
        return min(faults)
    pairs = zip(step.invars, kinds, strict=True)
    floats = [kind for v, kind in pairs if _is_float(v)] or list(kinds)
    if name in _PRODUCTS:
        factors = floats[:1] if name == "div" else floats
        if floats.count(_LINEAR) == factors.count(_LINEAR) <= 1:
            return _LINEAR if varying else _ZERO if _ZERO in factors else _CONSTANT
    elif name in _ALSO_LINEAR or step.primitive in ad.primitive_transposes:
        stays_linear = name != "stop_gradient" and all(map(_is_float, step.outvars))
        if stays_linear or not varying:
            return _sum(floats)
    return _not_linear(name) if varying else _CONSTANT


def _not_linear(name: str) -> str:
    return f"it applies `{name}` to the cotangent, which JAX cannot transpose"


def _of_scan(body: Any, kinds: Sequence[str], start: int, count: int) -> list[str]:
    """The carry is the `count` operands from `start`. It may grow more dependent with each step."""
    kinds, carry = list(kinds), slice(start, start + count)
    while True:
        results = _of_jaxpr(body, kinds)
        joined = [_sum(pair) for pair in zip(kinds[carry], results, strict=False)]
        if joined == kinds[carry]:
            return [*joined, *results[count:]]
        kinds[carry] = joined


def _of_step(step: JaxprEqn, kinds: Sequence[str]) -> Sequence[str]:
    name, params = step.primitive.name, step.params
    if name == "scan":
        return _of_scan(params["jaxpr"], kinds, *compat.scan_carry(step))
    if name == "cond" and kinds[0] in (_ZERO, _CONSTANT):
        branches = (_of_jaxpr(branch, kinds[1:]) for branch in params["branches"])
        return list(map(_sum, zip(*branches, strict=True)))
    if name == "optimization_barrier" or name.startswith(PASSES_OPERANDS):
        return kinds[: len(step.outvars)]
    inner = params.get("jaxpr", params.get("call_jaxpr"))
    body = getattr(inner, "jaxpr", inner)
    if body is not None and (len(body.invars), len(body.outvars)) == (
        len(kinds),
        len(step.outvars),
    ):
        return _of_jaxpr(inner, kinds)
    return [_of_primitive(step, kinds)] * len(step.outvars)


def _of_jaxpr(closed: Any, kinds: Sequence[str]) -> list[str]:
    jaxpr = getattr(closed, "jaxpr", closed)
    known = dict(zip(jaxpr.constvars, map(_of_value, getattr(closed, "consts", ())), strict=False))
    known.update(zip(jaxpr.invars, kinds, strict=True))

    def read(v: Any) -> str:
        return _of_value(v.val) if isinstance(v, Literal) else known.get(v, _CONSTANT)

    for step in filter(lambda step: step.outvars, jaxpr.eqns):
        known.update(zip(step.outvars, _of_step(step, list(map(read, step.invars))), strict=True))
    return list(map(read, jaxpr.outvars))


def _of_function(f: Function, types: Sequence[Aval]) -> list[str]:
    return _of_jaxpr(jax.make_jaxpr(f)(*types), [_LINEAR] * len(types))


def why_not_linear(f: Function, types: Sequence[Aval]) -> str | None:
    """Says why a function of cotangents of these types cannot be transposed, or returns None."""
    kind = _sum([_LINEAR, *_of_function(f, types)])
    return None if kind == _LINEAR else kind


def depends_on_arguments(f: Function, types: Sequence[Aval]) -> bool:
    return not set(_of_function(f, types)) <= {_ZERO, _CONSTANT}
