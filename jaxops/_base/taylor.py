"""Gives `jax.experimental.jet` an operator's Taylor series, from the operator's own derivatives.

`jet` cannot enter a `custom_jvp`, so an operator that meets its tracers stands in as one primitive.
"""

import math
import sys
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive

from jaxops._base.checks import is_floating
from jaxops._base.trees import flatten, replace
from jaxops._base.types import Function, Tree

_JET = "jax.experimental.jet"


def has_series(arguments: Tree) -> bool:
    """Tells whether `jet` traces an argument. A program that never imported it pays no search."""
    jet = sys.modules.get(_JET)
    return jet is not None and any(
        isinstance(x, jet.JetTracer) and x.terms is not jet.zero_series
        for x in jax.tree.leaves(arguments)
    )


def expand(f: Function, arguments: Sequence[Tree]) -> Tree:
    """Returns `f(*arguments)` with its series, where `has_series(arguments)`."""
    jet = sys.modules[_JET]
    jet.jet_rules[_series_p] = _rule
    leaves, tree = flatten(arguments)
    traced = {i: x for i, x in enumerate(leaves) if isinstance(x, jet.JetTracer)}
    structures = []

    def flat(*xs: Array) -> list[Array]:
        results = f(*tree.unflatten(replace(leaves, traced, xs)))
        structures.append(jax.tree.structure(results))
        return jax.tree.leaves(results)

    results = _series_p.bind(*traced.values(), f=flat)
    return jax.tree.unflatten(structures[0], results)


def _derivative(f: Callable[[Array], list[Array]]) -> Callable[[Array], list[Array]]:
    return lambda t: jax.jvp(f, (t,), (jnp.ones_like(t),))[1]


def _rule(primals: Sequence[Array], series: Sequence[Sequence[Array]], *, f: Function) -> Tree:
    """Finds the Taylor coefficients of the results. The work doubles with each order."""

    def on_curve(t: Array) -> list[Array]:
        def moved(x: Array, terms: Sequence[Array]) -> Array:
            if not is_floating(dtype := jnp.result_type(x)):
                return x
            return x + sum(c * t.astype(dtype) ** k for k, c in enumerate(terms, 1))

        return [y if is_floating(y.dtype) else 0 * t for y in f(*map(moved, primals, series))]

    coefficients = []
    derivative: Callable[[Array], list[Array]] = on_curve
    for order in range(1, len(series[0]) + 1):
        derivative = _derivative(derivative)
        coefficients.append([d / math.factorial(order) for d in derivative(jnp.zeros(()))])
    return f(*primals), [list(each) for each in zip(*coefficients, strict=True)]


_series_p = Primitive("jaxops_series")
_series_p.multiple_results = True
