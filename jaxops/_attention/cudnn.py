"""Decides whether a call takes cuDNN's kernel."""

import concurrent.futures
import functools
import math
import os
import warnings
from types import ModuleType
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jaxops._attention import kernels, passes
from jaxops._attention.arguments import Statics
from jaxops._attention.attend import attention_forward
from jaxops._attention.operands import (
    CudnnCall,
    Differentiable,
    Method,
    Operands,
    Rules,
    numbers_along,
)
from jaxops._base.checks import check_option
from jaxops._base.compiling import logger
from jaxops._base.settings import is_plain

_MOST_KEYS_FOR_OUR_MASK = 4096


def _answer_of_environment() -> str | None:
    if (answer := os.environ.get("JAXOPS_ATTENTION") or None) is not None:
        check_option("JAXOPS_ATTENTION", answer, ("xla", "cudnn"))
    return answer


_ANSWER = _answer_of_environment()


class _Kind(NamedTuple):
    """Calls of one kind share a check."""

    dtype: np.dtype
    width: int
    is_causal: bool
    is_grouped: bool
    mask_heads: int | None  # 1, or 4 for a mask per head.


def choose(operands: Operands, statics: Statics, is_causal: bool) -> CudnnCall | None:
    """Returns the call to cuDNN that a CUDA device is to make, if any.

    `is_causal` tells whether `rules.last` is each query's own number.
    """
    if statics.implementation == "xla":
        return None
    is_required = statics.implementation == "cudnn"
    is_causal = is_causal and operands.inputs.query.shape[-4] == operands.inputs.key.shape[-4]
    call = CudnnCall(statics.python_scale or 0.0, is_causal, is_required)
    obstacle = _obstacle_in_call(operands, statics, call)
    obstacle = obstacle or (None if is_required else _obstacle_in_process(operands, call))
    obstacle = obstacle or _obstacle_in_tracing(operands, call)
    if is_required and obstacle:
        raise ValueError(f'`implementation` is "cudnn", but {obstacle}. Pass None or "xla".')
    if obstacle:
        logger.debug("Attention does not take cuDNN, because %s.", obstacle)
    return None if obstacle else call


def _obstacle_in_call(operands: Operands, statics: Statics, call: CudnnCall) -> str | None:
    inputs, shape = operands.inputs, operands.inputs.scores_shape
    width, mesh = inputs.query.shape[-1], jax.sharding.get_abstract_mesh()
    if not all(isinstance(n, int) and n for n in (*shape, width)):
        return "a size of `query` or `key` is 0 or symbolic"
    has_mask = bool(jax.tree.leaves(kernels.rules_for_mask(operands.rules, call)))
    dense = operands.rules.mask is not None and operands.rules.mask.shape[-2:] == shape[-2:]
    obstacles = {
        "`jaxops.plain` is in force": is_plain(),
        "`query`, `key` and `value` are not in half precision": inputs.query.dtype.itemsize != 2,
        "`value` is not as wide as `query`": inputs.value.shape[-1] != width,
        "the width of `query` is not a multiple of 8 up to 128": width % 8 or width > 128,
        "`scale` is not a positive Python number": call.scale <= 0,
        "it takes no `bias`": inputs.bias is not None,
        "it takes no `softcap`": inputs.softcap is not None,
        "it takes no `sinks`": inputs.sinks is not None,
        "it cannot draw the masks of `dropout_rate`": operands.dropout is not None,
        "it has no gradient for `return_logsumexp`": statics.return_logsumexp,
        "`query` or `key` has a length of 1": min(shape[-2:]) == 1,
        "it needs a `mask`, and a length is odd": has_mask and (shape[-2] % 2 or shape[-1] % 2),
        "the rules would need a large dense `mask`": has_mask
        and not (dense or call.is_required)
        and shape[-1] > _MOST_KEYS_FOR_OUR_MASK,
        "`shard_map` maps only some of the mesh's axes": 0
        < len(mesh.manual_axes)
        < len(mesh.shape),
    }
    return next((reason for reason, holds in obstacles.items() if holds), None)


def _obstacle_in_process(operands: Operands, call: CudnnCall) -> str | None:
    if _ANSWER == "xla" or not attention_forward.variants.get("gpu"):
        return "JAXOPS_ATTENTION or JAXOPS_VARIANTS turns it off"
    if _ANSWER is None:
        if jax.process_count() > 1:
            return "several hosts must agree, and JAXOPS_ATTENTION does not say cudnn"
        if (device := _cuda_device()) is None:
            return "this process has no CUDA device"
        query, rules = operands.inputs.query, kernels.rules_for_mask(operands.rules, call)
        per_head = rules.mask is not None and math.prod(rules.mask.shape[-4:-2]) > 1
        mask_heads = (4 if per_head else 1) if jax.tree.leaves(rules) else None
        kind = _Kind(query.dtype, query.shape[-1], call.is_causal, query.shape[-2] > 1, mask_heads)
        if not _passes_check(kind, device):
            return "it failed its check on this device"
    return None


def _obstacle_in_tracing(operands: Operands, call: CudnnCall) -> str | None:
    try:
        jax.eval_shape(
            functools.partial(_both_passes, kernels, call), operands, operands.inputs.query
        )
    except Exception as error:  # Whatever JAX or cuDNN objects to, ours still serves.
        return f"tracing it raised {error!r}"
    return None


def _cuda_device() -> jax.Device | None:
    device = jax.local_devices()[0]
    return device if "cuda" in device.client.platform_version.lower() else None


def _both_passes(module: ModuleType, call: CudnnCall, operands: Operands, g: Array) -> list[Array]:
    """Returns the result and three gradients, from cuDNN's `kernels` or from our `passes`."""
    options: dict[str, object] = {"method": Method(np.dtype(np.float32), "highest", call)}
    if module is passes:
        options["sizes"] = operands.inputs.scores_shape
    attended = module.forward(operands, **options)
    wanted = Differentiable(True, True, True, False)
    return [attended.result, *module.backward(operands, attended, (g, None), wanted, **options)[:3]]


@functools.cache
def _passes_check(kind: _Kind, device: jax.Device) -> bool:
    # A fresh thread is outside whatever trace, mesh or setting the caller is in.
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        fault = thread.submit(_fault_of, kind, device).result()
    if fault:
        warnings.warn(
            f"cuDNN's attention {fault}, so jaxops takes its own, which is slower. The call was "
            f"{kind}. Set JAXOPS_ATTENTION=xla to skip this check.",
            RuntimeWarning,
            stacklevel=2,
        )
    return not fault


def _fault_of(kind: _Kind, device: jax.Device) -> str | None:
    """Runs a small problem both ways. With a mask, some queries see no key."""
    rng, length, group = np.random.default_rng(0), 160, 1 + kind.is_grouped
    heads = (4 // group, group)
    query, g = rng.standard_normal((2, 2, length, *heads, kind.width)).astype(kind.dtype)
    key, value = rng.standard_normal((2, 2, length, heads[0], 1, kind.width)).astype(kind.dtype)
    call = CudnnCall(kind.width**-0.5, kind.is_causal, False)
    inputs = Differentiable(query, key, value, np.full((1,) * 5, call.scale, np.float32))
    last = numbers_along((1, 1, 1, length, 1), -2) if kind.is_causal else None
    masks: list[Any] = [None]
    if kind.mask_heads is not None:
        mask: Any = (
            rng.random((2, *(heads if kind.mask_heads > 1 else (1, 1)), length, length)) < 0.7
        )
        mask[..., 5, :] = False
        masks = [mask, mask[:1]]
    try:
        for mask in masks:
            arrays = jax.device_put((Operands(inputs, Rules(last=last, mask=mask)), g), device)
            found, expected = (
                jax.device_get(jax.jit(functools.partial(_both_passes, module, call))(*arrays))
                for module in (kernels, passes)
            )
            for a, b in zip(found, expected, strict=True):
                if not np.abs(a - b).max() <= 2**-5 * np.abs(b).max():
                    return "gave wrong numbers on this device"
    except Exception as error:
        return f"raised {error!r}"
    return None
