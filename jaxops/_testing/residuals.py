"""Measures what a function saves for its backward pass."""

import jax

from jaxops._base.types import Function, Tree


def saved_bytes(function: Function, *inputs: Tree, constants: Tree = ()) -> int:
    """Adds up the residuals of `function(*inputs, *constants)`, differentiated in its inputs."""

    def residuals(inputs: Tree, constants: Tree) -> Tree:
        return jax.tree.leaves(jax.vjp(lambda *xs: function(*xs, *constants), *inputs)[1])

    return sum(a.size * a.dtype.itemsize for a in jax.eval_shape(residuals, inputs, constants))
