"""Everything that differs between the supported versions of JAX."""

from typing import Any

import jax
from jax.extend.core import JaxprEqn, Primitive


def lowers_its_own_jaxpr(primitive: Primitive) -> None:
    """Tells JAX that our lowering rule expands any high-level primitive, like `searchsorted`."""
    primitive.is_high = lambda *_, **__: False  # type: ignore[method-assign, unused-ignore]


def scan_carry(step: JaxprEqn) -> tuple[int, int]:
    """Returns where the carry starts among the operands of a `scan`, and its number of arrays."""
    if "ft_in" in step.params:
        constants, carry, _ = step.params["ft_in"].unpack()
        return len(constants), len(carry)
    return step.params["num_consts"], step.params["num_carry"]


def quicker_cpu_emitters() -> dict[str, Any]:
    """Returns the compiler option for the older code generator, which the newest XLA lacks."""
    option: dict[str, Any] = {"xla_cpu_use_fusion_emitters": False}
    try:
        jax.jit(lambda: 0).lower().compile(option)
    except jax.errors.JaxRuntimeError:
        return {}
    return option
