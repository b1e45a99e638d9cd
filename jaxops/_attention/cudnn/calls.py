"""Says which calls the kernel takes, and what it is told about each."""

import math
from typing import NamedTuple

import jax
import numpy as np

from jaxops._attention.arguments import Statics
from jaxops._attention.cudnn.passes import arranged, padded_lengths, rules_for_mask
from jaxops._attention.operands import CudnnCall, Operands
from jaxops._base.settings import is_plain

_MOST_KEYS_FOR_OUR_MASK = 4096
_WIDEST = 256


def call_for(operands: Operands, statics: Statics) -> CudnnCall:
    """Hands the kernel the causal flag and a causal window, wherever they mean what ours do."""
    *_, queries, keys = operands.inputs.scores_shape
    # Under dropout every key is there twice, and a flag would hide the second.
    is_aligned = queries == keys and not statics.has_offset and operands.dropout is None
    is_causal = is_aligned and statics.right == 0
    has_window = is_causal and statics.left is not None and statics.left >= 0
    return CudnnCall(
        operands.inputs.query.dtype,
        statics.python_scale or 0.0,
        is_causal,
        statics.left if has_window else None,
        statics.implementation == "cudnn",
    )


def refusal(operands: Operands, statics: Statics, call: CudnnCall) -> str | None:
    """Returns why the kernel does not take this call, if it does not."""
    inputs, shape = operands.inputs, operands.inputs.scores_shape
    width, mesh = inputs.query.shape[-1], jax.sharding.get_abstract_mesh()
    if not all(isinstance(n, int) and n for n in (*shape, width)):
        return "a size of `query` or `key` is 0 or symbolic"
    needs_dense = jax.tree.leaves((rules_for_mask(operands, call), inputs.bias, operands.dropout))
    given = jax.tree.leaves((operands.rules.mask, inputs.bias))
    may_be_dense = call.is_required or any(x.shape[-2:] == shape[-2:] for x in given)
    refusals = {
        "`jaxops.plain` or a quantiser is in force": is_plain(),
        "`query`, `key` and `value` are not in half precision": call.dtype.itemsize != 2,
        "`value` is not as wide as `query`": inputs.value.shape[-1] != width,
        f"the width of `query` is no multiple of 8 up to {_WIDEST}": width % 8 or width > _WIDEST,
        "`query` or `key` has a length of 1": min(shape[-2:]) == 1,
        "`scale` is not a positive Python number": call.scale <= 0,
        "`bias` has another dtype than `query`": (
            inputs.bias is not None and inputs.bias.dtype != call.dtype
        ),
        "it takes no `softcap`": inputs.softcap is not None,
        "it takes no `sinks`": inputs.sinks is not None,
        "it takes a `dropout_rate` only with `broadcast_dropout`": (
            operands.dropout is not None and not statics.broadcast_dropout
        ),
        "it has no gradient for `return_logsumexp`": statics.return_logsumexp,
        f"it would need a dense `mask` on more than {_MOST_KEYS_FOR_OUR_MASK:,} keys": (
            needs_dense and shape[-1] > _MOST_KEYS_FOR_OUR_MASK and not may_be_dense
        ),
        "`shard_map` maps only some of the mesh's axes": (
            0 < len(mesh.manual_axes) < len(mesh.shape)
        ),
    }
    return next((reason for reason, holds in refusals.items() if holds), None)


def refusal_of_gpu(capability: float, width: int) -> str | None:
    """Returns why a GPU of this compute capability lacks a pass for this width, if it does."""
    if capability < 8:
        return "it needs a GPU of compute capability 8 or more"
    if width > 128 and int(capability) != 9:  # Elsewhere the backward pass may refuse it.
        return "a width of `query` above 128 needs a GPU of compute capability 9"
    return None


class Kind(NamedTuple):
    """What the kernel is given, but for the sizes. Calls of one kind share a check."""

    dtype: np.dtype
    width: int
    is_grouped: bool
    are_odd: tuple[bool, ...]  # The two lengths.
    fills_half_a_block: bool  # See `padded_lengths`.
    is_causal: bool
    has_window: bool
    has_lengths: bool
    has_dropout: bool
    dense: str | None  # "mask", "bias" or "bias with gradient".
    dense_per_head: bool
    dense_per_sequence: bool | None  # None stands for both, since `vmap` may yet change it.

    @classmethod
    def of(cls, operands: Operands, call: CudnnCall, bias_gradient: bool) -> "Kind":
        inputs, _ = jax.eval_shape(lambda operands: arranged(operands, call), operands)
        dense = inputs.mask if inputs.bias is None else inputs.bias
        name = "mask" if inputs.bias is None else "bias" + " with gradient" * bias_gradient
        queries, keys = operands.inputs.scores_shape[-2:]
        return cls(
            call.dtype,
            inputs.query.shape[-1],
            inputs.query.shape[-2] > 1,
            (queries % 2 == 1, keys % 2 == 1),
            padded_lengths(queries, keys, call.is_causal)[1] > keys + 1,
            call.is_causal,
            call.window is not None,
            inputs.lengths is not None,
            operands.dropout is not None,
            None if dense is None else name,
            dense is not None and math.prod(dense.shape[-4:-2]) > 1,
            math.prod(dense.shape[:-4]) > 1 if bias_gradient else None,
        )
