"""One head, `x @ kernel + bias`, and its three matrix products."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.lax import PrecisionLike

from jaxops._base.arrays import cast, rounded_to, widened, working_dtype
from jaxops._base.opaque import Dispatched
from jaxops._base.settings import setting
from jaxops._base.types import Axes, Tree

# In a head below both sizes, rounding the logits' gradient would save little and cost accuracy.
_LEAST_ROUNDED_CLASSES, _LEAST_ROUNDED_HIDDEN = 4096, 512
# Under these precisions, the products of the unfused loss stay in bfloat16.
_BFLOAT16_PRECISIONS = (
    *(None, "default", "fastest", "bfloat16", lax.Precision.DEFAULT),
    *("high", "bfloat16_3x", "tensorfloat32", lax.Precision.HIGH),
    *("DEFAULT", lax.DotAlgorithmPreset.DEFAULT),
    *("BF16_BF16_F32", lax.DotAlgorithmPreset.BF16_BF16_F32),
)


class Head(NamedTuple):
    """The operands of `x @ kernel + bias`, or a gradient, a flag or an axis for each."""

    x: Tree
    kernel: Tree
    bias: Tree


def first_classes(array: Array, classes: int, axis: int) -> Array:
    """Cuts or pads an axis to this length."""
    if (length := array.shape[axis]) == classes:
        return array
    widths = [(0, (classes - length) * (i == axis % array.ndim), 0) for i in range(array.ndim)]
    return lax.pad(array, jnp.zeros((), array.dtype), widths)


@Dispatched
def product(
    a: Array, b: Array, *, axes: tuple[Axes, Axes], precision: PrecisionLike, dtype: np.dtype
) -> Array:
    """Contracts `axes` of two arrays of one dtype, and returns the result in `dtype`.

    Half precision is widened first. A platform may multiply it as it is, where that is safe.
    """
    return cast(lax.dot_general(widened(a), widened(b), (axes, ((), ())), precision), dtype)


def _outer_products(
    x: Array, d_logits: Array, transposed: bool, precision: PrecisionLike, dtype: np.dtype
) -> Array:
    tokens = tuple(range(x.ndim - 1))
    operands = (d_logits, x) if transposed else (x, d_logits)
    return product(*operands, axes=(tokens, tokens), precision=precision, dtype=dtype)


@Dispatched
def add_outer_products(
    total: Array, x: Array, d_logits: Array, *, transposed: bool, precision: PrecisionLike
) -> Array:
    return total + _outer_products(x, d_logits, transposed, precision, total.dtype)


class Products(NamedTuple):
    """How a head multiplies. Operands are `forward` or `backward`, and results `wide`.

    The kernel counts as rounded to `operand`, which is its own dtype unless the caller names one.
    """

    transposed: bool
    precision: PrecisionLike
    wide: np.dtype
    operand: np.dtype
    forward: np.dtype
    backward: np.dtype

    @classmethod
    def of(
        cls,
        head: Head,
        transposed: bool,
        precision: PrecisionLike,
        wide: np.dtype,
        asked: np.dtype | None,
    ) -> "Products":
        dtype, classes = head.kernel.dtype, head.kernel.shape[not transposed]
        dtype = asked if asked is not None and asked.itemsize < dtype.itemsize else dtype
        narrow = head.x.dtype == dtype and dtype.itemsize == 2 and wide == np.float32
        rounds = narrow and dtype == jnp.bfloat16 and _keeps_bfloat16(precision)
        hidden = head.x.shape[-1]
        rounds = rounds and isinstance(classes * hidden, int)
        rounds = rounds and (classes >= _LEAST_ROUNDED_CLASSES or hidden >= _LEAST_ROUNDED_HIDDEN)
        forward, backward = (dtype if flag else wide for flag in (narrow, rounds))
        return cls(transposed, precision, wide, dtype, forward, backward)

    @property
    def class_axis(self) -> int:
        """The kernel's axis of classes."""
        return -2 if self.transposed else -1

    def padded(self, head: Head, classes: int) -> Head:
        """Appends classes of zeros, up to so many."""
        bias = None if head.bias is None else first_classes(head.bias, classes, -1)
        return Head(head.x, first_classes(head.kernel, classes, self.class_axis), bias)

    def logits(self, head: Head) -> Array:
        z = self._contract(head.x, head.kernel, int(self.transposed), self.forward)
        return z if head.bias is None else z + cast(head.bias, self.wide)

    def d_x(self, d_logits: Array, kernel: Array) -> Array:
        return self._contract(d_logits, kernel, int(not self.transposed), self.backward)

    def scaled_d_x(self, scale: Array, d_logits: Array, kernel: Array) -> Array:
        """Returns `scale * d_x`. To scale last rounds less, but needs `d_x` in float32."""
        classes, hidden = d_logits.shape[-1], kernel.shape[int(self.transposed)]
        if self.backward == self.wide or classes > 2 * hidden:
            return scale * self.d_x(d_logits, kernel)
        scaled = scale * cast(d_logits, self.wide)
        return self._replace(wide=self.backward).d_x(scaled, kernel)

    def d_kernel(self, x: Array, d_logits: Array, dtype: np.dtype) -> Array:
        """Returns the kernel's gradient in `dtype`, summed in `wide` and rounded once."""
        result = dtype if dtype == self.backward else self.wide
        operands = cast(x, self.backward), cast(d_logits, self.backward)
        return cast(_outer_products(*operands, self.transposed, self.precision, result), dtype)

    def d_kernel_of_groups(self, x: Array, d_logits: Array) -> Array:
        """Returns an unrounded gradient for each group of packed tokens, with no communication."""
        if x.ndim > 2:
            return jax.vmap(self.d_kernel_of_groups)(x, d_logits)
        return self.d_kernel(x, d_logits, self.wide)

    def add_d_kernel(self, total: Array, x: Array, d_logits: Array) -> Array:
        operands = cast(x, self.backward), cast(d_logits, self.backward)
        return add_outer_products(
            total, *operands, transposed=self.transposed, precision=self.precision
        )

    def _contract(self, rows: Array, kernel: Array, axis: int, dtype: np.dtype) -> Array:
        axes = (rows.ndim - 1,), (axis,)
        operands = cast(rows, dtype), cast(cast(kernel, self.operand), dtype)
        return product(*operands, axes=axes, precision=self.precision, dtype=self.wide)


def sum_of_groups(d_kernels: Array, dtype: np.dtype) -> Array:
    """Finishes what `Products.d_kernel_of_groups` gives."""
    return cast(jnp.sum(d_kernels, tuple(range(d_kernels.ndim - 2))), dtype)


def projected(x: Array, a: Array, precision: PrecisionLike, dtype: np.dtype | None) -> Array:
    """Returns `x @ a` in `dtype`, as if `a` were cast to it. Its gradient is not rounded."""
    a = rounded_to(a, dtype)
    wide = working_dtype(x.dtype, a.dtype)
    product = jnp.tensordot(cast(x, wide), cast(a, wide), 1, precision=precision)
    return cast(product, x.dtype if dtype is not None or x.dtype == a.dtype else wide)


def _keeps_bfloat16(precision: PrecisionLike) -> bool:
    asked = setting("jax_default_matmul_precision") if precision is None else precision
    both = asked if isinstance(asked, tuple) else (asked,)
    return all(p in _BFLOAT16_PRECISIONS for p in both)
