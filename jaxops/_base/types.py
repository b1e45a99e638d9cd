"""The types that the layers share."""

from collections.abc import Callable
from typing import Any, Protocol, TypeAlias

import numpy as np
from jax import Array
from jax.typing import ArrayLike


class SupportsJaxArray(Protocol):
    def __jax_array__(self) -> Array: ...


Input: TypeAlias = ArrayLike | SupportsJaxArray  # What a public function takes.
AnyArray: TypeAlias = Array | np.ndarray | np.number | np.bool_  # Checked. Host data stays there.
Real: TypeAlias = AnyArray | float  # A checked number, or an array of floats.

Shape: TypeAlias = tuple[int, ...]
Axes: TypeAlias = tuple[int, ...]

# Python's types cannot describe these.
Tree: TypeAlias = Any  # A pytree.
Aval: TypeAlias = Any  # What `jax.typeof` returns.
Function: TypeAlias = Callable[..., Any]
Parameter: TypeAlias = Any  # Of an elementwise operator: it is given an `Input`, and sees an array.
