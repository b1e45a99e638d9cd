"""Decides whether a call takes cuDNN.

The kernel must accept the call, and agree with our own passes on a small call of the same kind.
"""

import concurrent.futures
import functools
import math
import os
import warnings
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._attention import passes as our_passes
from jaxops._attention.arguments import Statics, as_operands, check_arguments
from jaxops._attention.cudnn import passes as kernel_passes
from jaxops._attention.cudnn.passes import arranged, padded_lengths, rules_for_mask
from jaxops._attention.operands import AttentionInputs, CudnnCall, Method, Operands
from jaxops._base.checks import check_option
from jaxops._base.compiling import logger
from jaxops._base.settings import USES_VARIANTS, is_plain, only_looking

_MOST_KEYS_FOR_OUR_MASK = 4096
_WIDEST = 256
_HEADS = 4
_LOW_ROW, _LOW_SCORE = 40, -120  # `exp(-logsumexp)` overflows there.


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
    """The features of a call, without its sizes. Calls of one kind share a check on the device."""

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


def both_passes(
    module: ModuleType, call: CudnnCall, bias_gradient: bool, operands: Operands, g: Array
) -> list[Array]:
    """Returns the result and the gradients, from the kernel's passes or from ours."""
    options: dict[str, object] = {"method": Method(np.dtype(np.float32), "highest", call)}
    if module is our_passes:
        options["sizes"] = operands.inputs.scores_shape
    attended = module.forward(operands, **options)
    wanted = AttentionInputs(True, True, True, False, bias=bias_gradient)
    gradients = module.backward(operands, attended, (g, None), wanted, **options)
    return [attended.result, *jax.tree.leaves(gradients)]


@functools.cache
def passes_check(kind: Kind, device: jax.Device) -> bool:
    """Tells whether the kernel is right for this kind, and warns if it is not."""
    # A fresh thread is outside whatever trace, mesh or setting the caller is in.
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        fault = thread.submit(_fault_of, kind, device).result()
    if fault:
        warnings.warn(
            f"cuDNN's attention {fault}, so jaxops does without it, which is slower. The call was "
            f"{kind}. Set JAXOPS_ATTENTION=xla to skip this check.",
            RuntimeWarning,
            stacklevel=2,
        )
    return not fault


def _small_call(kind: Kind, per_sequence: bool) -> dict[str, Any]:
    """Returns the arguments of a call of this kind, with one query whose scores are very low.

    Some queries may see no key.
    """
    rng, length = np.random.default_rng(0), 192 if kind.fills_half_a_block else 160
    queries, keys = (length - odd for odd in kind.are_odd)

    def normal(*shape: int) -> np.ndarray:
        return rng.standard_normal(shape).astype(kind.dtype)

    key, value = normal(2, 2, keys, _HEADS // (1 + kind.is_grouped), kind.width)
    query = normal(2, queries, _HEADS, kind.width)
    key[..., 0], query[..., 0] = 1, 0
    query[:, _LOW_ROW, :, 0] = _LOW_SCORE * kind.width**0.5
    call: dict[str, Any] = {"query": query, "key": key}
    call |= {"value": value, "is_causal": kind.is_causal, "broadcast_dropout": True}
    if kind.has_window:
        call["local_window_size"] = 37, 0
    if kind.has_lengths:
        call["query_seq_lengths"] = np.array([150, queries] if per_sequence else 150)
        call["key_value_seq_lengths"] = np.array([67, 0] if per_sequence else 67)
    if kind.has_dropout:
        call |= {"dropout_key": jax.random.key(0), "dropout_rate": 0.3}
    if kind.dense:
        dense = normal(1 + per_sequence, _HEADS if kind.dense_per_head else 1, queries, keys)
        dense[dense < -0.5] = dense[..., 5, :] = -np.inf
        dense[..., 7, :] = max(-1e9, float(jnp.finfo(kind.dtype).min))
        call |= {"mask": dense > -np.inf} if kind.dense == "mask" else {"bias": dense}
    return call


def _is_right(kind: Kind, per_sequence: bool, device: jax.Device) -> bool:
    arguments, statics = check_arguments(**_small_call(kind, per_sequence))
    operands = jax.jit(as_operands, static_argnums=1)(jax.device_put(arguments, device), statics)
    g = np.random.default_rng(1).standard_normal(operands.inputs.query.shape).astype(kind.dtype)
    g[:, _LOW_ROW] /= 128  # Or that long query would outweigh the others in the keys' gradient.
    call, bias_gradient = call_for(operands, statics), kind.dense_per_sequence is not None
    found, expected = (
        jax.jit(functools.partial(both_passes, module, call, bias_gradient))(operands, g)
        for module in (kernel_passes, our_passes)
    )
    pairs = zip(*jax.device_get((found, expected)), strict=True)
    return all(np.abs(a - b).max() <= 2**-5 * np.abs(b).max() for a, b in pairs)


def _fault_of(kind: Kind, device: jax.Device) -> str | None:
    both = [True, False] if kind.dense else [True]
    ways = both if kind.dense_per_sequence is None else [kind.dense_per_sequence]
    try:
        is_right = all(_is_right(kind, per_sequence, device) for per_sequence in ways)
    except Exception as error:
        return f"raised {error!r}"
    return None if is_right else "gave wrong numbers on this device"


def _answer_of_environment() -> str | None:
    if (answer := os.environ.get("JAXOPS_ATTENTION") or None) is not None:
        check_option("JAXOPS_ATTENTION", answer, ("xla", "cudnn"))
    return answer


_ANSWER = _answer_of_environment()


def choose(operands: Operands, statics: Statics) -> Method:
    """Returns how to compute, with the call to cuDNN that a CUDA device is to make, if any."""
    method = Method(operands.inputs.scale.dtype, statics.precision, call_for(operands, statics))
    assert method.cudnn is not None
    if statics.implementation == "xla":
        return method._replace(cudnn=None, obstacle='`implementation` is "xla"')
    obstacle = refusal(operands, statics, method.cudnn) or _obstacle(operands, method.cudnn, False)
    return _unless(obstacle, method)


def for_bias_gradient(operands: Operands, method: Method) -> Method:
    """Leaves the call to cuDNN out, unless its backward kernel can give the bias a gradient."""
    obstacle = method.cudnn and _obstacle(operands, method.cudnn, True)
    return _unless(obstacle and f"for the gradient of `bias`, {obstacle}", method)


def _unless(obstacle: str | None, method: Method) -> Method:
    if not obstacle:
        return method
    if method.cudnn and method.cudnn.is_required:
        raise ValueError(f'`implementation` is "cudnn", but {obstacle}. Pass None or "xla".')
    logger.debug("Attention does not take cuDNN, because %s.", obstacle)
    return method._replace(cudnn=None, obstacle=obstacle)


def _obstacle(operands: Operands, call: CudnnCall, bias_gradient: bool) -> str | None:
    """Returns what in this process stands in the way of a call that the kernel takes."""
    device, query = _cuda_device(), operands.inputs.query
    if device is not None and (reason := refusal_of_gpu(_capability(device), query.shape[-1])):
        return reason
    if not call.is_required and (_ANSWER == "xla" or not USES_VARIANTS):
        return "JAXOPS_ATTENTION or JAXOPS_VARIANTS turns it off"
    is_trusted = call.is_required or _ANSWER == "cudnn"
    if not is_trusted and device is None:
        return "this process has no CUDA device"
    if not is_trusted and jax.process_count() > 1:
        return _warn_of_several_hosts()
    error = None
    try:
        run = functools.partial(both_passes, kernel_passes, call, bias_gradient)
        jax.eval_shape(run, operands, query)
    except Exception as raised:  # Whatever JAX or cuDNN objects to, ours still serves.
        error = f"tracing it raised {raised!r}"
    # JAX may refuse a gradient to some shapes of bias, which is no fault to warn of.
    if is_trusted or only_looking.value or (error and bias_gradient):
        return error
    is_sound = passes_check(Kind.of(operands, call, bias_gradient), device)
    return error if is_sound else "it failed its check on this device"


@functools.cache
def _warn_of_several_hosts() -> str:
    reason = "several hosts must agree, and JAXOPS_ATTENTION does not say cudnn"
    warnings.warn(
        f"Attention does not take cuDNN, which is faster, because {reason}. Check one host with "
        "`python -m benchmarks.device`, then set that variable to cudnn or xla on all.",
        RuntimeWarning,
        stacklevel=2,
    )
    return reason


def _cuda_device() -> jax.Device | None:
    device = jax.local_devices()[0]
    return device if "cuda" in device.client.platform_version.lower() else None


def _capability(device: jax.Device) -> float:
    return float(device.compute_capability)
