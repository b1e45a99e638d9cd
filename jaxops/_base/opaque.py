"""Wraps a function in a JAX primitive, so that transformations cannot split it or look inside.

Such an opaque function takes pytrees of arrays by position and hashable options by keyword, and
closes over no tracer. Its own code is its *reference* form, which is right on every platform and
which JAX differentiates. `Dispatched` lets a platform lower a faster *variant* in its place.
`with_slope` gives it a derivative, and `batched_by` a batching rule.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import ClosedJaxpr, Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir
from jax.tree_util import PyTreeDef

from jaxops._base import compat
from jaxops._base.arrays import mapped_axis_first
from jaxops._base.compiling import always_jit
from jaxops._base.settings import (
    Settings,
    current_settings,
    devices_in_use,
    is_dot_general_patched,
    is_plain,
    restored,
)
from jaxops._base.trees import replace
from jaxops._base.types import Aval, Function, Tree

_PLATFORMS = {"cpu": "cpu", "cuda": "gpu", "rocm": "gpu", "tpu": "tpu"}
Platform = Literal["cpu", "gpu", "tpu"]
Dims = tuple[int | None, ...]  # The axis of each operand that `vmap` maps.


def jvp_skipping_zeros(f: Function, primals: Sequence[Array], tangents: Sequence[Array]) -> Tree:
    """Applies `jax.jvp` in the arguments whose tangents are not symbolic zeros."""
    live = [i for i, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)]
    return jax.jvp(
        lambda *xs: f(*replace(primals, live, xs)),
        [primals[i] for i in live],
        [tangents[i] for i in live],
    )


def transposed(linear: Function, types: Sequence[Aval]) -> Function:
    """Transposes a linear function. Unlike `jax.linear_transpose`, it handles every `scan`."""
    return jax.vjp(linear, *(ad.instantiate_zeros(ad.Zero(aval)) for aval in types))[1]


def mapped_like(axis: Any, f: Function, in_axes: Tree, out_axes: Tree = 0) -> Function:
    """Maps `f` as the `vmap` does whose `axis` a batching rule was given, with its name too."""
    name = None if type(axis.name) is object else axis.name  # A bare object stands for no name.
    return jax.vmap(f, in_axes, out_axes, name, axis.size, axis.spmd_name)


def call_primitive(name: str, evaluate: Callable[..., Sequence[Array]]) -> Primitive:
    """Makes a primitive that stands for `evaluate`, and that partial evaluation cannot split."""
    # A tool that lacks the primitive prints its name, which is all that we can tell its user.
    primitive = Primitive(f"jaxops_{name}(see jaxops.plain)")
    primitive.multiple_results = True
    primitive.def_impl(evaluate)
    mlir.register_lowering(primitive, mlir.lower_fun(evaluate, multiple_results=True))
    compat.lowers_its_own_jaxpr(primitive)
    return primitive


@dataclasses.dataclass(frozen=True, repr=False)
class Call:
    """The static parameters of one call of an opaque function. `mapped` has each `vmap`'s axes."""

    function: "Opaque"
    tree: PyTreeDef
    options: tuple[tuple[str, object], ...]
    settings: Settings
    mapped: tuple[Dims, ...] = ()

    def __repr__(self) -> str:
        return self.function.reference.__name__

    def apply(self, f: Function, *leaves: Array) -> Tree:
        """Calls `f` in the function's place, on the leaves of its arguments."""

        @restored(self.settings)
        def on_leaves(*leaves: Array) -> Tree:
            return f(*self.tree.unflatten(leaves), **dict(self.options))

        return functools.reduce(jax.vmap, self.mapped, on_leaves)(*leaves)

    def reference(self, *leaves: Array) -> list[Array]:
        return jax.tree.leaves(self.apply(self.function.reference, *leaves))

    def bind(self, *leaves: Array) -> Tree:
        traced = _trace_cached.trace(self, self.function.reference, *leaves)
        jaxprs = {"jaxpr": traced.jaxpr}
        if (variant := self.function.partitioned_variant(self)) is not None:
            jaxprs["partitioned_jaxpr"] = _trace_cached.trace(self, variant, *leaves).jaxpr
        results = _opaque_p.bind(*leaves, call=self, **jaxprs)
        return jax.tree.unflatten(jax.tree.structure(traced.out_info), results)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _trace_cached(call: Call, f: Function, *leaves: Array) -> Tree:
    """Applies `f` as the call does. It is jitted only so that equal calls share one trace."""
    return call.apply(f, *leaves)


class Opaque:
    """A function that JAX treats as one primitive. JAX differentiates its `reference` form."""

    def __init__(self, reference: Function) -> None:
        self.reference = reference

    def __call__(self, *arguments: Tree, **options: object) -> Tree:
        if is_plain():
            return self.reference(*arguments, **options)
        leaves, tree = jax.tree.flatten(arguments)
        return Call(self, tree, tuple(options.items()), current_settings()).bind(*leaves)

    def replacement(self, platform: str, exporting: bool) -> Function | None:
        """Returns what to lower on this platform in the place of `reference`, if anything."""
        return None

    def partitioned_variant(self, call: Call) -> Function | None:
        """Returns a variant that uses `custom_partitioning`, as cuDNN's attention does, or None.

        It is traced now, as JAX passes it the devices only if the jaxpr has it before lowering.
        """
        return None

    def jvp(self, call: Call, primals: Sequence[Array], tangents: Sequence[Array]) -> Tree:
        """Returns the leaves of the results, and their tangents."""
        return jvp_skipping_zeros(call.reference, primals, tangents)

    def batch(self, call: Call, leaves: Sequence[Array], dims: Dims) -> Tree:
        """Returns the results under `vmap`, mapped along axis 0."""
        return dataclasses.replace(call, mapped=(*call.mapped, dims)).bind(*leaves)


@Opaque
def as_one_primitive(*arguments: Tree, f: Function, **options: object) -> Tree:
    """Calls `f` as a single primitive.

    Otherwise `scan` would move its constants out of the loop at full size, and `debug_infs` would
    see the branches that it discards.
    """
    return f(*arguments, **options)


class _WithBatchingRule(Opaque):
    def __init__(self, rule: Function, reference: Function) -> None:
        super().__init__(reference)
        self._rule = rule

    def batch(self, call: Call, leaves: Sequence[Array], dims: Dims) -> Tree:
        rule = functools.partial(self._rule, call.tree.unflatten(dims))
        results = None if call.mapped else call.apply(rule, *leaves)
        return super().batch(call, leaves, dims) if results is None else results


def batched_by(rule: Function) -> Callable[[Function], Opaque]:
    """Lets a function see a whole batch under `vmap`.

    `rule(mapped axes, *arguments, **options)` returns the results, mapped along axis 0, or None to
    leave the work to `vmap`.
    """
    return functools.partial(_WithBatchingRule, rule)


def _evaluate(*leaves: Array, call: Call, jaxpr: ClosedJaxpr, **_: object) -> Sequence[Array]:
    return jaxpr_as_fun(jaxpr)(*leaves)


def _lower(
    platform: str,
    context: mlir.LoweringRuleContext,
    *values: object,
    call: Call,
    jaxpr: ClosedJaxpr,
    **_: object,
) -> Any:
    if is_dot_general_patched():  # The variants are traced now, and the float model shares them.
        raise RuntimeError(
            "A jitted function that was traced before the quantiser started is being compiled "
            "inside it. Call the quantised model under `with jaxops.plain():`."
        )
    exporting = context.module_context.lowering_parameters.for_export
    replacement = call.function.replacement(platform, exporting)

    def evaluate(*leaves: Array) -> Sequence[Array]:
        if replacement is None:
            return jaxpr_as_fun(jaxpr)(*leaves)
        count = getattr(context.module_context.axis_context, "num_devices", None)
        with devices_in_use(None if count == jax.device_count() else count):
            return jax.tree.leaves(call.apply(replacement, *leaves))

    return mlir.lower_fun(evaluate, multiple_results=True)(context, *values)


def _transpose(
    cotangents: Sequence[Array], *args: Any, call: Call, **_: object
) -> list[Array | None]:
    linear = [i for i, arg in enumerate(args) if ad.is_undefined_primal(arg)]
    pull = transposed(
        lambda *xs: call.reference(*replace(args, linear, xs)), [args[i].aval for i in linear]
    )
    return replace([None] * len(args), linear, pull(list(map(ad.instantiate_zeros, cotangents))))


def _batch(
    _: object, leaves: Sequence[Array], dims: Dims, *, call: Call, **params: object
) -> tuple[list[Array], list[int | None]]:
    if all(dim is None for dim in dims):
        results = _opaque_p.bind(*leaves, call=call, **params)
        return results, [None] * len(results)
    results = jax.tree.leaves(call.function.batch(call, leaves, tuple(dims)))
    return results, [0] * len(results)


# On its own, as under `disable_jit`, it runs the reference form, which is right on any device.
_opaque_p = call_primitive("opaque", _evaluate)
_opaque_p.def_impl(lambda *xs, **kw: always_jit()(functools.partial(_evaluate, **kw))(*xs))
batching.fancy_primitive_batchers[_opaque_p] = _batch
_opaque_p.def_effectful_abstract_eval(lambda *_, jaxpr, **__: (jaxpr.out_avals, jaxpr.effects))
ad.primitive_jvps[_opaque_p] = lambda *args, call, **_: call.function.jvp(call, *args)
ad.primitive_transposes[_opaque_p] = _transpose
for _lowering, _platform in _PLATFORMS.items():
    mlir.register_lowering(_opaque_p, functools.partial(_lower, _platform), _lowering)


class Dispatched(Opaque):
    """An opaque function that may have a variant for each platform. Use it as a decorator."""

    def __init__(self, reference: Function) -> None:
        super().__init__(reference)
        self.variants: dict[str, Function] = {}

    def variant(self, *platforms: Platform) -> Callable[[Function], Function]:
        """Registers a function that these platforms run in the place of `self.reference`.

        It takes the same arguments and returns the same results, up to rounding. It may call
        `self.reference`, and is never differentiated.
        """

        def register(f: Function) -> Function:
            self.variants.update(dict.fromkeys(platforms, f))
            return f

        return register

    def replacement(self, platform: str, exporting: bool) -> Function | None:
        return self.variants.get(platform)


class _WithSlope(Dispatched):
    def __init__(self, slope: Function, reference: Function) -> None:
        super().__init__(reference)
        self._slope = slope

    def jvp(
        self, call: Call, primals: Sequence[Array], tangents: Sequence[Array]
    ) -> tuple[list[Array], list[Array]]:
        y, slope = call.bind(*primals), call.apply(self._slope, *primals)
        return [y], [ad.instantiate_zeros(tangents[0]) * slope * jnp.ones_like(y)]

    def batch(self, call: Call, leaves: Sequence[Array], dims: Dims) -> Array:
        pairs = list(zip(leaves, dims, strict=True))
        rank = max(jnp.ndim(x) + (dim is None) for x, dim in pairs)
        return call.bind(*(mapped_axis_first(x, dim, rank) for x, dim in pairs))


def with_slope(slope: Function) -> Callable[[Function], Dispatched]:
    """Declares an elementwise, dispatched function whose derivative is `slope`.

    That is the derivative in the first argument. The other arguments must be constant. A
    `jax.custom_jvp` would not do, since `scan` drops such a rule after the first derivative.
    """
    return functools.partial(_WithSlope, slope)


@with_slope(jnp.ones_like)
def computed_once(x: Array) -> Array:
    """Returns `x`, with a hint that storing it is cheaper than recomputing it at each use."""
    return x


@with_slope(jnp.ones_like)
def before_a_sum(x: Array) -> Array:
    """Returns `x`, with a hint not to fuse its producer into the sum that follows."""
    return x


@with_slope(jnp.ones_like)
def kept_in_memory(x: Array) -> Array:
    """Returns `x`, with a hint to keep it as the residual, and not to recompute it."""
    return x


@with_slope(jnp.ones_like)
def stays_rounded(x: Array) -> Array:
    """Returns `x`, with a hint to store it in its own dtype, and not in a wider one."""
    return x


@Dispatched
def in_order(first: Tree, then: Tree) -> tuple[Tree, Tree]:
    """Returns its arguments, with a hint to finish `first` before `then` is read."""
    return first, then
