"""Packs booleans into bits, eight neighbours to a byte, with no data moving between devices."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import NamedSharding, PartitionSpec

from jaxops._base.arrays import cast, resized, with_rank
from jaxops._base.chunks import Grouping
from jaxops._base.settings import likely_platform
from jaxops._base.sharding import explicit_names, explicit_sharding, most_shards, sharded_as

PACKING_PLATFORMS: set[str] = set()  # The back ends enter those on which bits pay.


def packs_bits() -> bool:
    return likely_platform() in PACKING_PLATFORMS


def _places(rank: int) -> Array:
    return lax.broadcasted_iota(np.uint8, (*[1] * (rank - 1), 8), rank - 1)


def _grouping_of(flags: Array) -> Grouping:
    """Takes the fewest last axes of which every shard holds whole bytes, or else all of them."""
    shards = most_shards(flags)
    options = [Grouping(flags.shape[-n:], shards[-n:]) for n in range(1, flags.ndim + 1)]
    return next((grouping for grouping in options if grouping.rows % 8 == 0), options[-1])


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Bits:
    """An array of booleans with at least one axis, in an eighth of the memory."""

    octets: Array
    grouping: Grouping = dataclasses.field(metadata={"static": True})
    sharding: NamedSharding | None = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, flags: Array) -> "Bits":
        grouping, sharding = _grouping_of(flags), explicit_sharding(flags, range(flags.ndim))
        count = (grouping.rows + 7) // 8

        def pack(flags: Array) -> Array:
            rows = resized(grouping.split(flags, -1), 8 * count, -1)
            rows = rows.reshape(*rows.shape[:-1], count, 8)
            return jnp.sum(cast(rows, np.uint8) << _places(rows.ndim), -1, np.uint8)

        of_octets = None
        if sharding is not None:
            names, whole = explicit_names(flags), flags.ndim - len(grouping.shape)
            pairs = zip(names[whole:], grouping.groups, strict=True)
            spec = PartitionSpec(*names[:whole], *(name for name, groups in pairs if groups > 1))
            of_octets = NamedSharding(sharding.mesh, spec)
        return cls(sharded_as(of_octets, pack, flags), grouping, sharding)

    def unpacked(self) -> Array:
        def unpack(octets: Array) -> Array:
            # XLA would not fuse a shift of the octets into a norm's kernel.
            masks = with_rank(jnp.asarray(1 << np.arange(8), np.uint8), octets.ndim + 1)
            rows = lax.collapse((octets[..., None] & masks) != 0, -2)
            return self.grouping.merge(resized(rows, self.grouping.rows, -1), -1)

        return sharded_as(self.sharding, unpack, self.octets)
