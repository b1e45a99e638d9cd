"""Attention: tiles that stay in the cache."""

import functools
import math

import jax

from jaxops._attention.attend import attention_backward, attention_forward
from jaxops._attention.operands import Operands
from jaxops._attention.tiles import even_part
from jaxops._base.sharding import visible_devices
from jaxops._base.types import Function, Shape, Tree

_EDGE = 512
_SCORES_PER_TILE = 2**18
_MOST_SCORES_AT_ONCE = 2**21  # Up to here, a loop costs more than the cache gains.


def _tile_shape(shape: Shape, splits_lanes: bool) -> Shape:
    *lanes, queries, keys = shape
    rows = even_part(queries, _EDGE)
    columns = even_part(keys, _SCORES_PER_TILE // rows)
    if splits_lanes and (
        (rows, columns) != (queries, keys) or math.prod(shape) > _MOST_SCORES_AT_ONCE
    ):
        room = max(_SCORES_PER_TILE // (rows * columns), 1)
        for axis in reversed(range(len(lanes))):
            lanes[axis] = max(n for n in range(1, room + 1) if lanes[axis] % n == 0)
            room //= lanes[axis]
    return *lanes, rows, columns


def _in_small_tiles(run: Function, operands: Operands, *arrays: Tree, **options: object) -> Tree:
    inputs = operands.inputs
    # To walk along a sharded axis would gather it.
    is_alone = (visible_devices(*inputs[:3]) or jax.device_count()) == 1
    is_static = all(isinstance(n, int) and n for n in inputs.scores_shape)
    suggest = functools.partial(_tile_shape, splits_lanes=is_alone and is_static)
    return run(operands, *arrays, suggest=suggest, **options)


for _pass in (attention_forward, attention_backward):
    _pass.variant("cpu")(functools.partial(_in_small_tiles, _pass.in_tiles))
