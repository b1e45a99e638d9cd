"""Runs a function on each device's own sequences and heads.

JAX's wrapper of the kernel would give each device the whole mask, and cannot split grouped heads.
"""

import math
import string
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array, lax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import AbstractMesh, Mesh, NamedSharding, Sharding

from jaxops._base.types import Function, Shape

_HEADS = "kg"
Split = dict[str, tuple[str, ...]]  # The mesh axes that split each named axis of the arrays.


class NamedShape(NamedTuple):
    """An array's shape, and a letter for each axis after the batch. `k` and `g` are the heads."""

    shape: Shape
    letters: str

    @property
    def lanes(self) -> str:
        return string.ascii_uppercase[: len(self.shape) - len(self.letters)] + _HEADS

    @property
    def names(self) -> list[str]:
        """Names every axis. A lane along which the array broadcasts gets a name of its own."""
        pairs = zip(self.lanes.removesuffix(_HEADS) + self.letters, self.shape, strict=True)
        return [f"one_{a}" if a in self.lanes and n == 1 else a for a, n in pairs]


def on_shards(
    f: Function,
    arrays: Sequence[Array],
    layouts: Sequence[NamedShape],
    results: Sequence[NamedShape],
) -> Sequence[Array]:
    """Calls `f(*arrays)`, split as the lanes of the first array are.

    A result is summed over the devices that split a lane along which it has size 1.
    """
    first = layouts[0]

    def partition(mesh: Mesh, given: Sequence[Any], _: object) -> tuple[Any, ...]:
        mesh, split = _split_of(given[0].sharding, first, mesh.axis_sizes)

        def sharding(layout: NamedShape) -> NamedSharding:
            return NamedSharding(mesh, jax.P(*map(split.get, layout.names)))

        def summed(x: Array, layout: NamedShape) -> Array:
            shared = tuple(a for lane in split if lane not in layout.names for a in split[lane])
            return lax.psum(x, shared) if shared else x

        def on_shard(*arrays: Array) -> tuple[Array, ...]:
            with jax.sharding.use_abstract_mesh(AbstractMesh((), ())):
                return tuple(map(summed, f(*arrays), results))

        return mesh, on_shard, tuple(map(sharding, results)), tuple(map(sharding, layouts))

    partitioned = custom_partitioning(lambda *arrays: tuple(f(*arrays)))
    names = [[layout.names for layout in side] for side in (layouts, results)]
    partitioned.def_partition(
        partition,
        infer_sharding_from_operands=lambda *given: partition(*given)[2],  # Only without Shardy.
        decode_shardings=False,  # JAX cannot decode a split over a part of a mesh's axis.
        sharding_rule=" -> ".join(", ".join(map(" ".join, side)) for side in names),
        need_replication_factors=tuple(
            dict.fromkeys(a for side in names for its in side for a in its if a not in first.lanes)
        ),
    )
    return partitioned(*arrays)


def _split_of(sharding: Sharding, layout: NamedShape, mesh_sizes: Shape) -> tuple[Mesh, Split]:
    """Describes how `sharding` splits the lanes, on a mesh whose axes have prime sizes.

    Where that cannot describe it, the answer is another split, and the compiler moves the data.
    """
    count = sharding.num_devices
    sizes = [prime for size in mesh_sizes or [count] for prime in _prime_factors(size)]
    slices: Any = sharding.devices_indices_map((count,) * len(layout.shape))
    mesh = Mesh(np.reshape(list(slices), sizes), tuple(f"part{i}" for i in range(len(sizes))))
    starts = np.array([[part.start or 0 for part in its] for its in slices.values()])
    # How far one step along each axis of the mesh moves a device's shard.
    steps = {
        name: abs(starts[math.prod(sizes[i + 1 :])] - starts[0])
        for i, name in enumerate(mesh.axis_names)
    }
    split: Split = {}
    for axis, (lane, length) in enumerate(zip(layout.names, layout.shape, strict=True)):
        for _, name in sorted((-step[axis], name) for name, step in steps.items() if step[axis]):
            if lane in layout.lanes and length % mesh.shape[name] == 0:
                split[lane], length = (*split.get(lane, ()), name), length // mesh.shape[name]
                del steps[name]
    return mesh, split


def _prime_factors(n: int) -> list[int]:
    least = next((p for p in range(2, n + 1) if n % p == 0), None)
    return [] if least is None else [least, *_prime_factors(n // least)]
