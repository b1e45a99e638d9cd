"""The activations that the stand-ins for Flax take from jaxops.

`tanh`, `sigmoid` and `log_softmax` stay Flax's, since a model would grow. An accurate slope needs
the input, and the next layer keeps the output as well. So does `relu`, whose slope Flax reads from
that output, exactly.
"""

import jax as _jax

from jaxops._flax.softmax import softmax as softmax
from jaxops.nn import celu as celu
from jaxops.nn import elu as elu
from jaxops.nn import gelu as gelu
from jaxops.nn import glu as glu
from jaxops.nn import hard_sigmoid as hard_sigmoid
from jaxops.nn import hard_silu as hard_silu
from jaxops.nn import hard_swish as hard_swish
from jaxops.nn import hard_tanh as hard_tanh
from jaxops.nn import leaky_relu as leaky_relu
from jaxops.nn import log_sigmoid as log_sigmoid
from jaxops.nn import relu6 as relu6
from jaxops.nn import selu as selu
from jaxops.nn import silu as silu
from jaxops.nn import soft_sign as soft_sign
from jaxops.nn import softplus as softplus
from jaxops.nn import swish as swish


def relu(x: _jax.typing.ArrayLike) -> _jax.Array:
    """Calls Flax's `relu`, under a name that `pickle` can find."""
    return _jax.nn.relu(x)
