"""`LinearCrossEntropy`, less what differs between NNX and Linen."""

import functools
import sys
from collections.abc import Sequence
from types import FrameType
from typing import Any, Literal, overload

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax
from jax.typing import DTypeLike

from jaxops._base.arrays import cast, rounded_to, with_rank, working_dtype
from jaxops._base.checks import as_dtype, as_mask, as_real
from jaxops._base.types import Function, Input, Tree
from jaxops._flax.shared import LOGIT_OPTIONS, fields
from jaxops._heads.options import LowRank, is_quantised
from jaxops._losses.cross_entropy import TokenStats, cross_entropy
from jaxops._losses.linear_cross_entropy import linear_cross_entropy
from jaxops._losses.linear_log_probs import linear_log_probs
from jaxops._losses.targets import Reduction
from jaxops._math.logits import capped

ENGINE_OPTIONS = ("transposed", "precision", "axis_name", "optimize", "chunk_size")


def lecun_normal(key: Array, shape: Sequence[int], dtype: Any = None) -> Array:
    """Initialises as Flax does by default, under a name that `pickle` can find."""
    return jax.nn.initializers.lecun_normal()(key, shape, dtype)


def kernel_recipe(initializer: Any, hidden: int, classes: int, transposed: bool) -> tuple[Any, Any]:
    """Returns the initializer and the shape. The default's fan-in is `hidden` in both layouts."""
    if not transposed:
        return initializer, (hidden, classes)
    if initializer is lecun_normal:
        initializer = jax.nn.initializers.lecun_normal(in_axis=-1, out_axis=-2)
    return initializer, (classes, hidden)


def _dense(
    x: Array,
    kernel: Array,
    low_rank: LowRank | None,
    *,
    bias: Array | None,
    dtype: DTypeLike | None,
    transposed: bool,
    precision: lax.PrecisionLike,
    **_: object,
) -> Array:
    """Returns `x @ kernel + bias` as Flax's dense layers do, with the adapter's product."""

    def in_dtype(arrays: Tree) -> Tree:
        return jax.tree.map(lambda a: cast(a, dtype or a.dtype), arrays)

    (x, bias, low_rank), axes = in_dtype((x, bias, low_rank)), ((x.ndim - 1,), (int(transposed),))
    if is_quantised(kernel):  # Only the function that the quantiser intercepts takes it.
        logits = lax.dot_general(x, kernel, (axes, ((), ())), precision)
    else:
        logits = jnp.tensordot(x, in_dtype(kernel), axes, precision=precision)
    if low_rank is not None:
        product: Function = functools.partial(jnp.tensordot, axes=1, precision=precision)
        logits += functools.reduce(product, low_rank, x)
    return logits if bias is None else logits + with_rank(bias, logits.ndim)


def _check_not_inside_lora(caller: FrameType) -> None:
    """Flax's wrapper leaves no mark on the module that it wraps, so only the caller can tell."""
    if caller.f_code is nnx.LoRA.__call__.__code__:
        raise TypeError(
            "nnx.LoRA would add its logits to this module's loss. Leave out `base_module`, and "
            "call the head with `low_rank=(lora.lora_a[...], lora.lora_b[...])`."
        )


class Methods:
    """The methods of `LinearCrossEntropy` that NNX and Linen share."""

    def _operands(self, x: Input) -> Sequence[Any]:
        """Returns `x`, the kernel and the bias, after `promote_dtype` if there is one."""
        raise NotImplementedError

    def _head(self: Any, x: Input) -> tuple[Any, Any, dict[str, Any]]:
        """Returns `x`, the kernel, and the keywords that every fused head takes."""
        x, kernel, bias = self._operands(as_real("x", x))
        dtype = as_dtype("dtype", self.dtype) if self.promote_dtype is None else None
        bias = None if bias is None else rounded_to(bias, dtype)  # As Flax's dense layers do.
        return x, kernel, fields(self, ENGINE_OPTIONS) | {"bias": bias, "dtype": dtype}

    @overload
    def __call__(
        self,
        x: Input,
        labels: Input,
        sample_weights: Input | None = None,
        *,
        reduction: Reduction | None = None,
        low_rank: LowRank | None = None,
        return_stats: Literal[False] = False,
    ) -> Array: ...
    @overload
    def __call__(
        self,
        x: Input,
        labels: Input,
        sample_weights: Input | None = None,
        *,
        reduction: Reduction | None = None,
        low_rank: LowRank | None = None,
        return_stats: bool,
    ) -> tuple[Array, TokenStats] | Any: ...
    def __call__(
        self,
        x: Input,
        labels: Input,
        sample_weights: Input | None = None,
        *,
        reduction: Reduction | None = None,
        low_rank: LowRank | None = None,
        return_stats: bool = False,
    ) -> Array | tuple[Array, TokenStats]:
        _check_not_inside_lora(sys._getframe(1))
        x, kernel, options = self._head(x)
        options |= fields(self, LOGIT_OPTIONS)
        options |= {} if reduction is None else {"reduction": reduction}
        if is_quantised(kernel) and not return_stats and options["axis_name"] is None:
            logits = _dense(x, kernel, low_rank, **options)
            of_loss = {name: options[name] for name in LOGIT_OPTIONS}
            return cross_entropy(logits, labels, sample_weights=sample_weights, **of_loss)
        return linear_cross_entropy(
            x,
            kernel,
            labels,
            sample_weights=sample_weights,
            low_rank=low_rank,
            return_stats=return_stats,
            **options,
        )

    @overload
    def log_probs(
        self,
        x: Input,
        labels: Input,
        *,
        temperature: Input = 1.0,
        low_rank: LowRank | None = None,
        return_stats: Literal[False] = False,
    ) -> Array: ...
    @overload
    def log_probs(
        self,
        x: Input,
        labels: Input,
        *,
        temperature: Input = 1.0,
        low_rank: LowRank | None = None,
        return_stats: bool,
    ) -> tuple[Array, TokenStats] | Any: ...
    def log_probs(
        self,
        x: Input,
        labels: Input,
        *,
        temperature: Input = 1.0,
        low_rank: LowRank | None = None,
        return_stats: bool = False,
    ) -> Array | tuple[Array, TokenStats]:
        """Returns each label's log-probability, from `jaxops.linear_log_probs`."""
        x, kernel, options = self._head(x)
        options |= fields(self, ("ignore_index", "softcap", "where"))
        return linear_log_probs(
            x,
            kernel,
            labels,
            temperature=temperature,
            low_rank=low_rank,
            return_stats=return_stats,
            **options,
        )

    def logits(self: Any, x: Input, *, low_rank: LowRank | None = None) -> Array:
        """Returns `x @ kernel + bias`, under `softcap`, and `-inf` where `where` is False."""
        x, kernel, options = self._head(x)
        logits = _dense(x, kernel, low_rank, **options)
        if self.softcap is not None:
            wide = working_dtype(logits.dtype)
            logits = cast(
                capped(cast(logits, wide), cast(as_real("softcap", self.softcap), wide)),
                logits.dtype,
            )
        if self.where is None:
            return logits
        return jnp.where(
            with_rank(jnp.asarray(as_mask("where", self.where)), logits.ndim), logits, -jnp.inf
        )
