"""One head, `x @ kernel + bias`, and its three matrix products."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.lax import PrecisionLike

from jaxops._base.arrays import cast, resized, rounded_to, widened, working_dtype
from jaxops._base.opaque import Dispatched
from jaxops._base.settings import setting
from jaxops._base.types import Axes, Tree

# In a head below both sizes, rounding the logits' gradient would save little and cost accuracy.
_LEAST_ROUNDED_CLASSES, _LEAST_ROUNDED_HIDDEN = 4096, 512
# Under these precisions, the products of the unfused loss stay in half precision.
_HALF_PRECISIONS = (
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


class LogitGradient(NamedTuple):
    """The logits' gradient in factors: `factor * body`, plus `at_label` at each row's label."""

    body: Array
    factor: Array | None = None
    at_label: Array | None = None

    def scaled(self, rows: Array) -> Array:
        return rows if self.factor is None else self.factor * cast(rows, self.factor.dtype)

    def times(self, scale: Array) -> "LogitGradient":
        return LogitGradient(self.body, self.scaled(scale))


@Dispatched
def product(
    a: Array, b: Array, *, axes: tuple[Axes, Axes], precision: PrecisionLike, dtype: np.dtype
) -> Array:
    """Contracts `axes` of two arrays, and returns the result in `dtype`.

    Half precision is widened first. A platform may multiply it as it is, where that is safe. The
    dtypes are equal, or float16 and a float32 that the platform may round under a scale.
    """
    return cast(lax.dot_general(widened(a), widened(b), (axes, ((), ())), precision), dtype)


def with_bias(z: Array, bias: Array | None) -> Array:
    return z if bias is None else z + cast(bias, z.dtype)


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
    """A head's three matrix products. Operands have the dtype `forward` or `backward`.

    Results have the dtype `wide`. The kernel counts as rounded to `operand`, which is its own dtype
    unless the caller names one.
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
        rounds_float16: bool,
    ) -> "Products":
        dtype, classes = head.kernel.dtype, head.kernel.shape[not transposed]
        dtype = asked if asked is not None and asked.itemsize < dtype.itemsize else dtype
        narrow = head.x.dtype == dtype and dtype.itemsize == 2 and wide == np.float32
        rounds = narrow and (rounds_float16 or dtype == jnp.bfloat16) and _keeps_half(precision)
        hidden = head.x.shape[-1]
        rounds = rounds and isinstance(classes * hidden, int)
        rounds = rounds and (classes >= _LEAST_ROUNDED_CLASSES or hidden >= _LEAST_ROUNDED_HIDDEN)
        forward, backward = (dtype if flag else wide for flag in (narrow, rounds))
        return cls(transposed, precision, wide, dtype, forward, backward)

    @property
    def class_axis(self) -> int:
        """The kernel's axis of classes."""
        return -2 if self.transposed else -1

    def resized(self, head: Head, classes: int) -> Head:
        """Cuts a head, or its gradient, to so many classes, or appends classes of zeros."""
        kernel = jax.tree.map(lambda kernel: resized(kernel, classes, self.class_axis), head.kernel)
        return Head(
            head.x, kernel, jax.tree.map(lambda bias: resized(bias, classes, -1), head.bias)
        )

    def narrowed(self, operand: Array) -> Array:
        """Rounds for a backward product. Float16 has too little range, so `product` must do it."""
        is_left = self.backward == np.float16 and operand.dtype == self.wide
        return operand if is_left else cast(operand, self.backward)

    def logits(self, head: Head) -> Array:
        x, kernel = cast(head.x, self.forward), cast(cast(head.kernel, self.operand), self.forward)
        axes = (x.ndim - 1,), (int(self.transposed),)
        z = product(x, kernel, axes=axes, precision=self.precision, dtype=self.wide)
        return with_bias(z, head.bias)

    def d_x(self, d_logits: Array, kernel: Array, dtype: np.dtype | None = None) -> Array:
        """Returns the gradient of `x`, unrounded unless a `dtype` is given."""
        operands = self.narrowed(d_logits), cast(cast(kernel, self.operand), self.backward)
        axes = (d_logits.ndim - 1,), (int(not self.transposed),)
        result = self.backward if dtype is not None and dtype == self.backward else self.wide
        return product(*operands, axes=axes, precision=self.precision, dtype=result)

    def d_kernel(self, x: Array, d_logits: Array, dtype: np.dtype) -> Array:
        """Returns the kernel's gradient in `dtype`, summed in `wide` and rounded once."""
        result = dtype if dtype == self.backward else self.wide
        operands = self.narrowed(x), self.narrowed(d_logits)
        return cast(_outer_products(*operands, self.transposed, self.precision, result), dtype)

    def d_kernel_of_groups(self, x: Array, d_logits: Array) -> Array:
        """Returns an unrounded gradient for each group of packed tokens, with no communication."""
        if x.ndim > 2:
            return jax.vmap(self.d_kernel_of_groups)(x, d_logits)
        return self.d_kernel(x, d_logits, self.wide)

    def add_d_kernel(self, total: Array, x: Array, d_logits: Array) -> Array:
        operands = self.narrowed(x), self.narrowed(d_logits)
        return add_outer_products(
            total, *operands, transposed=self.transposed, precision=self.precision
        )


def add_corrections(
    labels: Array,
    at_label: Array,
    rank_one: tuple[Array, Array] | None,
    d: Head,
    head: Head,
    products: Products,
) -> Head:
    """Adds to a head's gradients `d` those from two parts of the logits' gradient, unrounded.

    One is `at_label` at each row's label. The other is a number per token times one per class.
    """
    (d_x, d_kernel, d_bias), axis = d, products.class_axis
    labels, x = jnp.maximum(labels[..., 0], 0), cast(head.x, products.wide)
    if d_x is not None:
        rows = jnp.moveaxis(head.kernel, axis, 0).at[labels].get(mode="promise_in_bounds")
        d_x += at_label * cast(widened(cast(rows, products.operand)), products.wide)
    if d_kernel is not None:
        d_kernel = (
            jnp.moveaxis(d_kernel, axis, 0).at[labels].add(at_label * x, mode="promise_in_bounds")
        )
        d_kernel = jnp.moveaxis(d_kernel, 0, axis)
    if d_bias is not None:
        d_bias = d_bias.ravel().at[labels].add(at_label[..., 0]).reshape(d_bias.shape)
    if rank_one is None:
        return Head(d_x, d_kernel, d_bias)
    per_token, per_class = rank_one[0], resized(rank_one[1], head.kernel.shape[axis], -1)
    if d_x is not None:
        d_x += per_token * products.d_x(per_class, head.kernel)
    if d_kernel is not None:
        outer = jnp.outer(per_class, jnp.sum(per_token * x, range(x.ndim - 1)))
        d_kernel += jnp.moveaxis(outer, 0, axis)
    return Head(d_x, d_kernel, None if d_bias is None else d_bias + jnp.sum(per_token) * per_class)


def projected(x: Array, a: Array, precision: PrecisionLike, dtype: np.dtype | None) -> Array:
    """Returns `x @ a` in `dtype`, as if `a` were cast to it. Its gradient is not rounded."""
    a = rounded_to(a, dtype)
    wide = working_dtype(x.dtype, a.dtype)
    product = jnp.tensordot(cast(x, wide), cast(a, wide), 1, precision=precision)
    return cast(product, x.dtype if dtype is not None or x.dtype == a.dtype else wide)


def _keeps_half(precision: PrecisionLike) -> bool:
    asked = setting("jax_default_matmul_precision") if precision is None else precision
    both = asked if isinstance(asked, tuple) else (asked,)
    return all(p in _HALF_PRECISIONS for p in both)
