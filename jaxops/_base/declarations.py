"""What a function under `@elementwise` returns, and the errors if it returns something else."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._base.checks import Domain, broadcasts_to, shape_of
from jaxops._base.linearity import depends_on_arguments
from jaxops._base.types import Function, Tree


class Step(NamedTuple):
    """A partial derivative that takes two values, for `elementwise`.

    If the slope in the input is a `Step`, the backward pass keeps `region` and not the input. That
    is one bit an element on an accelerator, and one byte on a CPU. It keeps the input after all if
    a parameter is being differentiated.

    Args:
        region: An array of booleans.
        inside: The slope where `region` holds. It may depend on the parameters, but not the input.
        outside: The slope elsewhere, likewise. None gives exactly 0, even for a cotangent of NaN.

    Example:
        >>> @jaxops.elementwise
        ... def binarize(x):
        ...     return jnp.sign(x), jaxops.Step(jnp.abs(x) <= 1, 1.0)
        >>> print(jax.vmap(jax.grad(binarize))(jnp.array([-2.0, 0.5])))
        [0. 1.]
    """

    region: Array
    inside: Array | float
    outside: Array | float | None = None


Declared = tuple[Array, Any]  # The value, and for each argument an array, a Step or None.
Declaration = Callable[..., Declared]
Condition = Callable[[Any], Any] | tuple[str, Callable[[Any], Any]]


def signature_of(declaration: Declaration) -> inspect.Signature:
    signature = inspect.signature(declaration)
    kinds = [parameter.kind for parameter in signature.parameters.values()]
    if not kinds or {inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD} & {*kinds}:
        raise TypeError(
            f"@elementwise needs a function that names each argument, such as f(x, alpha), got "
            f"the arguments {signature}."
        )
    return signature


def as_domains(conditions: Mapping[str, Condition], parameters: Sequence[str]) -> dict[str, Domain]:
    """Checks the keywords of `@elementwise`."""
    if unknown := [name for name in conditions if name not in parameters]:
        raise TypeError(
            f"@elementwise has a condition for `{unknown[0]}`, but the function's parameters after "
            f"its input are {list(parameters)}."
        )
    return {name: _as_domain(name, condition) for name, condition in conditions.items()}


def _as_domain(name: str, condition: Any) -> Domain:
    if isinstance(condition, Domain):
        return condition
    is_pair = isinstance(condition, tuple) and len(condition) == 2
    description, holds = (
        condition if is_pair else ("valid by its @elementwise condition", condition)
    )
    if not callable(holds):
        raise TypeError(
            f"The condition for `{name}` must be a function, or a description and a function, such "
            f'as ("above 0", lambda {name}: {name} > 0). Got {condition!r}.'
        )

    def contains(value: Any) -> Any:
        if isinstance(value, Array):
            return holds(value)
        with jax.ensure_compile_time_eval():  # It may use `jnp`, inside the caller's `jit`.
            return np.broadcast_to(holds(value), np.shape(value))

    return Domain(description, contains)


def _is_array(value: object) -> bool:
    return isinstance(value, Array | np.ndarray | np.generic | float | int)


def _is_partial(partial: object) -> bool:
    if isinstance(partial, Step):
        slopes = partial.inside, 0 if partial.outside is None else partial.outside
        return all(map(_is_array, (partial.region, *slopes)))
    return partial is None or _is_array(partial)


def as_declared(name: str, returned: Tree, operands: Mapping[str, Array]) -> Declared:
    """Checks what a declaration returned. Returns the value and a list of the partials."""
    is_pair = isinstance(returned, tuple | list) and len(returned) == 2
    pair: Tree = returned if is_pair else (None, ())
    value, partials = pair
    partials = [partials] if _is_partial(partials) else partials
    is_listed = isinstance(partials, tuple | list) and len(partials) == len(operands)
    if not (_is_array(value) and is_listed and all(map(_is_partial, partials))):
        listed = ", ".join(f"d_{argument}" for argument in operands)
        raise TypeError(
            f"`{name}` must return `value, {listed if len(operands) == 1 else f'({listed})'}`, "
            "where each partial derivative is an array, a Step or None. It returned the structure "
            f"{jax.tree.structure(returned)}."
        )
    for partial in partials:
        if isinstance(partial, Step) and (dtype := jnp.result_type(partial.region)) != np.bool_:
            raise TypeError(f"The region of a Step in `{name}` must be boolean, got dtype {dtype}.")
    return value, partials


def check_is_elementwise(name: str, declared: Declared, operands: Sequence[Array]) -> None:
    shape = jnp.broadcast_shapes(*map(shape_of, operands))
    fits = all(broadcasts_to(shape_of(part), shape) for part in jax.tree.leaves(declared))
    if not (fits and broadcasts_to(operands[0].shape, shape_of(declared[0]))):
        raise ValueError(
            f"`{name}` must return one value for each entry of its arguments, which broadcast to "
            f"{shape}, but it returned the shapes {jax.tree.map(shape_of, declared)}. Pass every "
            "array as an argument. For an operator along an axis, use jaxops.custom_vjp."
        )


def check_steps(name: str, declare: Function, operands: Sequence[Array]) -> None:
    """Raises if a Step's slopes depend on the input, which the backward pass will not have."""

    def slopes(x: Array) -> Tree:
        return [step[1:] for step in declare(x, *operands[1:])[1] if isinstance(step, Step)]

    if depends_on_arguments(slopes, [jax.typeof(operands[0])]):
        raise TypeError(
            f"The slopes of a Step in `{name}` depend on the input. Only its region may. Return "
            "`jnp.where(region, inside, outside)` in the place of `Step(region, inside, outside)`."
        )
