"""The arguments that all fused heads share, and their checks."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import PrecisionLike
from jax.typing import DTypeLike

from jaxops._base.arrays import cast, working_dtype
from jaxops._base.checks import (
    as_bool,
    as_dtype,
    as_int,
    as_precision,
    as_real,
    check_option,
    check_per_class,
    shape_of,
)
from jaxops._base.settings import is_dot_general_patched
from jaxops._base.sharding import explicit_shards, possible_devices
from jaxops._base.types import Input, Shape
from jaxops._heads.linear import Head, Products
from jaxops._math.denominators import Classes

Optimize = Literal["speed", "memory"] | None
LowRank = tuple[Input, Input]


class Options(NamedTuple):
    """The static arguments of a fused head. The fields with defaults are filled in later."""

    transposed: tuple[bool, ...]  # For each head.
    precision: PrecisionLike
    classes: Classes
    optimize: Optimize
    chunk_size: int | None
    dtype: np.dtype | None
    adapted: bool  # Whether the last head is a low-rank adapter, whose logits join the first's.
    token_shards: Shape | None = None  # For the last axes of the tokens, if an explicit mesh tells.
    hidden_is_whole: bool = False  # Whether such a mesh tells that no kernel is split along it.
    summed: bool = False
    tracks_shards: bool = True  # Whether JAX knows which arrays differ along `axis_name`.
    devices: int | None = None  # None if no mesh tells.
    one_loss_per_token: bool = True
    rounds_float16: bool = False
    padding: int = 0  # The classes of zeros that the kernels end in.

    @property
    def possible_shards(self) -> int:
        return self.devices or possible_devices()

    def with_layout_of(self, heads: Sequence[Head]) -> "Options":
        """Notes what the arrays' types say about an explicit mesh."""
        of_x, *of_kernels = map(explicit_shards, (heads[0].x, *(head.kernel for head in heads)))
        pairs = zip(of_kernels, self.transposed, strict=True)
        is_whole = all(shards is not None and shards[flag] == 1 for shards, flag in pairs)
        return self._replace(token_shards=(of_x or ())[:-1] or None, hidden_is_whole=is_whole)

    def products(self, heads: Sequence[Head]) -> tuple[Products, ...]:
        wide = working_dtype(*(leaf.dtype for leaf in jax.tree.leaves(heads)))
        pairs = zip(heads, self.transposed, strict=True)
        return tuple(
            Products.of(*pair, self.precision, wide, self.dtype, self.rounds_float16)
            for pair in pairs
        )

    @property
    def gathers_by_blocks(self) -> bool:
        """Whether to gather a sharded kernel block by block, as `optimize="memory"` must."""
        is_spread = self.devices not in (None, 1)
        return self.optimize == "memory" and is_spread and not self.hidden_is_whole

    @property
    def outputs(self) -> int:
        """How many arrays of logits the objective gets."""
        return len(self.transposed) - self.adapted

    def output_of(self, head: int) -> int:
        return head % self.outputs

    def joined(self, logits: Sequence[Array]) -> list[Array]:
        """Turns the logits of each head into those of each output."""
        return [logits[0] + logits[-1], *logits[1:-1]] if self.adapted else list(logits)

    def logits_shape(self, heads: Sequence[Head], index: int = 0) -> Shape:
        classes = heads[index].kernel.shape[not self.transposed[index]] - self.padding
        return *heads[index].x.shape[:-1], classes


def check_vector(name: str, array: Array | None, length: int, classes: Classes) -> Array | None:
    """Checks a vector over a kernel's classes. Given all shards' classes, it takes this one's."""
    if classes.axis_name is not None and shape_of(array) == (classes.count(length),):
        return classes.local_part(jnp.asarray(array), length)
    return check_per_class(name, array, length)


def check_memory_options(optimize: Optimize, chunk_size: int | None) -> tuple[Optimize, int | None]:
    if optimize is not None:
        check_option("optimize", optimize, ("speed", "memory"))
    if chunk_size is not None and (chunk_size := as_int("chunk_size", chunk_size)) < 1:
        raise ValueError(f"`chunk_size` must be at least 1, or None, got {chunk_size}.")
    return optimize, chunk_size


def check_heads(
    named: Mapping[str, tuple[Input, Input, Input | None, bool]],
    precision: PrecisionLike = None,
    axis_name: Hashable = None,
    optimize: Optimize = None,
    chunk_size: int | None = None,
    dtype: DTypeLike | None = None,
    low_rank: LowRank | None = None,
) -> tuple[tuple[Head, ...], Options]:
    """Checks each head's `(x, kernel, bias, transposed)`, listed under its arguments' prefix.

    An adapter `(a, b)` becomes one more head, the one whose logits are `a @ b`.
    """
    optimize, chunk_size = check_memory_options(optimize, chunk_size)
    manual = jax.sharding.get_abstract_mesh().manual_axes
    names = axis_name if isinstance(axis_name, tuple) else [axis_name]
    if axis_name is not None and any(name not in manual for name in names):
        raise ValueError(
            f"`axis_name` must be an axis of the enclosing shard_map, which has {manual}, got "
            f"{axis_name!r}. Outside shard_map, leave it out: a sharded kernel works as it is."
        )
    classes, dtype = Classes((-1,), axis_name), as_dtype("dtype", dtype)
    checked = (_check_head(prefix, *head, classes, dtype) for prefix, head in named.items())
    heads, transposed = zip(*checked, strict=True)
    if adapted := low_rank is not None:
        hidden, length = heads[0].kernel.shape[:: -1 if transposed[0] else 1]
        heads = *heads, _check_low_rank(low_rank, hidden, length, dtype)
        transposed = *transposed, False
    chosen = as_precision(precision), classes, optimize, chunk_size, dtype, adapted
    return heads, Options(transposed, *chosen)


def _check_low_rank(low_rank: object, hidden: int, classes: int, dtype: np.dtype | None) -> Head:
    if not isinstance(low_rank, tuple | list) or len(low_rank) != 2:
        raise TypeError(
            f"`low_rank` must be a pair of arrays (a, b) or None, got {type(low_rank).__name__}."
        )
    a, b = (as_real("low_rank", each) for each in low_rank)
    rank = shape_of(a)[-1:]
    if (shape_of(a), shape_of(b)) != ((hidden, *rank), (*rank, classes)):
        raise ValueError(
            f"`low_rank` must hold arrays of shapes ({hidden}, r) and (r, {classes}), whatever "
            f"`transposed` is, got {shape_of(a)} and {shape_of(b)}. Transpose PyTorch's matrices."
        )
    return Head(_as_kernel(a, dtype), _as_kernel(b, dtype), None)


def is_quantised(kernel: object) -> bool:
    """Tells whether a running quantiser has put a container of its own in the kernel's place."""
    is_array = isinstance(kernel, Array | np.ndarray) or hasattr(kernel, "__jax_array__")
    return is_dot_general_patched() and not is_array and hasattr(kernel, "shape")


def _check_head(
    prefix: str,
    x: Input,
    kernel: Input,
    bias: Input | None,
    transposed: bool,
    classes: Classes,
    dtype: np.dtype | None,
) -> tuple[Head, bool]:
    transposed = as_bool(f"{prefix}transposed", transposed)
    if is_quantised(kernel):
        raise TypeError(
            f"`{prefix}kernel` is quantised, and a fused head takes only floats. Leave it out of "
            "the quantiser's rules, or call `jaxops.cross_entropy` on the layer's logits."
        )
    x, kernel = as_real(f"{prefix}x", x), as_real(f"{prefix}kernel", kernel)
    x_shape, kernel_shape = shape_of(x), shape_of(kernel)
    if len(kernel_shape) != 2 or x_shape[-1:] != (kernel_shape[transposed],):
        layout = "[vocabulary, hidden]" if transposed else "[hidden, vocabulary]"
        raise ValueError(
            f"`{prefix}x` must have shape [..., hidden] and `{prefix}kernel` {layout}, got "
            f"{x_shape} and {kernel_shape}. Pass {prefix}transposed=True for an embedding table, "
            "and not for `embedding.T`."
        )
    if bias is not None:
        name = f"{prefix}bias"
        bias = check_vector(name, as_real(name, bias), kernel_shape[not transposed], classes)
    return Head(x if dtype is None else cast(x, dtype), _as_kernel(kernel, dtype), bias), transposed


def _as_kernel(kernel: Array, dtype: np.dtype | None) -> Array:
    """Casts a kernel, unless the products can: they round float32, and widen what is narrower."""
    if dtype is None or kernel.dtype == np.float32 or kernel.dtype.itemsize < dtype.itemsize:
        return kernel
    return cast(kernel, dtype)
