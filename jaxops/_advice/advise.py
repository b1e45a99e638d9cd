"""The public function, the patterns that it knows, and its table."""

import collections
import inspect
import math
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import JaxprEqn

from jaxops._advice import names
from jaxops._advice.activations import ELEMENTWISE, PASS_KEEP, elementwise_call, elementwise_note
from jaxops._advice.graph import Node, flattened
from jaxops._attention.attend import attend, describe_attention
from jaxops._base.settings import likely_platform, only_looking
from jaxops._base.trees import replace
from jaxops._base.types import Function, Shape
from jaxops._heads.engine import describe_head, fused_head

_OURS: dict[object, tuple[str, Function]] = {
    attend: ("dot_product_attention", describe_attention),
    fused_head: ("linear_cross_entropy", describe_head),
}
_NOTES = {
    "dot_product_attention": "Write jaxops.dot_product_attention (docs/porting.md#attention): {}.",
    "linear_cross_entropy": "Write jaxops.linear_cross_entropy for the last layer and the loss "
    "(docs/porting.md#the-loss): it needs less memory, and skips the ignored tokens.",
    "cross_entropy": "Write jaxops.cross_entropy: it makes no float32 copy, and shows a bad label.",
}


class Place(NamedTuple):
    """One line of a program at which an operator of jaxops would help, or already runs."""

    operator: str
    source: str
    shape: Shape
    calls: int
    bytes: int
    in_use: bool
    note: str


class Advice(tuple[Place, ...]):
    """Places, the largest first. It prints as a table."""

    def __repr__(self) -> str:
        shown = [place for place in self if 100 * place.bytes >= self[0].bytes]
        rows = [("operator", "source", "shape", "calls", "MiB", "in use", "note")] * bool(shown)
        for operator, source, shape, calls, size, in_use, note in shown:
            figures = " x ".join(map(str, shape)), str(calls), f"{size / 2**20:,.1f}"
            where = source.removeprefix(os.getcwd() + os.sep)
            rows.append((operator, where, *figures, "yes" if in_use else "no", note))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        gains = any(not place.in_use or place.note == PASS_KEEP for place in shown)
        return "\n".join(lines if gains else [*lines, "Nothing here would gain from an edit."])


def _whole_call(step: JaxprEqn) -> tuple[str, bool] | None:
    """Returns the operator that this equation is as a whole, and whether it is ours."""
    if (function := getattr(step.params.get("call"), "function", None)) in _OURS:
        return _OURS[function][0], True
    return elementwise_call(step)


def _meets_labels(step: Node, region: list[Node], size: int) -> bool:
    """Labels pick an entry, or weigh all. Unlike a mixture's choices, no layer has made them."""
    others = [node for node in step.inputs if node not in region or node.size < size]
    if not others or any(node.is_learned for node in others):
        return False
    is_weighed = step.name in ("mul", "dot_general") and others[0].size == size
    return is_weighed or (step.name == "gather" and step.inputs[0] not in others)


def _softmax_at(exp: Node) -> tuple[str, Node] | None:
    """Names the operator around an exponential that is summed, and returns the logits' origin."""
    near = exp.reaches("users", lambda node: node.name in names.BETWEEN_EXP_AND_SUM)
    if not any(node.name == "reduce_sum" for node in near):
        return None

    def is_like_logits(node: Node) -> bool:
        return exp.size <= node.size < 2 * exp.size

    def passes(node: Node) -> bool:
        return node.name != "dot_general" and is_like_logits(node)

    def batch_axes(product: Node) -> int:
        return len(product.path[0].params["dimension_numbers"][1][0])

    before = list(filter(is_like_logits, exp.reaches("inputs", passes)))
    product = next((node for node in before if node.name == "dot_general"), None)
    origin = product or next((node for node in before if not node.inputs), before[-1])
    region = origin.reaches("users", passes)
    after = (node for node in region[1:] if node.name == "dot_general")
    if product and any(batch_axes(node) == batch_axes(product) for node in after):
        return "dot_product_attention", origin
    if any(_meets_labels(step, region, exp.size) for step in region[1:]):
        return "linear_cross_entropy" if product else "cross_entropy", origin
    return None


def _attention_note(dtype: np.dtype) -> str:
    if likely_platform() == "cpu":
        return "it never holds all scores, and is faster from a few hundred tokens"
    if likely_platform() == "gpu" and dtype.itemsize == 2:
        return "cuDNN then runs it in a fraction of the time and memory"
    return "it saves memory on long sequences, but gains speed only in half precision on a GPU"


def _described(step: JaxprEqn) -> tuple[Shape, str]:
    """Asks our attention or head for the shape of the array that stock would make, and a note."""
    call = step.params["call"]
    arguments = call.tree.unflatten(atom.aval for atom in step.invars)
    return _OURS[call.function][1](*arguments, **dict(call.options))


def _places(nodes: list[Node]) -> Iterator[Place]:
    origins = set()
    for node in nodes:
        if whole := _whole_call(node.path[0]):
            operator, in_use = whole
        elif node.name == "exp" and (found := _softmax_at(node)) and found[1] not in origins:
            operator, in_use = found[0], f"jaxops.{found[0]}" in node.scope
            origins.add(found[1])
        else:
            continue
        shape, item, note = node.aval.shape, node.aval.dtype.itemsize, _NOTES.get(operator, "")
        if operator in ELEMENTWISE:
            item = 1 if operator == "dropout" else item
            note = elementwise_note(node, operator, in_use) or ""
        elif in_use and whole:
            (shape, note), item = _described(node.path[0]), 4
        elif in_use:
            note = "In use."
        elif operator == "dot_product_attention" and found:
            note = note.format(_attention_note(found[1].inputs[0].aval.dtype))
        if note:
            size = math.prod(shape) * item
            yield Place(operator, node.source, shape, node.calls, size, in_use, note)


def advise(f: Function, /, *args: Any, **kwargs: Any) -> Advice:
    """Traces `f(*args, **kwargs)`, and says at which of its lines jaxops would help.

    It finds attention and cross-entropy however they are written, and softplus and dropout. Between
    two layers it also names an ELU or softplus that would gain by `keep="output"`, and a `relu`,
    `leaky_relu` or `hard_sigmoid` that would keep one bit an element on a GPU. It looks inside
    `jit`, `scan`, `checkpoint`, `cond` and `shard_map`. It compiles and runs nothing, and leaves
    the state of NNX modules as it was. It is a guide, and may miss or misname a place.

    Args:
        f: A loss or a model's forward pass, in any framework.
        args: Its arguments. A `ShapeDtypeStruct` may stand for an array. Other leaves are static.

    Returns:
        A sequence of named tuples that prints as a table, the largest `bytes` first. Each has the
        `operator` in jaxops, the `source` line, the `shape` of the large array that stock makes
        there, the number of `calls`, the `bytes` of them all, whether jaxops is `in_use`, and a
        `note` on what to write. The table leaves out what is under a hundredth of the first row.

    Example:
        >>> def attend(q, k, v):
        ...     return jax.nn.softmax(q @ k.T) @ v
        >>> (place,) = jaxops.advise(attend, *jnp.ones((3, 512, 64)))
        >>> print(place.operator, place.shape, place.in_use)
        dot_product_attention (512, 512) False
    """
    if not callable(f):
        raise TypeError(f"`f` must be a function or a model, got {type(f).__name__}.")
    if inspect.ismethod(f):  # Its object may hold state too.
        args, f = (f.__self__, *args), f.__func__
    leaves, tree = jax.tree.flatten((f, args, kwargs))
    kinds = jax.Array, np.ndarray, jax.ShapeDtypeStruct
    arrays = [i for i, leaf in enumerate(leaves) if isinstance(leaf, kinds)]

    def run(*traced: jax.Array) -> None:
        f, args, kwargs = jax.tree.unflatten(tree, replace(leaves, arrays, traced))
        f(*args, **kwargs)

    with only_looking(True):
        jaxpr = jax.make_jaxpr(run)(*(leaves[i] for i in arrays)).jaxpr
    calls: collections.Counter[Place] = collections.Counter()
    for place in _places(flattened(jaxpr, _whole_call)):
        calls[place._replace(calls=0)] += place.calls
    places = (place._replace(calls=n, bytes=n * place.bytes) for place, n in calls.items())
    return Advice(sorted(places, key=lambda place: -place.bytes))
