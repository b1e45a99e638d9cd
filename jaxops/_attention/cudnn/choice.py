"""Decides whether a call takes the kernel."""

import functools
import os
import warnings

import jax

from jaxops._attention.arguments import Statics
from jaxops._attention.cudnn import passes
from jaxops._attention.cudnn.calls import Kind, call_for, refusal, refusal_of_gpu
from jaxops._attention.cudnn.check import both_passes, passes_check
from jaxops._attention.operands import CudnnCall, Method, Operands
from jaxops._base.checks import check_option
from jaxops._base.compiling import logger
from jaxops._base.settings import USES_VARIANTS, only_looking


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
        run = functools.partial(both_passes, passes, call, bias_gradient)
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
