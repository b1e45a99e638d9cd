"""`exp` and `log1p` as short polynomials. tools/fit_polynomials.py prints them.

They are about twice as fast as XLA's own, and XLA recomputes them in the backward pass where it
would store the result of an `exp`.
"""

from collections.abc import Callable

import numpy as np
from jax import Array

from jaxops._base.arrays import polynomial
from jaxops._base.dispatch import Dispatched
from jaxops._base.types import Function
from jaxops._math.special import exp_nonpositive, log1p_unit_interval, split_exp

_LOG1P = (
    *(0.0053648227, -0.030065786, 0.07920452, -0.13753802),
    *(0.19153655, -0.24857163, 0.33321324, -0.49999648),
)


def float32_variant(function: Dispatched) -> Callable[[Function], Function]:
    """Registers a CPU's formula that is only accurate enough for float32."""

    def register(formula: Function) -> Function:
        @function.variant("cpu")
        def by_dtype(x: Array, **options: float) -> Array:
            return (formula if x.dtype == np.float32 else function.plain)(x, **options)

        return formula

    return register


@float32_variant(exp_nonpositive)
def _exp(x: Array) -> Array:
    power, rest = split_exp(x)
    return power * rest + power


@float32_variant(log1p_unit_interval)
def _log1p(x: Array) -> Array:
    return x + x * x * polynomial(x, _LOG1P)
