"""Helpers that make one piece of code serve automatic, explicit and manual mesh axes."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec

from jaxops._core import compat


def explicit_sharding(x: Any, axes: Sequence[int | None]) -> NamedSharding | None:
    """The sharding that `x` has along `axes` (None: unsharded), if its mesh is explicit."""
    sharding = jax.typeof(x).sharding
    if not sharding.mesh.explicit_axes:
        return None
    spec = (None if axis is None else sharding.spec[axis] for axis in axes)
    return NamedSharding(sharding.mesh, PartitionSpec(*spec))


def visible_devices(*arrays: Any) -> int | None:
    """How many devices the compiler may spread these arrays over, if a mesh tells."""
    meshes = [jax.sharding.get_abstract_mesh(), *(jax.typeof(x).sharding.mesh for x in arrays)]
    for mesh in meshes:
        if not mesh.empty:
            return math.prod(n for name, n in mesh.shape.items() if name not in mesh.manual_axes)
    return None


def with_auto_axes(f: Callable[..., Array], *args: Any, result_axes: Sequence[int]) -> Array:
    """`f(*args)`, sharded inside by the compiler and outside like `result_axes` of `args[0]`."""
    meshes = [jax.sharding.get_abstract_mesh()]
    meshes += [jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(args)]
    mesh = next((mesh for mesh in meshes if mesh.explicit_axes), None)
    if mesh is None:
        return f(*args)
    sharding = explicit_sharding(args[0], result_axes) or NamedSharding(mesh, PartitionSpec())
    return sharded_as(sharding, f, *args)


def sharded_as(sharding: Any, f: Callable[..., Array], *args: Any) -> Array:
    """`f(*args)`, sharded inside by the compiler and outside by an explicit `sharding`, if any."""
    if sharding is None:
        return f(*args)
    with jax.sharding.use_abstract_mesh(sharding.mesh):
        axes = sharding.mesh.explicit_axes
        return jax.sharding.auto_axes(f, axes=axes, out_sharding=sharding.spec)(*args)


def vary_together(arrays: Sequence[Array]) -> list[Array]:
    """Inside `shard_map`, gives all arrays the same varying axes; JAX then sums their gradients."""
    every_axis = frozenset().union(*map(compat.varying_axes, arrays))

    def vary(x: Array) -> Array:
        missing = tuple(sorted(every_axis - compat.varying_axes(x), key=str))
        return compat.mark_varying(x, missing) if missing else x

    return [vary(x) for x in arrays]
