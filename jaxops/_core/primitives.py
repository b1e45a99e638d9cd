"""Builds the primitives that hide a computation from some of JAX's transformations."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

Unary = Callable[[Array], Array]
AlongAxes = Callable[[Array, tuple[int, ...]], Array]


def unary_primitive(name: str, *, native: Unary, cpu: Unary, derivative: Unary) -> Unary:
    """An elementwise function with its own code for the CPU.

    A `custom_jvp` would not do: `scan` can drop its rule, and JAX would differentiate that code.
    """

    def jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
        return primitive.bind(*primals), tangents[0] * derivative(*primals)

    primitive = Primitive(f"jaxops_{name}")
    primitive.def_impl(cpu)
    primitive.def_abstract_eval(lambda aval: aval)
    mlir.register_lowering(primitive, mlir.lower_fun(native, multiple_results=False))
    mlir.register_lowering(primitive, mlir.lower_fun(cpu, multiple_results=False), "cpu")
    batching.primitive_batchers[primitive] = lambda args, dims: (primitive.bind(*args), dims[0])
    ad.primitive_jvps[primitive] = jvp
    return primitive.bind


def replace(values: Sequence[Any], positions: Sequence[int], new: Sequence[Any]) -> list[Any]:
    replacements = dict(zip(positions, new, strict=True))
    return [replacements.get(i, value) for i, value in enumerate(values)]


def call_primitive(name: str, evaluate: Callable[..., list[Array]]) -> Primitive:
    """A primitive that stands for `evaluate`. Its parameter `types` gives those of the results."""

    def jvp(primals: Any, tangents: Any, **params: Any) -> Any:
        live = [i for i, tangent in enumerate(tangents) if type(tangent) is not ad.Zero]
        return jax.jvp(
            lambda *xs: evaluate(*replace(primals, live, xs), **params),
            [primals[i] for i in live],
            [tangents[i] for i in live],
        )

    primitive = Primitive(f"jaxops_{name}")
    primitive.multiple_results = True
    primitive.def_impl(evaluate)
    primitive.def_abstract_eval(lambda *args, types, **_: list(types))
    mlir.register_lowering(primitive, mlir.lower_fun(evaluate, multiple_results=True))
    ad.primitive_jvps[primitive] = jvp
    return primitive


def axes_primitive(name: str, *, native: AlongAxes, cpu: AlongAxes) -> AlongAxes:
    """A function along axes that keeps its argument's type, with its own code for the CPU.

    `cpu` is never differentiated. Under `vmap` it sees the whole batch, so it can choose by size.
    """

    def bind(x: Array, axes: tuple[int, ...]) -> Array:
        return primitive.bind(x, axes=axes, types=(jax.typeof(x),))[0]

    def batch(args: Any, dims: Any, *, axes: tuple[int, ...], **_: Any) -> Any:
        return [bind(args[0], tuple(axis + (axis >= dims[0]) for axis in axes))], dims

    primitive = call_primitive(name, lambda x, *, axes, **_: [native(x, axes)])
    batching.primitive_batchers[primitive] = batch
    on_cpu = mlir.lower_fun(lambda x, *, axes, **_: [cpu(x, axes)], multiple_results=True)
    mlir.register_lowering(primitive, on_cpu, "cpu")
    return bind


def opaque(f: Callable[..., Any], *args: Any, on_cpu: Callable[..., Any] | None = None) -> Any:
    """`f(*args)` as one step that partial evaluation cannot split.

    `on_cpu` gives the same results faster there. It is never differentiated, and closes over no
    tracer.
    """
    traced, results = jax.make_jaxpr(f, return_shape=True)(*args)
    jaxpr, count = traced.jaxpr, len(traced.consts)
    tree = jax.tree.structure(args)

    def run(*xs: Array) -> list[Array]:
        return jax.core.eval_jaxpr(jaxpr, xs[:count], *xs[count:])

    def run_on_cpu(*xs: Array) -> list[Array]:
        if on_cpu is None:
            return run(*xs)
        return jax.tree.leaves(on_cpu(*jax.tree.unflatten(tree, xs[count:])))

    leaves = _opaque_p.bind(
        *traced.consts,
        *jax.tree.leaves(args),
        run=run,
        on_cpu=run_on_cpu,
        types=tuple(traced.out_avals),
    )
    return jax.tree.unflatten(jax.tree.structure(results), leaves)


def _batch_opaque(args: Any, dims: Any, *, run: Any, on_cpu: Any, types: Any) -> Any:
    run, on_cpu = (jax.vmap(f, tuple(dims)) for f in (run, on_cpu))
    return opaque(run, *args, on_cpu=on_cpu), [0] * len(types)


_opaque_p = call_primitive("opaque", lambda *args, run, **_: run(*args))
batching.primitive_batchers[_opaque_p] = _batch_opaque
mlir.register_lowering(
    _opaque_p, mlir.lower_fun(lambda *args, on_cpu, **_: on_cpu(*args), True), "cpu"
)
