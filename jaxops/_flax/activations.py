"""The activations that the stand-ins for Flax take from jaxops.

`tanh`, `sigmoid` and `log_softmax` stay Flax's, since a model would grow. An accurate slope needs
the input, and the next layer keeps the output as well.
"""

import jax as _jax

from jaxops import nn as _nn
from jaxops._base.bits import packs_bits as _packs_bits
from jaxops._base.settings import is_plain as _is_plain
from jaxops._base.settings import only_looking as _only_looking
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

# A GPU folds stock's value into the product before it, wherever the slope is not needed.
_relu_in_bits = _jax.custom_jvp(lambda x: _jax.nn.relu(x))
_relu_in_bits.defjvp(lambda xs, ts: (_jax.nn.relu(*xs), _jax.jvp(_nn.relu, xs, ts)[1]))


def relu(x: _jax.typing.ArrayLike) -> _jax.Array:
    """Applies Flax's `relu`, with the gradient of `jaxops.relu` where that keeps bits."""
    if _only_looking.value:  # `advise` is to ask for no edit here.
        return _nn.relu(x)
    return _relu_in_bits(x) if _packs_bits() and not _is_plain() else _jax.nn.relu(x)
