"""`jax.custom_vjp` with forward mode, and with higher derivatives that hold inside `scan`."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

import jax
from jax import Array
from jax.custom_derivatives import SymbolicZero

from jaxops._base.autodiff import Derivative, nonzero_tangents
from jaxops._base.checks import is_inexact
from jaxops._base.settings import is_plain
from jaxops._base.tangents import Tangents, as_constant, with_tangent
from jaxops._base.trees import closes_over_tracer, flatten, replace
from jaxops._base.types import Function, Tree

_Result = TypeVar("_Result")


class custom_vjp(Generic[_Result]):
    """Gives a function a hand-written reverse-mode derivative, as `jax.custom_vjp` does.

    It takes the same arguments and the same `defvjp(fwd, bwd)`. In reverse mode it gives the same
    gradients from the same residuals, and compiles to the same work. It adds two things:

    - Forward mode (`jvp`, `jacfwd`, `hessian`) is the transpose of `bwd`. That raises a `TypeError`
      if `bwd` is not linear in its cotangent, or passes it through a callback or a `while_loop`.
    - Higher derivatives are those of `bwd` and of the residuals of `fwd`, also inside `scan`. The
      result keeps its rule at every order, if `bwd` can be transposed.

    Under `jaxops.plain()` it is `jax.custom_vjp` itself.

    Args:
        fun: The function.
        nondiff_argnums: The positions of arguments that are not arrays. `bwd` gets them first.
        nondiff_argnames: The same, by name.

    Example:
        >>> @jaxops.custom_vjp
        ... def rounded(x):
        ...     return jnp.round(x)
        >>> rounded.defvjp(lambda x: (jnp.round(x), None), lambda _, g: (g,))
        >>> print(jax.grad(rounded)(1.7), jax.jacfwd(rounded)(1.7))
        1.0 1.0
    """

    def __init__(
        self,
        fun: Callable[..., _Result],
        nondiff_argnums: Sequence[int] = (),
        nondiff_argnames: Sequence[str] = (),
    ) -> None:
        functools.update_wrapper(self, fun)
        self.fun = fun
        self.nondiff_argnums = tuple(sorted({*nondiff_argnums, *_positions(fun, nondiff_argnames)}))
        self.fwd: Function | None = None
        self.bwd: Function | None = None
        self.symbolic_zeros = False
        self._reverse_only = jax.custom_vjp(fun, self.nondiff_argnums)

    def defvjp(
        self,
        fwd: Function,
        bwd: Function,
        symbolic_zeros: bool = False,
        optimize_remat: bool = False,
    ) -> None:
        """Sets the two rules, as the method of `jax.custom_vjp` does.

        Args:
            fwd: Takes the function's arguments, and returns its result and the residuals.
            bwd: Takes the residuals and the result's cotangent, and returns a tuple with a
                cotangent for each argument. None stands for zero.
            symbolic_zeros: Whether the rules are told which arguments and cotangents are in use.
            optimize_remat: Whether `fun` may run for `fwd` where no residual is needed.
        """
        self._reverse_only.defvjp(fwd, bwd, symbolic_zeros, optimize_remat)
        self.fwd, self.bwd, self.symbolic_zeros = fwd, bwd, symbolic_zeros

    def __call__(self, *args: Any, **kwargs: Any) -> _Result:
        given = None if is_plain() or self.bwd is None else _by_position(self.fun, args, kwargs)
        if given is None:  # If the call is wrong, JAX says why.
            return self._reverse_only(*args, **kwargs)
        positions = [i for i in range(len(given)) if i not in self.nondiff_argnums]
        leaves, tree = flatten([given[i] for i in positions])

        def operator(*leaves: Array) -> Tree:
            return self._reverse_only(*replace(given, positions, tree.unflatten(leaves)))

        static = [given[i] for i in self.nondiff_argnums if i < len(given)]
        has_closure = closes_over_tracer((self.bwd, static))
        return _in_both_modes(operator, self.symbolic_zeros, has_closure)(*leaves)


def _positions(fun: Function, names: Sequence[str]) -> list[int]:
    listed = list(inspect.signature(fun).parameters) if names else []
    if unknown := [name for name in names if name not in listed]:
        raise ValueError(f"`nondiff_argnames` has {unknown[0]!r}, but the arguments are {listed}.")
    return list(map(listed.index, names))


def _by_position(
    fun: Function, args: Sequence[Any], kwargs: dict[str, Any]
) -> Sequence[Any] | None:
    """Returns all arguments with their defaults, or None if some cannot be given by position."""
    if isinstance(fun, functools.partial):  # JAX does not read its signature.
        return None if kwargs else args
    try:
        bound = inspect.signature(fun).bind(*args, **kwargs)
    except TypeError:
        return None
    bound.apply_defaults()
    return None if bound.kwargs.keys() & kwargs.keys() else bound.args


def _in_both_modes(operator: Function, symbolic_zeros: bool, has_closure: bool) -> Function:
    """Wraps a function of arrays that calls a `jax.custom_vjp`.

    JAX drops a `custom_jvp` once it has used it, and sometimes inside `scan` before that. So each
    result also goes through `with_tangent`, which a later differentiation still finds.
    """

    def tangents_anew(primals: Sequence[Array], tangents: Tangents) -> Tangents:
        live = [i for i, tangent in enumerate(tangents) if tangent is not None]
        along = [primals[i] for i in live], [tangents[i] for i in live]
        return jax.tree.leaves(jax.jvp(lambda *xs: f(*replace(primals, live, xs)), *along)[1])

    @jax.custom_jvp
    def f(*primals: Array) -> Tree:
        result = operator(*map(as_constant, primals))
        return with_tangent(result, primals, lambda xs, ts, _: tangents_anew(xs, ts))

    def jvp(primals: Sequence[Array], given: Sequence[Array | SymbolicZero]) -> tuple[Tree, Tree]:
        tangents = nonzero_tangents(primals, given)
        floats = [i for i, x in enumerate(primals) if is_inexact(jax.typeof(x).dtype)]
        served = [i for i in floats if tangents[i] is not None or not symbolic_zeros]
        result, derivative = Derivative.of(operator, primals, served, is_trusted=False)
        derivative = derivative.without_closure() if has_closure else derivative

        def later(operands: Sequence[Array], tangents: Tangents, own: Tangents) -> Tangents:
            there, count = derivative.replace(operands[len(primals) :]), len(primals)
            if not there.can_be_transposed():
                return own
            if any(tangents[i] is not None for i in floats if i not in served):
                return tangents_anew(operands[:count], tangents[:count])
            return jax.tree.leaves(there(tangents[:count]))

        ruled = with_tangent(result, (*primals, *derivative.residuals), later)
        # A result that is a residual too must stay one array, or it would be kept twice.
        same = dict(zip(map(id, jax.tree.leaves(result)), jax.tree.leaves(ruled), strict=True))
        return ruled, derivative.replace([same.get(id(r), r) for r in derivative.residuals])(
            tangents
        )

    f.defjvp(jvp, symbolic_zeros=True)
    return f
