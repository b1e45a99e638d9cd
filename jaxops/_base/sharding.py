"""Helpers that make one piece of code serve automatic, explicit and manual mesh axes."""

import math
from collections.abc import Callable, Hashable, Sequence

import jax
from jax import Array
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from jaxops._base.settings import devices_in_use
from jaxops._base.types import Function, Shape, Tree


def explicit_sharding(x: Array, axes: Sequence[int | None]) -> NamedSharding | None:
    """Returns the sharding that `x` has along `axes` (None: unsharded), if its mesh is explicit."""
    sharding = jax.typeof(x).sharding
    if not sharding.mesh.explicit_axes:
        return None
    spec = (None if axis is None else explicit_names(x)[axis] for axis in axes)
    return NamedSharding(sharding.mesh, PartitionSpec(*spec))


def explicit_names(x: Array) -> tuple[Hashable, ...]:
    """Returns, for each axis of `x`, the explicit mesh axes that split it, or None."""
    spec = jax.typeof(x).sharding.spec.update(reduced=frozenset())
    return tuple(spec[axis] if axis < len(spec) else None for axis in range(x.ndim))


def joint_spec(*names: Sequence[Hashable]) -> PartitionSpec:
    """Splits each axis as the first of these that splits it, by mesh axes that are still free."""
    joint = list(names[0])
    for other in names[1:]:
        for axis, name in enumerate(other):
            is_free = not set(jax.tree.leaves(name)) & set(jax.tree.leaves(joint))
            joint[axis] = joint[axis] or (name if is_free else None)
    return PartitionSpec(*joint)


def also_split_as(x: Array, *names: Sequence[Hashable]) -> Array:
    """Gives a result the explicit sharding that it would have from operands with these `names`."""
    own = explicit_names(x)
    if tuple(spec := joint_spec(own, *names)) == own:
        return x
    return jax.reshard(x, NamedSharding(jax.typeof(x).sharding.mesh, spec))


def _mesh_of(*arrays: Array) -> AbstractMesh | None:
    meshes = [jax.sharding.get_abstract_mesh(), *(jax.typeof(x).sharding.mesh for x in arrays)]
    return next((mesh for mesh in meshes if not mesh.empty), None)


def automatic_axis_sizes(*arrays: Array) -> list[int]:
    """Returns the sizes of the mesh axes over which the compiler may split these arrays."""
    if (mesh := _mesh_of(*arrays)) is None:
        return []
    return [n for name, n in mesh.shape.items() if name not in mesh.manual_axes and n > 1]


def visible_devices(*arrays: Array) -> int | None:
    """Returns how many devices the compiler may spread these arrays over, if a mesh tells."""
    return None if _mesh_of(*arrays) is None else math.prod(automatic_axis_sizes(*arrays))


def likely_devices(*arrays: Array) -> int:
    """Returns `visible_devices`. Without a mesh, it returns `possible_devices`."""
    return visible_devices(*arrays) or possible_devices()


def possible_devices() -> int:
    """Returns how many devices the program runs on. Until it is lowered, that may be all."""
    return devices_in_use.value or jax.device_count()


def explicit_shards(x: Array) -> Shape | None:
    """Returns into how many parts each axis of `x` is split, if its type tells."""
    sharding = jax.typeof(x).sharding
    if not sharding.mesh.explicit_axes or sharding.mesh.auto_axes:
        return None
    names = map(jax.tree.leaves, explicit_names(x))
    return tuple(math.prod(sharding.mesh.shape[name] for name in each) for each in names)


def most_shards(x: Array) -> Shape:
    """Returns for each axis of `x` a multiple of any number of equal shards that it may have."""
    devices = likely_devices(x)
    possible = (math.gcd(n, devices) if isinstance(n, int) and n else 1 for n in x.shape)
    return explicit_shards(x) or tuple(possible)


def unsharded_along(x: Array, axis: int) -> Array:
    """Makes `x` whole along `axis` on every device, and leaves the rest to the compiler."""
    if (mesh := _mesh_of(x)) is None or visible_devices(x) == 1:
        return x
    spec = (None if i == axis else PartitionSpec.UNCONSTRAINED for i in range(x.ndim))
    return jax.lax.with_sharding_constraint(x, NamedSharding(mesh, PartitionSpec(*spec)))


def with_auto_axes(f: Function, *args: Tree, result_axes: Tree) -> Tree:
    """Calls `f(*args)`, and lets the compiler shard whatever happens inside.

    On an explicit mesh, the result is sharded like `result_axes` of the first array.
    A `PartitionSpec` is taken as it is. If `f` returns a tuple, `result_axes` is a list with an
    entry for each of its items.
    """
    mesh = _mesh_of(*jax.tree.leaves(args))
    if mesh is None or not mesh.explicit_axes:
        return f(*args)
    args = jax.tree.map(without_reduced_axes, args)

    def spec(axes: PartitionSpec | Sequence[int]) -> PartitionSpec:
        if isinstance(axes, PartitionSpec):
            return axes
        sharding = explicit_sharding(jax.tree.leaves(args)[0], axes)
        return PartitionSpec() if sharding is None else sharding.spec

    specs = tuple(map(spec, result_axes)) if isinstance(result_axes, list) else spec(result_axes)
    return _automatically(f, mesh, specs, *args)


def _automatically(f: Function, mesh: AbstractMesh, specs: Tree, *args: Tree) -> Tree:
    f = jax.sharding.auto_axes(f, axes=mesh.explicit_axes, out_sharding=specs)
    if mesh.manual_axes:  # `shard_map` cannot save what was made under another type of mesh.
        f = jax.checkpoint(f, prevent_cse=False)
    with jax.sharding.use_abstract_mesh(mesh):
        return f(*args)


def without_reduced_axes(x: Array) -> Array:
    """Makes a `reduced` array a replicated one. JAX makes its gradient `unreduced` again."""
    sharding = jax.typeof(x).sharding
    if not sharding.spec.reduced:
        return x
    return jax.reshard(x, NamedSharding(sharding.mesh, sharding.spec.update(reduced=frozenset())))


def sharded_as(sharding: NamedSharding | None, f: Callable[..., Array], *args: Array) -> Array:
    """Calls `f(*args)` under automatic sharding, and gives the result an explicit `sharding`."""
    return (
        f(*args)
        if sharding is None
        else _automatically(f, sharding.mesh.abstract_mesh, sharding.spec, *args)
    )


def varying_axes(x: Array) -> frozenset[Hashable]:
    """Returns the `shard_map` axes along which `x` differs from shard to shard."""
    return jax.typeof(x).manual_axis_type.varying


def vary_together(arrays: Sequence[Array]) -> list[Array]:
    """Gives all arrays the same varying axes of `shard_map`. JAX then sums their gradients."""
    every_axis = frozenset().union(*map(varying_axes, arrays))

    def vary(x: Array) -> Array:
        missing = tuple(sorted(every_axis - varying_axes(x), key=str))
        return jax.lax.pcast(x, missing, to="varying") if missing else x

    return [vary(x) for x in arrays]


def vary_like(x: Array, other: Array) -> Array:
    return vary_together([x, other])[0]
