"""Finds activations and dropout, and says where their neighbours let them keep less."""

from jax.extend.core import JaxprEqn

from jaxops._advice import names
from jaxops._advice.graph import Node
from jaxops._base.elementwise import KEEPS_OUTPUT

ELEMENTWISE = tuple(names.STOCK_CALLS.values())
PASS_KEEP = 'Pass keep="output": the next layer keeps the result, so the input can be freed.'
_KEEPS_LESS = "Write jaxops.{}: it keeps less for the backward pass, and is faster on a CPU."
_NOTES = {
    "softplus": _KEEPS_LESS.format("nn.softplus"),
    "dropout": _KEEPS_LESS.format("dropout, which draws the same mask"),
}


def elementwise_call(step: JaxprEqn) -> tuple[str, bool] | None:
    """Returns the operator that this equation is as a whole, and whether it is ours."""
    if step.primitive.name == "custom_jvp_call":
        scope = str(step.source_info.name_stack).removesuffix(f"/{KEEPS_OUTPUT}").rpartition("/")[2]
        return next(((name, True) for name in ELEMENTWISE if scope == f"jaxops.{name}"), None)
    if (name := names.STOCK_CALLS.get(step.params.get("name", ""))) and "jaxpr" in step.params:
        is_ours = any("jaxops." in str(s.source_info.name_stack) for s in step.params["jaxpr"].eqns)
        return None if is_ours else (name, False)
    return None


def _meets_a_product(node: Node, direction: str, through: tuple[str, ...]) -> bool:
    def passes(other: Node) -> bool:
        is_our_dropout = "select_n" in through and other.scope.endswith("jaxops.dropout")
        return other.name in (*names.KEEPS_NOTHING, *through) or is_our_dropout

    return any(other.name in names.PRODUCTS for other in node.reaches(direction, passes))


def _is_between_layers(node: Node, operator: str) -> bool:
    """Tells whether nothing else keeps the input, as a norm would, and a layer keeps the result."""
    after = names.POOLING + names.STOCK_DROPOUT if operator in names.TWO_SLOPES else names.POOLING
    return _meets_a_product(node, "inputs", ("add",)) and _meets_a_product(node, "users", after)


def elementwise_note(node: Node, operator: str, in_use: bool) -> str | None:
    """Returns what to write at this call, or None if it is not worth a line."""
    if operator == "dropout" or not _is_between_layers(node, operator):
        return "In use." if in_use and operator in _NOTES else _NOTES.get(operator)
    if in_use:
        may_keep_less = operator in names.FROM_OUTPUT and not node.scope.endswith(KEEPS_OUTPUT)
        return PASS_KEEP if may_keep_less else "In use."
    if operator in names.TWO_SLOPES:
        return f"Write jaxops.nn.{operator}: on a GPU it keeps one bit an element, not its input."
    return f'Write jaxops.{operator} with keep="output": it frees its input in training.'
