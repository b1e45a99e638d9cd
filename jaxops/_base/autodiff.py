"""Turns a hand-derived backward rule into an operator that works in every mode and order.

A plain `jax.custom_vjp` refuses forward mode, and inside `scan` its mixed second derivatives are
silently wrong. So each one is wrapped in a `jax.custom_jvp` whose tangent map is one opaque linear
primitive. Transposing the primitive runs the backward rule; evaluating it runs that rule's
transpose. Partial evaluation cannot look inside, so only the rule's own residuals are saved.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero
from jax.interpreters import ad, batching

from jaxops._base.arrays import cast, with_rank
from jaxops._base.checks import is_inexact
from jaxops._base.compiling import is_jit_disabled
from jaxops._base.linearity import why_not_linear
from jaxops._base.opaque import (
    Dims,
    as_one_primitive,
    call_primitive,
    jvp_skipping_zeros,
    mapped_like,
    transposed,
)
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
        forward: `(wanted, *operands) -> (result, residuals)`. Higher orders differentiate it, so
            its own derivatives must be right. It must read every operand that `vmap` could map.
        backward: `(wanted, residuals, cotangent) -> cotangents`, linear in `cotangent`, which is
            None for a part of the result that nothing uses. They have the structure of the
            operands, with None for zero, and may be broadcast or of a wider dtype.
    """
    leaves, tree = flatten(operands)
    forward, backward = with_current_settings(forward), with_current_settings(backward)

    def body(*leaves: Array) -> Tree:
        return forward(tree.unflatten([False] * len(leaves)), *tree.unflatten(leaves))[0]

    if is_plain():
        return body(*vary_together(leaves))

    def jvp(primals: Sequence[Array], tangents: Sequence[Array]) -> tuple[Tree, Tree]:
        given = nonzero_tangents(primals, tangents)
        flags = [tangent is not None for tangent in given]
        wanted = tree.unflatten(flags)
        live = [i for i, flag in enumerate(flags) if flag]
        types = [jax.typeof(primal) for primal in primals]

        def fwd(*leaves: CustomVJPPrimal) -> tuple[Tree, Tree]:
            return forward(wanted, *tree.unflatten(jnp.asarray(x.value) for x in leaves))

        def bwd(residuals: Tree, cotangent: Tree) -> tuple[Array | None, ...]:
            found = backward(wanted, residuals, floats_only(cotangent))
            found = per_leaf(tuple(found), wanted)
            return tuple(
                _reduce_to(aval, gradient) if flag and gradient is not None else None
                for gradient, aval, flag in zip(found, types, flags, strict=True)
            )

        operator = jax.custom_vjp(body)
        operator.defvjp(fwd, bwd, symbolic_zeros=True)
        result, derivative = Derivative.of(operator, primals, live, is_trusted=True)
        return result, derivative(given)

    # It wraps `body`, not the custom_vjp, because `scan` drops this rule on some versions.
    # `checkify` cannot differentiate a custom_jvp in which it finds something to check.
    both_modes = jax.custom_jvp(functools.partial(as_one_primitive, f=body))
    both_modes.defjvp(with_current_settings(jvp), symbolic_zeros=True)
    return both_modes(*vary_together(list(map(without_reduced_axes, leaves))))


def floats_only(cotangents: Tree) -> Tree:
    """Returns the cotangents, with None for symbolic zeros and for those of integers."""
    return jax.tree.map(lambda cotangent: cotangent if _is_live(cotangent) else None, cotangents)


def _is_live(cotangent: Array | SymbolicZero | ad.Zero) -> bool:
    return not isinstance(cotangent, SymbolicZero | ad.Zero) and is_inexact(cotangent.dtype)


def _reduce_to(aval: Aval, cotangent: Array) -> Array:
    """Sums a cotangent over the axes that its operand was broadcast along, then rounds it."""
    if cotangent.shape != aval.shape:
        ones = jnp.ones_like(cotangent)
        (cotangent,) = jax.linear_transpose(
            lambda t: with_rank(cast(t, ones.dtype), ones.ndim) * ones, aval
        )(cotangent)
    if aval.sharding.mesh.explicit_axes and jax.typeof(cotangent).sharding != aval.sharding:
        cotangent = jax.reshard(cotangent, aval.sharding)
    return cast(cotangent, aval.dtype)


def nonzero_tangents(primals: Sequence[Array], tangents: Sequence[Tree]) -> list[Array | None]:
    """Returns the tangents that a `custom_jvp` rule was given, with None for the zero ones."""
    return [
        None if isinstance(t, SymbolicZero) or not is_inexact(jax.typeof(x).dtype) else t
        for x, t in zip(primals, tangents, strict=True)
    ]


@dataclasses.dataclass(frozen=True)
class Derivative:
    """The derivative of a `jax.custom_vjp` at one point. Call it with a tangent for each primal.

    `pull(residuals, cotangents)` runs the backward rule. It takes a cotangent or None for each
    result that has one, and returns a dict with the cotangents of the primals by position.
    """

    residuals: Sequence[Array]
    pull: Function
    results: Tree  # Their types.
    is_trusted: bool  # Whether the rule is one of ours, and so known to be linear.

    @classmethod
    def of(
        cls,
        operator: Function,
        primals: Sequence[Array],
        positions: Sequence[int],
        is_trusted: bool,
    ) -> tuple[Tree, "Derivative"]:
        """Runs the forward rule, with the primals at `positions` as the ones that vary."""
        varying = {i: primals[i] for i in positions}
        result, linear = jax.linearize(
            lambda xs: operator(*replace(primals, xs, xs.values())), varying
        )
        residuals, linear_tree = flatten(linear)
        inputs, results = jax.tree.map(jax.typeof, (varying, result))
        floats = [i for i, y in enumerate(jax.tree.leaves(results)) if is_inexact(y.dtype)]

        @with_current_settings
        def pull(residuals: Sequence[Array], cotangents: Sequence[Array | None]) -> Tree:
            used = {i: c for i, c in zip(floats, cotangents, strict=True) if c is not None}

            def used_results(tangents: Tree) -> dict[int, Array]:
                pushed = jax.tree.leaves(linear_tree.unflatten(residuals)(tangents))
                return {i: pushed[i] for i in used}

            return jax.linear_transpose(used_results, inputs)(used)[0]

        return result, cls(residuals, pull, results, is_trusted)

    @property
    def _types(self) -> tuple[Aval, ...]:
        return tuple(y for y in jax.tree.leaves(self.results) if is_inexact(y.dtype))

    def replace(self, residuals: Sequence[Array]) -> "Derivative":
        return dataclasses.replace(self, residuals=residuals)

    def without_closure(self) -> "Derivative":
        """Adds what the backward rule closes over to the residuals, as it may run much later."""
        trace = jax.make_jaxpr(self.pull, return_shape=True)
        closed, shapes = trace(self.residuals, self._types)
        jaxpr, count, types = closed.jaxpr, len(closed.consts), self._types

        def pull(residuals: Sequence[Array], cotangents: Sequence[Array | None]) -> Tree:
            pairs = zip(cotangents, types, strict=True)
            given = (ad.instantiate_zeros(ad.Zero(aval)) if c is None else c for c, aval in pairs)
            found = jax.core.eval_jaxpr(jaxpr, residuals[:count], *residuals[count:], *given)
            return jax.tree.unflatten(jax.tree.structure(shapes), found)

        return dataclasses.replace(self, residuals=[*closed.consts, *self.residuals], pull=pull)

    def can_be_transposed(self) -> bool:
        try:
            return not why_not_linear(lambda *cs: self.pull(self.residuals, cs), self._types)
        except jax.errors.JAXTypeError:  # It reads concrete values.
            return False

    def __call__(self, tangents: Sequence[Array | None]) -> Tree:
        """Returns the results' tangents, by a map that JAX itself could only transpose."""
        live = {i: tangent for i, tangent in enumerate(tangents) if tangent is not None}
        positions, pull_all, types, is_trusted = list(live), self.pull, self._types, self.is_trusted

        def pull(residuals: Sequence[Array], cotangents: Sequence[Array | None]) -> Tree:
            found = pull_all(residuals, cotangents)
            return tuple(found[i] for i in positions)

        def push(residuals: Sequence[Array], tangents: Sequence[Array]) -> tuple[Array, ...]:
            def linear(*cotangents: Array) -> Tree:
                return pull(residuals, cotangents)

            if not is_trusted and (reason := why_not_linear(linear, types)):
                raise TypeError(
                    "Forward mode is the transpose of `bwd`, which must be linear in its "
                    f"cotangent, but {reason}. Use reverse mode, such as jax.grad or jax.jacrev."
                )
            return transposed(linear, types)(tuple(tangents))

        results, tree = flatten(self.results)
        floats = [i for i, y in enumerate(results) if is_inexact(y.dtype) and live]
        options = {"push": push, "pull": pull, "types": types, "is_trusted": is_trusted}
        operands = *self.residuals, *live.values()
        pushed = _linear_p.bind(*operands, count=len(self.residuals), **options) if floats else ()
        zeros = [SymbolicZero(y.to_tangent_aval()) for y in results]
        return tree.unflatten(replace(zeros, floats, pushed))


def _evaluate(*args: Array, push: Function, count: int, **_: object) -> list[Array]:
    return list(push(args[:count], args[count:]))


def _jvp(primals: Sequence[Array], tangents: Sequence[Array], **params: Any) -> Tree:
    return jvp_skipping_zeros(functools.partial(_evaluate, **params), primals, tangents)


def _transpose(
    cotangents: Sequence[Array],
    *args: Array,
    pull: Function,
    count: int,
    is_trusted: bool,
    **_: object,
) -> Sequence[Array | None]:
    if not any(map(_is_live, cotangents)):
        return [None] * len(args)
    if is_trusted and is_jit_disabled():
        pull = functools.partial(as_one_primitive, f=pull)
    pulled = pull(args[:count], tuple(c if _is_live(c) else None for c in cotangents))
    return [None] * count + [
        cotangent if ad.is_undefined_primal(tangent) else None
        for cotangent, tangent in zip(pulled, args[count:], strict=True)
    ]


def _batch(
    axis: Any,
    args: Sequence[Array],
    dims: Dims,
    *,
    push: Function,
    pull: Function,
    count: int,
    types: Sequence[Aval],
    **params: object,
) -> tuple[Sequence[Array], Dims]:
    dim = 0 if any(dim is not None for dim in dims) else None
    if dim is not None:

        def with_zeros(*tangents: Array) -> Tree:
            return tangents, [ad.instantiate_zeros(ad.Zero(aval)) for aval in types]

        # All tangents are mapped along axis 0. The zeros only show the results' types.
        mapped = mapped_like(axis, with_zeros, tuple(dims[count:]))
        types = jax.make_jaxpr(lambda *tangents: mapped(*tangents)[1])(*args[count:]).out_avals
        args = *args[:count], *mapped_like(axis, lambda *ts: ts, tuple(dims[count:]))(*args[count:])
    # Even with nothing mapped, a rule may hold a collective over this axis.
    push, pull = (mapped_like(axis, f, (tuple(dims[:count]), dim), dim) for f in (push, pull))
    pushed = _linear_p.bind(*args, push=push, pull=pull, count=count, types=tuple(types), **params)
    return pushed, (dim,) * len(pushed)


# Its operands are `count` residuals, then the tangents in which it is linear.
_linear_p = call_primitive("linear", _evaluate)
_linear_p.def_abstract_eval(lambda *_, types, **__: list(types))
ad.primitive_jvps[_linear_p] = _jvp
ad.primitive_transposes[_linear_p] = _transpose
batching.fancy_primitive_batchers[_linear_p] = _batch
