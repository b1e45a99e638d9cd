"""Fast, memory-lean and accurate neural-network operators for JAX, with hand-derived gradients.

The Flax modules are in `jaxops.nnx` and `jaxops.linen`; `jaxops.nn` stands in for `jax.nn`.
`jaxops.testing` checks operators.
"""

import importlib as _importlib
import sys as _sys

from jaxops import nn
from jaxops._activations.gated import geglu, glu, swiglu
from jaxops._activations.piecewise import (
    hard_shrink,
    hard_sigmoid,
    hard_swish,
    hard_tanh,
    shrink,
    soft_shrink,
)
from jaxops._activations.rectifiers import celu, elu, leaky_relu, relu, relu6, selu, threshold
from jaxops._activations.scales import inverse_softplus, log_softplus
from jaxops._activations.smooth import (
    gelu,
    log_sigmoid,
    mish,
    sigmoid,
    silu,
    soft_sign,
    softplus,
    tanh,
    tanh_shrink,
)
from jaxops._activations.softmax import log_softmax, softmax
from jaxops._advice.advise import advise
from jaxops._attention.function import dot_product_attention
from jaxops._base.custom_vjp import custom_vjp
from jaxops._base.declarations import Step
from jaxops._base.elementwise import elementwise
from jaxops._base.settings import USES_VARIANTS as _USES_VARIANTS
from jaxops._base.settings import plain
from jaxops._dropout import dropout
from jaxops._embedding import embed
from jaxops._losses.binary import binary_cross_entropy_with_logits
from jaxops._losses.cross_entropy import TokenStats, cross_entropy
from jaxops._losses.distillation import distillation_loss, linear_distillation_loss
from jaxops._losses.linear_cross_entropy import linear_cross_entropy
from jaxops._losses.linear_log_probs import linear_log_probs
from jaxops._losses.nll import nll_loss
from jaxops._norms import group_norm, layer_norm, rms_norm
from jaxops._stochastic import alpha_dropout, rrelu

# Stored pickles look for `TokenStats` under this name.
_sys.modules["jaxops._losses.logits"] = _sys.modules["jaxops._losses.cross_entropy"]

if _USES_VARIANTS:  # The variants only add speed.
    _importlib.import_module("jaxops._backends")

__version__ = "0.5.0"

swish = silu
hard_silu = hard_swish

__all__ = [
    "Step",
    "TokenStats",
    "advise",
    "alpha_dropout",
    "binary_cross_entropy_with_logits",
    "celu",
    "cross_entropy",
    "custom_vjp",
    "distillation_loss",
    "dot_product_attention",
    "dropout",
    "elementwise",
    "elu",
    "embed",
    "geglu",
    "gelu",
    "glu",
    "group_norm",
    "hard_shrink",
    "hard_sigmoid",
    "hard_silu",
    "hard_swish",
    "hard_tanh",
    "inverse_softplus",
    "layer_norm",
    "leaky_relu",
    "linear_cross_entropy",
    "linear_distillation_loss",
    "linear_log_probs",
    "log_sigmoid",
    "log_softmax",
    "log_softplus",
    "mish",
    "nll_loss",
    "nn",
    "plain",
    "relu",
    "relu6",
    "rms_norm",
    "rrelu",
    "selu",
    "shrink",
    "sigmoid",
    "silu",
    "soft_shrink",
    "soft_sign",
    "softmax",
    "softplus",
    "swiglu",
    "swish",
    "tanh",
    "tanh_shrink",
    "threshold",
]
