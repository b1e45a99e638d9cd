"""One head, `x @ kernel + bias`, and its three matrix products."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._core.arrays import cast
from jaxops._core.dispatch import Dispatched

# In a head below both sizes, rounding the logits' gradient would save little and cost accuracy.
_LEAST_ROUNDED_WORDS, _LEAST_ROUNDED_HIDDEN = 4096, 512
# Under these precisions, the products of the unfused loss stay in bfloat16.
_BFLOAT16_PRECISIONS = (
    *(None, "default", "fastest", "bfloat16", lax.Precision.DEFAULT),
    *("high", "bfloat16_3x", "tensorfloat32", lax.Precision.HIGH),
    *("DEFAULT", lax.DotAlgorithmPreset.DEFAULT),
    *("BF16_BF16_F32", lax.DotAlgorithmPreset.BF16_BF16_F32),
)


class Head(NamedTuple):
    x: Any
    kernel: Any
    bias: Any


def _outer_products(
    x: Array, d_logits: Array, transposed: bool, precision: Any, dtype: Any
) -> Array:
    tokens = tuple(range(x.ndim - 1))
    operands = (d_logits, x) if transposed else (x, d_logits)
    return lax.dot_general(*operands, ((tokens, tokens), ((), ())), precision, dtype)


@Dispatched
def add_outer_products(
    total: Array, x: Array, d_logits: Array, *, transposed: bool, precision: Any
) -> Array:
    return total + _outer_products(x, d_logits, transposed, precision, total.dtype)


class Products(NamedTuple):
    """How a head multiplies. Operands are `forward` or `backward`, and results `wide`."""

    transposed: bool
    precision: Any
    wide: Any
    forward: Any
    backward: Any

    @classmethod
    def of(cls, head: Head, transposed: bool, precision: Any, wide: Any) -> "Products":
        dtype, words = head.kernel.dtype, head.kernel.shape[not transposed]
        narrow = head.x.dtype == dtype and dtype.itemsize == 2 and wide == np.float32
        rounds = narrow and dtype == jnp.bfloat16 and _keeps_bfloat16(precision)
        hidden = head.x.shape[-1]
        rounds = rounds and isinstance(words * hidden, int)
        rounds = rounds and (words >= _LEAST_ROUNDED_WORDS or hidden >= _LEAST_ROUNDED_HIDDEN)
        return cls(
            transposed, precision, wide, dtype if narrow else wide, dtype if rounds else wide
        )

    @property
    def word_axis(self) -> int:
        """Of the kernel."""
        return -2 if self.transposed else -1

    def logits(self, head: Head) -> Array:
        z = self._contract(head.x, head.kernel, int(self.transposed), self.forward)
        return z if head.bias is None else z + cast(head.bias, self.wide)

    def d_x(self, d_logits: Array, kernel: Array) -> Array:
        return self._contract(d_logits, kernel, int(not self.transposed), self.backward)

    def scaled_d_x(self, scale: Array, d_logits: Array, kernel: Array) -> Array:
        """`scale * d_x`. Scaling last rounds less, but needs a float32 array of the size of `x`."""
        words, hidden = d_logits.shape[-1], kernel.shape[int(self.transposed)]
        if self.backward == self.wide or words > 2 * hidden:
            return scale * self.d_x(d_logits, kernel)
        scaled = scale * cast(d_logits, self.wide)
        return self._replace(wide=self.backward).d_x(scaled, kernel)

    def d_kernel(self, x: Array, d_logits: Array, dtype: Any) -> Array:
        """Summed in `wide` and rounded once, if it can be without an array of the kernel's size."""
        result = dtype if dtype == self.backward else self.wide
        operands = cast(x, self.backward), cast(d_logits, self.backward)
        return cast(_outer_products(*operands, self.transposed, self.precision, result), dtype)

    def add_d_kernel(self, total: Array, x: Array, d_logits: Array) -> Array:
        operands = cast(x, self.backward), cast(d_logits, self.backward)
        return add_outer_products(
            total, *operands, transposed=self.transposed, precision=self.precision
        )

    def _contract(self, rows: Array, kernel: Array, axis: int, dtype: Any) -> Array:
        axes = (((rows.ndim - 1,), (axis,)), ((), ()))
        return lax.dot_general(
            cast(rows, dtype), cast(kernel, dtype), axes, self.precision, self.wide
        )


def _keeps_bfloat16(precision: Any) -> bool:
    if precision is None:
        precision = jax.config.jax_default_matmul_precision  # type: ignore[attr-defined]
    both = precision if isinstance(precision, tuple) else (precision,)
    return all(p in _BFLOAT16_PRECISIONS for p in both)
