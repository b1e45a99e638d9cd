"""The exponentials of every class but the label. Leaving it out keeps a tiny loss accurate."""

import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.arrays import cast, working_dtype
from jaxops._core.fusion import computed_once, in_one_loop
from jaxops._core.normalizer import centred, row_sum
from jaxops._core.primitives import opaque
from jaxops._core.special import exp_nonpositive
from jaxops._core.streaming import inverse_exponentials
from jaxops._losses.samples import class_indices, pick

_CACHED_ELEMENTS = 2**22


def rival_exponentials(z: Array, peak: Array, at_label: Array) -> Array:
    """In one program, the forward and backward passes share them."""
    return computed_once(jnp.where(at_label, 0, exp_nonpositive(centred(z, peak))))


def sum_rivals(z: Array, peak: Array, labels: Array, classes: Array, axis: int) -> Array:
    others = rival_exponentials(z, peak, classes == labels)
    # `computed_once` needs a second use, and the backward pass may be elsewhere. So add a zero.
    zero = lax.platform_dependent(
        pick(others, labels, axis), cpu=lambda z: z, default=jnp.zeros_like
    )
    return row_sum(others, (axis,)) + zero


def worth_streaming(logits: Array, axis: int) -> bool:
    """Whether a copy of the logits would outgrow the cache, and floats can count the classes."""
    if not isinstance(logits.size, int) or logits.dtype != working_dtype(logits.dtype):
        return False
    return logits.size > _CACHED_ELEMENTS and logits.shape[axis] <= 2**24


def stream_rivals(logits: Array, z: Array, peak: Array, labels: Array, axis: int) -> Array:
    """`sum_rivals`, with nothing stored on a CPU. `logits` may differ from `z` in masked rows."""

    def plain(_: Array, z: Array, peak: Array, labels: Array) -> Array:
        return sum_rivals(z, peak, labels, class_indices(z.shape, axis), axis)

    def streamed(logits: Array, _: Array, peak: Array, labels: Array) -> Array:
        # XLA's library sums this as it goes. A `where` it would store.
        distance = cast(class_indices(logits.shape, axis), peak.dtype) - cast(labels, peak.dtype)
        inverse = inverse_exponentials(logits, peak)
        return in_one_loop(row_sum(jnp.minimum(jnp.abs(distance), 1) / inverse, (axis,)))

    return opaque(plain, logits, z, peak, labels, on_cpu=streamed)
