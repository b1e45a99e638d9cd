"""Turns a jaxpr and all those inside it into one graph."""

import dataclasses
import math
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any

from jax.extend.core import JaxprEqn, Literal

from jaxops._base.types import Aval

_LIBRARIES = ("jax", "flax", "optax", "equinox", "jaxtyping", "haiku", "keras", "jaxops")
Path = tuple[JaxprEqn, ...]  # An equation, and then those that enclose it.


@dataclasses.dataclass(eq=False)
class Node:
    """One step, which stands for its first result. An argument or a constant has no `path`."""

    aval: Aval
    path: Path = ()
    inputs: Sequence["Node"] = ()
    calls: int = 1
    is_learned: bool = False  # Whether a matrix product leads to it.
    users: list["Node"] = dataclasses.field(default_factory=list)

    @property
    def name(self) -> str:
        name = self.path[0].primitive.name if self.path else ""
        # An `einsum` that sums over nothing only scales.
        scales = name == "dot_general" and not self.path[0].params["dimension_numbers"][0][0]
        return "mul" if scales else name

    @property
    def size(self) -> int:
        return math.prod(getattr(self.aval, "shape", ()))

    @property
    def scope(self) -> str:
        return "/".join(str(step.source_info.name_stack) for step in reversed(self.path))

    @property
    def source(self) -> str:
        """Returns the innermost line outside the libraries."""
        files = (getattr(sys.modules.get(name), "__file__", None) for name in _LIBRARIES)
        folders = tuple(os.path.dirname(file) + os.sep for file in files if file)
        python = os.path.dirname(os.__file__)
        for step in self.path:  # Each traceback ends at the `jit` around its equation.
            for frame in getattr(step.source_info.traceback, "frames", ()):
                file = frame.file_name
                if not file.startswith(folders) and os.path.dirname(file) != python:
                    return f"{file}:{frame.line_num}"
        return "unknown"

    def reaches(self, direction: str, passes: Callable[["Node"], bool]) -> list["Node"]:
        """Lists the steps met along "inputs" or "users". It goes on from those that it `passes`."""
        met, frontier = {self: None}, [self]
        while frontier:
            new = [node for node in getattr(frontier.pop(), direction) if node not in met]
            met |= dict.fromkeys(new)
            frontier += filter(passes, new)
        return list(met)


def _inner_jaxprs(step: JaxprEqn) -> list[Any]:
    found = [step.params.get(name) for name in ("jaxpr", "call_jaxpr", "body_jaxpr")]
    return [getattr(j, "jaxpr", j) for j in (*found, *step.params.get("branches", ())) if j]


def flattened(jaxpr: Any, is_whole: Callable[[JaxprEqn], object]) -> list[Node]:
    """Returns all steps in order. It does not look into those for which `is_whole` holds."""
    nodes: list[Node] = []

    def enter(jaxpr: Any, given: Sequence[Node], path: Path, calls: int) -> list[Node]:
        known = dict(zip(reversed(jaxpr.invars), reversed(given), strict=False))

        def read(v: Any) -> Node:
            return Node(v.aval) if isinstance(v, Literal) else known.setdefault(v, Node(v.aval))

        for step in filter(lambda step: step.outvars, jaxpr.eqns):
            inputs, here = list(map(read, step.invars)), (step, *path)
            for inner in (jaxprs := [] if is_whole(step) else _inner_jaxprs(step)):
                results = enter(inner, inputs, here, calls * step.params.get("length", 1))
                known.update(zip(step.outvars, results, strict=False))
            if not jaxprs:
                nodes.append(node := Node(step.outvars[0].aval, here, inputs, calls))
                node.is_learned = node.name == "dot_general" or any(n.is_learned for n in inputs)
                known.update(dict.fromkeys(step.outvars, node))
                for each in inputs:
                    each.users.append(node)
        return list(map(read, jaxpr.outvars))

    enter(jaxpr, (), (), 1)
    return nodes
