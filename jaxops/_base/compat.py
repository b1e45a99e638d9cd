"""Everything that differs between the supported versions of JAX."""

import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.experimental
from jax import Array, lax
from jax.extend.core import JaxprEqn, Primitive
from jax.extend.core.primitives import convert_element_type_p
from jax.interpreters import batching

from jaxops._base.types import Aval, Function, Tree

reshard: Function = getattr(jax, "reshard", None) or jax.sharding.reshard
enable_x64: Function = (jax if hasattr(jax, "enable_x64") else jax.experimental).enable_x64


def register_batcher(primitive: Primitive, rule: Function) -> None:
    """Registers `rule(operands, mapped axes, **parameters)` for calls with a mapped operand."""

    def fancy(
        _: object, operands: Sequence[Array], dims: Sequence[int | None], **parameters: object
    ) -> object:
        if any(dim is not None for dim in dims):
            return rule(operands, dims, **parameters)
        results = primitive.bind(*operands, **parameters)
        return results, [None] * len(results)

    batching.fancy_primitive_batchers[primitive] = fancy


def lowers_its_own_jaxpr(primitive: Primitive) -> None:
    """Tells JAX 0.12 that the lowering rule expands high-level steps, such as `searchsorted`."""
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


def varying_axes(x: Array) -> frozenset[Hashable]:
    """Returns the `shard_map` axes along which `x` differs from shard to shard."""
    aval: Aval = jax.typeof(x)
    return aval.manual_axis_type.varying if hasattr(aval, "manual_axis_type") else aval.vma


def mark_varying(x: Array, axes: tuple[Hashable, ...]) -> Array:
    if hasattr(lax, "pcast"):
        return lax.pcast(x, axes, to="varying")
    return lax.pvary(x, axes)  # type: ignore[attr-defined, unused-ignore]


def as_weak(x: Array) -> Array:
    """Returns `x` with a weak type, which no function of `jax.lax` gives on every version."""
    return convert_element_type_p.bind(x, new_dtype=x.dtype, weak_type=True, sharding=None)


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class _PackedKey:
    words: Array
    impl: Any = dataclasses.field(metadata={"static": True})


def pack_keys(tree: Tree) -> Tree:
    """Replaces typed keys by their words, because `cond` on JAX 0.7 cannot save a typed key."""

    def pack(leaf: Array) -> Array | _PackedKey:
        if not jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            return leaf
        return _PackedKey(jax.random.key_data(leaf), jax.random.key_impl(leaf))

    return jax.tree.map(pack, tree)


def unpack_keys(tree: Tree) -> Tree:
    def unpack(node: Array | _PackedKey) -> Array:
        if not isinstance(node, _PackedKey):
            return node
        return jax.random.wrap_key_data(node.words, impl=node.impl)

    return jax.tree.map(unpack, tree, is_leaf=lambda node: isinstance(node, _PackedKey))
