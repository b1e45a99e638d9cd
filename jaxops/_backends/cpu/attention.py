"""Attention: tiles that stay in the cache."""

import functools
import math

from jaxops._attention.attend import attention_backward, attention_forward
from jaxops._attention.tiles import even_part
from jaxops._base.types import Shape

_EDGE = 512
_SCORES_PER_TILE = 2**18
_MOST_SCORES_AT_ONCE = 2**21  # Up to here, a loop costs more than the cache gains.


def _tile_shape(shape: Shape, devices: int) -> Shape:
    *lanes, queries, keys = shape
    rows = even_part(queries, _EDGE)
    columns = even_part(keys, _SCORES_PER_TILE // rows)
    splits_lanes = devices == 1 and all(isinstance(n, int) and n for n in lanes)
    if splits_lanes and (
        (rows, columns) != (queries, keys) or math.prod(shape) > _MOST_SCORES_AT_ONCE
    ):
        room = max(_SCORES_PER_TILE // (rows * columns), 1)
        for axis in reversed(range(len(lanes))):
            lanes[axis] = max(n for n in range(1, room + 1) if lanes[axis] % n == 0)
            room //= lanes[axis]
    return *lanes, rows, columns


for _pass in (attention_forward, attention_backward):
    _pass.variant("cpu")(functools.partial(_pass.in_tiles, suggest=_tile_shape))
