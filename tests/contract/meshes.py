"""Meshes, arguments placed on them, and what a compiled program moves between devices."""

import math
import re

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from catalog.operators import BATCH, VOCABULARY, WIDTH
from tests.platforms import four_devices

MOVES_DATA = r"\b(all-gather|all-to-all|collective-permute)(-start)?\("


def mesh_of(axis_type):
    devices = np.reshape(four_devices(), (2, 2))
    return Mesh(devices, ("batch", "model"), axis_types=(axis_type, axis_type))


def specs_of(op, model=True):
    """The batch is sharded, and so is the class axis, except that `glu` must keep its halves."""
    names = {BATCH: "batch"}
    if model and op.name != "glu":
        names[VOCABULARY if "kernel" in op.arguments else WIDTH] = "model"
    return {name: P(*map(names.get, value.shape)) for name, value in op.arguments.items()}


def placed(op, mesh, specs):
    return {k: jax.device_put(v, NamedSharding(mesh, specs[k])) for k, v in op.arguments.items()}


def largest_result(hlo, operation):
    """The most elements in any result of the instructions that match."""
    lines = [line for line in hlo.splitlines() if re.search(operation, line)]
    types = " ".join(re.split(operation, line)[0] for line in lines)
    shapes = re.findall(r"\w\[([\d,]*)\]", types)
    return max((math.prod(map(int, filter(None, s.split(",")))) for s in shapes), default=0)
