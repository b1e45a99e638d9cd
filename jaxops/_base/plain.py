"""The switch that makes every operator trace as ordinary JAX code."""

import contextlib
from collections.abc import Iterator

import jax

plain_mode = jax.make_user_context(False)  # JAX keeps a trace for each of its values.


def is_plain() -> bool:
    return bool(plain_mode.value)


@contextlib.contextmanager
def plain() -> Iterator[None]:
    """Traces jaxops as ordinary JAX code, for ONNX exporters, quantisers and Pallas.

    The block must surround the tracing. `jit` never reuses a trace across its edge.

    Inside it, a function has no primitive or gradient rule of ours. Its values keep their bounds.
    Its gradients are JAX's own, so they may be less accurate in the tails, and summed in half
    precision. Attention and the heads hold all their scores or logits, and
    `implementation="cudnn"` raises.

    A stand-in for `jax.nn` or Flax runs stock's code, unless it has an argument that stock lacks.

    Example:
        >>> with jaxops.plain():
        ...     print("jaxops" in str(jax.make_jaxpr(jaxops.softplus)(1.0)))
        False
    """
    with plain_mode(True):
        yield
