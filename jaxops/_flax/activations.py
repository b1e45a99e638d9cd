"""The activations that the stand-ins for Flax take from jaxops.

`tanh`, `sigmoid` and `log_softmax` stay Flax's, since a model would grow. An accurate slope needs
the input, and the next layer keeps the output as well. So does `relu`, whose slope Flax reads from
that output, exactly.
"""

import jax

from jaxops._flax.softmax import softmax
from jaxops.nn import (
    celu,
    elu,
    gelu,
    glu,
    hard_sigmoid,
    hard_silu,
    hard_swish,
    hard_tanh,
    leaky_relu,
    log_sigmoid,
    relu6,
    selu,
    silu,
    soft_sign,
    softplus,
    swish,
)

__all__ = [
    "celu",
    "elu",
    "gelu",
    "glu",
    "hard_sigmoid",
    "hard_silu",
    "hard_swish",
    "hard_tanh",
    "leaky_relu",
    "log_sigmoid",
    "relu",
    "relu6",
    "selu",
    "silu",
    "soft_sign",
    "softmax",
    "softplus",
    "swish",
]


def relu(x: jax.typing.ArrayLike) -> jax.Array:
    """Calls Flax's `relu`, under a name that `pickle` can find."""
    return jax.nn.relu(x)
