"""Small helpers for pytrees and lists of their leaves."""

import functools
import gc
import operator
from collections.abc import Iterable, Sequence
from types import FunctionType
from typing import Any, TypeVar

import jax
from jax import Array

from jaxops._base.types import Function, Tree

_Item = TypeVar("_Item")


def replace(items: Sequence[_Item], positions: Iterable[int], new: Iterable[_Item]) -> list[_Item]:
    """Returns `items` with the `new` ones at `positions`."""
    replacements = dict(zip(positions, new, strict=True))
    return [replacements.get(i, item) for i, item in enumerate(items)]


def any_leaf(flags: Tree) -> bool:
    return any(jax.tree.leaves(flags))


def per_leaf(cotangents: Tree, like: Tree) -> list[Array | None]:
    """Lists a cotangent for each leaf of `like`. A None stands for all the leaves below it."""
    given, tree = flatten(cotangents, is_leaf=lambda node: node is None)
    parts = zip(given, tree.flatten_up_to(like), strict=True)
    return [cotangent for cotangent, part in parts for _ in jax.tree.leaves(part)]


def sum_of_present(*parts: Tree) -> Tree:
    """Adds up the parts that are not None. It returns None if all are."""
    return _combined(operator.add, parts)


def flatten(tree: Tree, is_leaf: Function | None = None) -> tuple[list[Any], Any]:
    """Calls `jax.tree.flatten`, whose second result has no type that a checker can read."""
    return jax.tree.flatten(tree, is_leaf)


def all_present(*conditions: Tree) -> Tree:
    """Returns where all the conditions that are not None hold. It returns None if all are."""
    return _combined(operator.and_, conditions)


def _combined(operation: Function, parts: Iterable[Tree]) -> Tree:
    present = [part for part in parts if part is not None]
    return functools.reduce(operation, present) if present else None


def closes_over_tracer(tree: Tree, seen: set[int] | None = None) -> bool:
    """Tells whether a pytree holds a traced value, also in the closures of its functions."""
    seen = set() if seen is None else seen
    for leaf in jax.tree.leaves(tree):
        if isinstance(leaf, jax.core.Tracer):
            return True
        if callable(leaf) and id(leaf) not in seen:
            seen.add(id(leaf))
            if closes_over_tracer(_held_by(leaf), seen):
                return True
    return False


def _held_by(f: Function) -> Tree:
    if isinstance(f, functools.partial):
        return f.func, f.args, f.keywords
    if not isinstance(f, FunctionType):
        return getattr(f, "__self__", None), getattr(f, "__wrapped__", None)
    return f.__defaults__, [gc.get_referents(cell) for cell in f.__closure__ or ()]
