"""A stand-in for `flax.linen`: `from jaxops import linen as nn` is the whole switch.

Attention, `Embed`, the norms, `Dropout`, `PReLU` and most activations run on jaxops, and the losses
and a few more modules are new. Every other name is Flax's own, submodules too. A model keeps its
parameter tree, its initial values, its masks and its checkpoints.
"""

# ruff: noqa: F403, I001
import typing as _typing

import flax.linen as _flax

from jaxops._flax.stand_ins import share_submodules as _share_submodules

# mypy keeps a name's first definition. Python and Pyright keep its last.
from jaxops._flax.linen import *
from flax.linen import *  # type: ignore[assignment, no-redef, unused-ignore]
from jaxops._flax.activations import *  # type: ignore[assignment, unused-ignore]
from jaxops._flax.linen import *

_share_submodules(_flax, __name__)

if not _typing.TYPE_CHECKING:
    __all__ = [name for name in dir() if not name.startswith("_")]

    def __getattr__(name: str) -> _typing.Any:
        if name.startswith("__"):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(_flax, name)
