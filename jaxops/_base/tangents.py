"""An identity whose derivative is a given function. Unlike a `custom_jvp`, JAX never drops it."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array
from jax.interpreters import ad, batching

from jaxops._base.checks import is_inexact
from jaxops._base.linearity import PASSES_OPERANDS
from jaxops._base.opaque import Dims, call_primitive, mapped_like
from jaxops._base.trees import flatten
from jaxops._base.types import Tree

Tangents = Sequence[Any]  # None stands for zero.
# `(operands, their tangents, the values' own tangents) -> the values' tangents`
TangentRule = Callable[[Sequence[Array], Tangents, Tangents], Tangents]


def with_tangent(values: Tree, operands: Sequence[Array], rule: TangentRule) -> Tree:
    """Returns `values`, which come from `operands`, with the tangents that `rule` gives."""
    leaves, tree = flatten(values)
    if not any(isinstance(x, jax.core.Tracer) for x in (*leaves, *operands)):
        return values  # Nothing can differentiate them any more.
    return tree.unflatten(_with_tangent_p.bind(*leaves, *operands, count=len(leaves), rule=rule))


def as_constant(x: Array) -> Array:
    """Works like `stop_gradient`, but a backward rule that applies it can still be transposed."""
    return with_tangent(x, (), lambda *_: [None])


def _values(*args: Array, count: int, **_: object) -> Sequence[Array]:
    return list(args[:count])


def _only_live(tangents: Tangents) -> Tangents:
    def is_live(tangent: Any) -> bool:
        is_zero = tangent is None or isinstance(
            tangent, ad.Zero | jax.custom_derivatives.SymbolicZero
        )
        return not is_zero and is_inexact(jax.typeof(tangent).dtype)

    return [tangent if is_live(tangent) else None for tangent in tangents]


def _jvp(args: Sequence[Array], tangents: Tangents, *, count: int, rule: TangentRule) -> Tree:
    tangents = _only_live(tangents)
    values = with_tangent(list(args[:count]), args[count:], rule)
    found = rule(args[count:], tangents[count:], tangents[:count])
    zeros = (ad.Zero(jax.typeof(y).to_tangent_aval()) for y in values)
    return values, [z if t is None else t for z, t in zip(zeros, _only_live(found), strict=True)]


def _batch(axis: Any, args: Sequence[Array], dims: Dims, *, count: int, rule: TangentRule) -> Tree:
    of_values, of_operands = list(dims[:count]), list(dims[count:])
    if all(dim is None for dim in dims):
        return with_tangent(list(args[:count]), args[count:], rule), of_values

    def of_item(operands: Sequence[Array], tangents: Tangents, own: Tangents) -> Tangents:
        return _only_live(rule(operands, tangents, own))

    def mapped(operands: Sequence[Array], tangents: Tangents, own: Tangents) -> Tangents:
        each = mapped_like(axis, of_item, (of_operands, of_operands, 0))
        return each(list(operands), list(tangents), list(own))

    values = mapped_like(axis, lambda values: values, (of_values,))(list(args[:count]))
    return with_tangent(values, args[count:], mapped), [0] * count


_with_tangent_p = call_primitive(PASSES_OPERANDS.removeprefix("jaxops_"), _values)
_with_tangent_p.def_abstract_eval(_values)
ad.primitive_jvps[_with_tangent_p] = _jvp
ad.primitive_transposes[_with_tangent_p] = lambda cotangents, *args, count, **_: [
    *(c if ad.is_undefined_primal(x) else None for c, x in zip(cotangents, args, strict=False)),
    *[None] * (len(args) - count),
]
batching.fancy_primitive_batchers[_with_tangent_p] = _batch
