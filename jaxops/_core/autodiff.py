"""Turns a hand-derived backward rule into an operator that works in every mode and order.

A plain `jax.custom_vjp` refuses forward mode, and inside `scan` its mixed second derivatives are
silently wrong. So each one is wrapped in a `jax.custom_jvp` whose tangent map is one opaque linear
primitive. Transposing the primitive runs the backward rule; evaluating it runs that rule's
transpose. Partial evaluation cannot look inside, so only the rule's own residuals are saved.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero
from jax.interpreters import ad, batching

from jaxops._core import compat
from jaxops._core.arrays import cast, with_rank
from jaxops._core.checks import is_floating
from jaxops._core.primitives import call_primitive, replace
from jaxops._core.sharding import vary_together

Forward = Callable[..., tuple[Any, Any]]
Backward = Callable[[Any, Any, Any], Any]


def apply_rule(forward: Forward, backward: Backward, *operands: Any) -> Any:
    """Evaluates an operator on `operands`, which are pytrees of arrays.

    Both rules first get `wanted`: the operands with each array replaced by whether it is being
    differentiated. Neither rule may close over a tracer.

    Args:
        forward: `(wanted, *operands) -> (result, saved)`. Higher orders differentiate it, so its
            own derivatives must be right.
        backward: `(wanted, saved, cotangent) -> cotangents`, linear in `cotangent`. They have the
            structure of the operands, with None for zero, and may be broadcast or of a wider dtype.
    """
    tree: Any
    leaves, tree = jax.tree.flatten(operands)

    def body(*leaves: Array) -> Any:
        return forward(tree.unflatten([False] * len(leaves)), *tree.unflatten(leaves))[0]

    def jvp(primals: Sequence[Array], tangents: Sequence[Any]) -> tuple[Any, Any]:
        flags = [
            is_floating(jax.typeof(primal).dtype) and not isinstance(tangent, SymbolicZero)
            for primal, tangent in zip(primals, tangents, strict=True)
        ]
        wanted = tree.unflatten(flags)
        live = [i for i, flag in enumerate(flags) if flag]
        types = [jax.typeof(primal) for primal in primals]

        def fwd(*leaves: Array) -> tuple[Any, Any]:
            result, saved = forward(wanted, *tree.unflatten(map(jnp.asarray, leaves)))
            return result, compat.pack_keys(saved)

        def bwd(saved: Any, cotangent: Any) -> tuple[Array | None, ...]:
            found = tree.flatten_up_to(
                tuple(backward(wanted, compat.unpack_keys(saved), cotangent))
            )
            return tuple(
                _reduce_to(aval, gradient) if flag and gradient is not None else None
                for gradient, aval, flag in zip(found, types, flags, strict=True)
            )

        operator = jax.custom_vjp(body)
        operator.defvjp(fwd, bwd)
        result, vjp = jax.vjp(
            lambda *xs: operator(*replace(primals, live, xs)), *(primals[i] for i in live)
        )
        return result, _push_forward(vjp, result, [tangents[i] for i in live])

    # It wraps `body`, not the custom_vjp, because `scan` drops this rule on some versions.
    both_modes = jax.custom_jvp(body)
    both_modes.defjvp(jvp, symbolic_zeros=True)
    return both_modes(*vary_together(leaves))


def _reduce_to(aval: Any, cotangent: Array) -> Array:
    """Sums a cotangent over the axes that its operand was broadcast along, then rounds it."""
    if cotangent.shape != aval.shape:
        ones = jnp.ones_like(cotangent)
        (cotangent,) = jax.linear_transpose(
            lambda t: with_rank(cast(t, ones.dtype), ones.ndim) * ones, aval
        )(cotangent)
    if aval.sharding.mesh.explicit_axes and jax.typeof(cotangent).sharding != aval.sharding:
        cotangent = compat.reshard(cotangent, aval.sharding)
    return cast(cotangent, aval.dtype)


def _push_forward(vjp: Any, result: Any, tangents: Sequence[Array]) -> Any:
    residuals, vjp_tree = jax.tree.flatten(vjp)
    results, result_tree = jax.tree.flatten(result)
    types = tuple(map(jax.typeof, results))

    def pull(residuals: Sequence[Array], cotangents: Sequence[Array]) -> tuple[Array, ...]:
        return jax.tree.unflatten(vjp_tree, residuals)(jax.tree.unflatten(result_tree, cotangents))

    def push(residuals: Sequence[Array], tangents: Sequence[Array]) -> tuple[Array, ...]:
        # `linear_transpose` would do, but on JAX 0.7 it cannot transpose a rule with a `scan`.
        zeros = [ad.instantiate_zeros(ad.Zero(aval)) for aval in types]
        return jax.vjp(lambda *cts: pull(residuals, cts), *zeros)[1](tuple(tangents))

    pushed = _linear_p.bind(
        *residuals, *tangents, push=push, pull=pull, saved=len(residuals), types=types
    )
    return jax.tree.unflatten(result_tree, pushed)


def _evaluate(*args: Array, push: Any, saved: int, **_: Any) -> list[Array]:
    return list(push(args[:saved], args[saved:]))


def _transpose(cotangents: Any, *args: Any, pull: Any, saved: int, **_: Any) -> list[Any]:
    if all(type(cotangent) is ad.Zero for cotangent in cotangents):
        return [None] * len(args)
    pulled = pull(args[:saved], tuple(map(ad.instantiate_zeros, cotangents)))
    return [None] * saved + [
        cotangent if ad.is_undefined_primal(tangent) else None
        for cotangent, tangent in zip(pulled, args[saved:], strict=True)
    ]


def _batch(args: Any, dims: Any, *, push: Any, pull: Any, saved: int, types: Any) -> Any:
    residuals = tuple(args[:saved])
    tangents = jax.vmap(lambda *args: args[saved:], tuple(dims))(*args)  # All batched, on axis 0.
    push, pull = (jax.vmap(f, (tuple(dims[:saved]), 0)) for f in (push, pull))
    types = tuple(jax.make_jaxpr(push)(residuals, tangents).out_avals)
    pushed = _linear_p.bind(*residuals, *tangents, push=push, pull=pull, saved=saved, types=types)
    return pushed, [0] * len(pushed)


# Its operands are `saved` residuals, then the tangents in which it is linear.
_linear_p = call_primitive("linear", _evaluate)
ad.primitive_transposes[_linear_p] = _transpose
batching.primitive_batchers[_linear_p] = _batch
