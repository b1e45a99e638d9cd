"""Turns a function of pytrees into one from named real arrays to named real arrays."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._base.checks import is_floating
from jaxops._base.types import Function, Tree

Arrays = dict[str, Any]
FlatFunction = Callable[[Arrays], Arrays]


def floats_of(arrays: Arrays) -> Arrays:
    return {name: x for name, x in arrays.items() if is_floating(x.dtype)}


def with_floats_as(dtype: Any, arrays: Arrays) -> Arrays:
    return arrays | {name: x.astype(dtype) for name, x in floats_of(arrays).items()}


def _is_array(leaf: object) -> bool:
    """Python's integers and booleans are settings, such as an axis."""
    return isinstance(leaf, Array | np.ndarray | np.generic | float | complex)


def _named_leaves(name: str, tree: Tree) -> list[tuple[str, Any]]:
    return [(name + jax.tree_util.keystr(p), leaf) for p, leaf in jax.tree.leaves_with_path(tree)]


def named_arrays(name: str, tree: Tree) -> Arrays:
    """Names each array of a pytree by its path. A complex one becomes its two parts."""
    arrays: Arrays = {}
    for path, leaf in _named_leaves(name, tree):
        if _is_array(leaf):
            x = leaf if hasattr(leaf, "dtype") else np.asarray(leaf)
            is_complex = jnp.issubdtype(x.dtype, jnp.complexfloating)
            arrays |= {f"{path}.real": x.real, f"{path}.imag": x.imag} if is_complex else {path: x}
    return arrays


def _argument_names(f: Function, count: int) -> list[str]:
    try:
        parameters = list(inspect.signature(f).parameters.values())
    except ValueError:  # A built-in function may have no signature.
        parameters = []
    named = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return [named[i] if i < len(named) else f"args[{i}]" for i in range(count)]


class Arguments:
    """A call's arguments. `arrays` holds their arrays, and `members` the names in each one."""

    def __init__(self, f: Function, args: Sequence[Tree]) -> None:
        self._trees = dict(zip(_argument_names(f, len(args)), args, strict=True))
        by_argument = {name: named_arrays(name, tree) for name, tree in self._trees.items()}
        self.members = {name: list(arrays) for name, arrays in by_argument.items() if arrays}
        self.arrays = {
            name: np.asarray(jnp.asarray(x)) if is_floating(x.dtype) else x
            for arrays in by_argument.values()
            for name, x in arrays.items()
        }

    def flat(self, f: Function) -> FlatFunction:
        """Returns `f` as a function of arrays like `self.arrays`."""

        def leaf_from(arrays: Arrays, path: str, leaf: Any) -> Any:
            if f"{path}.real" in arrays:
                return lax.complex(arrays[f"{path}.real"], arrays[f"{path}.imag"])
            return arrays.get(path, leaf)

        def flat(arrays: Arrays) -> Arrays:
            args = (
                jax.tree.unflatten(
                    jax.tree.structure(tree),
                    [leaf_from(arrays, *named) for named in _named_leaves(name, tree)],
                )
                for name, tree in self._trees.items()
            )
            return named_arrays("result", f(*args))

        return flat
