"""Turns a hand-derived backward rule into an operator that works in every mode and order.

A plain `jax.custom_vjp` refuses forward mode, and inside `scan` its mixed second derivatives are
silently wrong. So each one is wrapped in a `jax.custom_jvp` whose tangent map is one opaque linear
primitive. Transposing the primitive runs the backward rule; evaluating it runs that rule's
transpose. Partial evaluation cannot look inside, so only the rule's own residuals are saved.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero
from jax.interpreters import ad

from jaxops._base import compat
from jaxops._base.arrays import cast, with_rank
from jaxops._base.checks import is_floating
from jaxops._base.compiling import is_jit_disabled
from jaxops._base.opaque import Dims, call_primitive, in_one_step, jvp_where_live, transposed
from jaxops._base.settings import is_plain, with_current_settings
from jaxops._base.sharding import vary_together, without_reduced_axes
from jaxops._base.trees import flatten, per_leaf, replace
from jaxops._base.types import Aval, Function, Tree

Forward = Callable[..., tuple[Tree, Tree]]
Backward = Callable[[Tree, Tree, Tree], Tree]


def apply_rule(forward: Forward, backward: Backward, *operands: Tree) -> Tree:
    """Evaluates an operator on `operands`, which are pytrees of arrays.

    Both rules first get `wanted`: the operands with each array replaced by whether it is being
    differentiated. They run under the JAX settings of this call, and may not close over a tracer.

    Args:
        forward: `(wanted, *operands) -> (result, saved)`. Higher orders differentiate it, so its
            own derivatives must be right.
        backward: `(wanted, saved, cotangent) -> cotangents`, linear in `cotangent`, which is None
            for a part of the result that nothing uses. They have the structure of the operands,
            with None for zero, and may be broadcast or of a wider dtype.
    """
    leaves, tree = flatten(operands)
    forward, backward = with_current_settings(forward), with_current_settings(backward)

    def body(*leaves: Array) -> Tree:
        return forward(tree.unflatten([False] * len(leaves)), *tree.unflatten(leaves))[0]

    if is_plain():
        return body(*vary_together(leaves))

    def jvp(primals: Sequence[Array], tangents: Sequence[Array]) -> tuple[Tree, Tree]:
        flags = [
            is_floating(jax.typeof(primal).dtype) and not isinstance(tangent, SymbolicZero)
            for primal, tangent in zip(primals, tangents, strict=True)
        ]
        wanted = tree.unflatten(flags)
        live = [i for i, flag in enumerate(flags) if flag]
        types = [jax.typeof(primal) for primal in primals]

        def fwd(*leaves: CustomVJPPrimal) -> tuple[Tree, Tree]:
            result, saved = forward(wanted, *tree.unflatten(jnp.asarray(x.value) for x in leaves))
            return result, compat.pack_keys(saved)

        def bwd(saved: Tree, cotangent: Tree) -> tuple[Array | None, ...]:
            found = backward(wanted, compat.unpack_keys(saved), floats_only(cotangent))
            found = per_leaf(tuple(found), wanted)
            return tuple(
                _reduce_to(aval, gradient) if flag and gradient is not None else None
                for gradient, aval, flag in zip(found, types, flags, strict=True)
            )

        operator = jax.custom_vjp(body)
        operator.defvjp(fwd, bwd, symbolic_zeros=True)
        result, linear = jax.linearize(
            lambda *xs: operator(*replace(primals, live, xs)), *(primals[i] for i in live)
        )
        return result, _push_forward(linear, result, [tangents[i] for i in live])

    # It wraps `body`, not the custom_vjp, because `scan` drops this rule on some versions.
    # `checkify` cannot differentiate a custom_jvp in which it finds something to check.
    both_modes = jax.custom_jvp(functools.partial(in_one_step, f=body))
    both_modes.defjvp(with_current_settings(jvp), symbolic_zeros=True)
    return both_modes(*vary_together(list(map(without_reduced_axes, leaves))))


def floats_only(cotangents: Tree) -> Tree:
    """Returns the cotangents, with None for symbolic zeros and for those of integers."""
    return jax.tree.map(lambda cotangent: cotangent if _is_live(cotangent) else None, cotangents)


def _is_live(cotangent: Array | SymbolicZero | ad.Zero) -> bool:
    return not isinstance(cotangent, SymbolicZero | ad.Zero) and is_floating(cotangent.dtype)


def _reduce_to(aval: Aval, cotangent: Array) -> Array:
    """Sums a cotangent over the axes that its operand was broadcast along, then rounds it."""
    if cotangent.shape != aval.shape:
        ones = jnp.ones_like(cotangent)
        (cotangent,) = jax.linear_transpose(
            lambda t: with_rank(cast(t, ones.dtype), ones.ndim) * ones, aval
        )(cotangent)
    if aval.sharding.mesh.explicit_axes and jax.typeof(cotangent).sharding != aval.sharding:
        cotangent = compat.reshard(cotangent, aval.sharding)
    return cast(cotangent, aval.dtype)


def _push_forward(linear: Function, result: Tree, tangents: Sequence[Array]) -> Tree:
    """Returns `linear(*tangents)`, for a map that JAX itself can only transpose."""
    residuals, linear_tree = jax.tree.flatten(linear)
    results, result_tree = jax.tree.flatten(result)
    floats = [i for i, y in enumerate(results) if is_floating(y.dtype)]
    inputs, types = list(map(jax.typeof, tangents)), tuple(jax.typeof(results[i]) for i in floats)

    @with_current_settings
    def pull(residuals: Sequence[Array], cotangents: Sequence[Array | None]) -> tuple[Array, ...]:
        used = {i: c for i, c in zip(floats, cotangents, strict=True) if c is not None}

        def used_results(*tangents: Array) -> dict[int, Array]:
            pushed = jax.tree.leaves(jax.tree.unflatten(linear_tree, residuals)(*tangents))
            return {i: pushed[i] for i in used}

        return jax.linear_transpose(used_results, *inputs)(used)

    def push(residuals: Sequence[Array], tangents: Sequence[Array]) -> tuple[Array, ...]:
        return transposed(lambda *cotangents: pull(residuals, cotangents), types)(tuple(tangents))

    pushed = _linear_p.bind(
        *residuals, *tangents, push=push, pull=pull, saved=len(residuals), types=types
    )
    zeros = [SymbolicZero(jax.typeof(y).to_tangent_aval()) for y in results]
    return jax.tree.unflatten(result_tree, replace(zeros, floats, pushed))


def _evaluate(*args: Array, push: Function, saved: int, **_: object) -> list[Array]:
    return list(push(args[:saved], args[saved:]))


def _jvp(primals: Sequence[Array], tangents: Sequence[Array], **params: Any) -> Tree:
    return jvp_where_live(functools.partial(_evaluate, **params), primals, tangents)


def _transpose(
    cotangents: Sequence[Array], *args: Array, pull: Function, saved: int, **_: object
) -> Sequence[Array | None]:
    if not any(map(_is_live, cotangents)):
        return [None] * len(args)
    if is_jit_disabled():
        pull = functools.partial(in_one_step, f=pull)
    pulled = pull(args[:saved], tuple(c if _is_live(c) else None for c in cotangents))
    return [None] * saved + [
        cotangent if ad.is_undefined_primal(tangent) else None
        for cotangent, tangent in zip(pulled, args[saved:], strict=True)
    ]


def _batch(
    args: Sequence[Array],
    dims: Dims,
    *,
    push: Function,
    pull: Function,
    saved: int,
    types: Sequence[Aval],
) -> tuple[Sequence[Array], list[int]]:
    residuals = tuple(args[:saved])
    tangents = jax.vmap(lambda *args: args[saved:], tuple(dims))(*args)  # All batched, on axis 0.
    push, pull = (jax.vmap(f, (tuple(dims[:saved]), 0)) for f in (push, pull))
    types = tuple(jax.make_jaxpr(push)(residuals, tangents).out_avals)
    pushed = _linear_p.bind(*residuals, *tangents, push=push, pull=pull, saved=saved, types=types)
    return pushed, [0] * len(pushed)


# Its operands are `saved` residuals, then the tangents in which it is linear.
_linear_p = call_primitive("linear", _evaluate, _batch)
_linear_p.def_abstract_eval(lambda *_, types, **__: list(types))
ad.primitive_jvps[_linear_p] = _jvp
ad.primitive_transposes[_linear_p] = _transpose
