"""Attention: products in half precision, and cuDNN on a GPU."""

import functools
from typing import Any

from jaxops._attention.attend import AttentionPass, attention_backward, attention_forward
from jaxops._attention.operands import Method, Operands
from jaxops._base.compiling import logger
from jaxops._base.types import Tree


def _attention(
    step: AttentionPass, operands: Operands, *arrays: Tree, method: Method, **options: Any
) -> Tree:
    """Multiplies half precision as it is."""
    if (dtype := operands.inputs.query.dtype).itemsize == 2:
        method = method._replace(dtype=dtype)
    return step.in_tiles(operands, *arrays, method=method, **options)


def _attention_on_gpu(step: AttentionPass, *arrays: Tree, method: Method, **options: Any) -> Tree:
    if method.cudnn is None:
        return _attention(step, *arrays, method=method, **options)
    logger.debug("%s runs on cuDNN.", step.reference.__name__)
    return step.on_cudnn(*arrays, method=method, **options)


for _step in (attention_forward, attention_backward):
    _step.variant("tpu")(functools.partial(_attention, _step))
    _step.variant("gpu")(functools.partial(_attention_on_gpu, _step))
