"""Checks a kind of call on a device: a small problem on the kernel, and on our own passes."""

import concurrent.futures
import functools
import warnings
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._attention import passes as our_passes
from jaxops._attention.arguments import as_operands, check_arguments
from jaxops._attention.cudnn import passes as kernel_passes
from jaxops._attention.cudnn.calls import Kind, call_for
from jaxops._attention.operands import CudnnCall, Differentiable, Method, Operands

_HEADS = 4
_LOW_ROW, _LOW_SCORE = 40, -120  # `exp(-logsumexp)` overflows there.


def both_passes(
    module: ModuleType, call: CudnnCall, bias_gradient: bool, operands: Operands, g: Array
) -> list[Array]:
    """Returns the result and the gradients, from the kernel's passes or from ours."""
    options: dict[str, object] = {"method": Method(np.dtype(np.float32), "highest", call)}
    if module is our_passes:
        options["sizes"] = operands.inputs.scores_shape
    attended = module.forward(operands, **options)
    wanted = Differentiable(True, True, True, False, bias=bias_gradient)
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
