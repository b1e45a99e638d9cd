"""What the primitives of `opaque` and of `apply_rule` have in common."""

import functools
from collections.abc import Callable, Sequence

import jax
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, mlir

from jaxops._base import compat
from jaxops._base.compiling import always_jit
from jaxops._base.trees import replace
from jaxops._base.types import Aval, Function, Tree

Dims = tuple[int | None, ...]  # The axis of each operand that `vmap` maps.


def jvp_where_live(f: Function, primals: Sequence[Array], tangents: Sequence[Array]) -> Tree:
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


def call_primitive(
    name: str, evaluate: Callable[..., Sequence[Array]], batch: Function
) -> Primitive:
    """Makes a primitive that stands for `evaluate`, and that partial evaluation cannot split."""
    primitive = Primitive(f"jaxops_{name}")
    primitive.multiple_results = True
    primitive.def_impl(lambda *xs, **kw: always_jit()(functools.partial(evaluate, **kw))(*xs))
    mlir.register_lowering(primitive, mlir.lower_fun(evaluate, multiple_results=True))
    compat.register_batcher(primitive, batch)
    return primitive
