"""Flax Linen modules, thin over the functions of `jaxops`, whose arguments are their fields."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from flax import linen
from flax.linen.dtypes import promote_dtype as flax_promote_dtype
from flax.typing import Dtype, Initializer, PrecisionLike
from jax import Array

from jaxops._activations.piecewise import hard_sigmoid
from jaxops._activations.rectifiers import DEFAULT_SLOPE, choose_slope, leaky_relu
from jaxops._activations.smooth import softplus
from jaxops._base.checks import as_array, concrete, shape_of
from jaxops._base.elementwise import Keep
from jaxops._base.settings import is_plain
from jaxops._base.types import Function, Input
from jaxops._dropout import dropout
from jaxops._flax import head, norms, settings, shared
from jaxops._flax.stand_ins import StandIn, attend_like, look_up_like_flax, with_signature_of
from jaxops._heads.options import Optimize
from jaxops._losses.binary import binary_cross_entropy_with_logits
from jaxops._losses.cross_entropy import cross_entropy
from jaxops._losses.nll import nll_loss
from jaxops._losses.targets import Reduction
from jaxops._math.random import Generator
from jaxops._stochastic import alpha_dropout, check_rrelu

__all__ = [
    "AlphaDropout",
    "BinaryCrossEntropyLoss",
    "CrossEntropyLoss",
    "Dropout",
    "Embed",
    "GroupNorm",
    "HardSigmoid",
    "LayerNorm",
    "LeakyReLU",
    "LinearCrossEntropy",
    "MultiHeadAttention",
    "MultiHeadDotProductAttention",
    "NLLLoss",
    "PReLU",
    "RMSNorm",
    "RReLU",
    "SelfAttention",
    "Softplus",
    "dot_product_attention",
]


class _WithSettings(linen.Module):
    """Keeps fields that are arrays on the host, where `linen.jit` can compare them."""

    def __post_init__(self) -> None:
        self._move_settings()
        super().__post_init__()

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Restores a pickle, with defaults for the options that are newer than it."""
        vars(self).update({f.name: f.default for f in dataclasses.fields(self)}, **state)
        self._move_settings()

    @linen.nowrap
    def _move_settings(self) -> None:
        for name in shared.SETTINGS:
            value = vars(self).get(name)
            if isinstance(value, Array | np.ndarray) and (known := concrete(value)) is not None:
                vars(self)[name] = known[()]


class Softplus(_WithSettings):
    """Applies `jaxops.softplus`. With `learnable=True`, `beta` is a parameter of `param_dtype`."""

    beta: Input = 1.0
    threshold: Input = 20.0
    learnable: bool = False
    param_dtype: Dtype = jnp.float32
    keep: Keep = "input"

    def __post_init__(self) -> None:
        settings.check_softplus(self.beta, self.threshold, self.keep)
        super().__post_init__()

    @linen.compact
    def __call__(self, x: Input) -> Array:
        beta = self.beta
        if self.learnable:
            beta = self.param("beta", lambda _: jnp.asarray(self.beta, self.param_dtype))
        return softplus(x, beta, self.threshold, keep=self.keep)


class LeakyReLU(_WithSettings):
    """Applies `jaxops.leaky_relu`."""

    alpha: Input = DEFAULT_SLOPE
    negative_slope: Input | None = None

    def __post_init__(self) -> None:
        settings.check_leaky_relu(self._slope())
        super().__post_init__()

    @linen.nowrap
    def _slope(self) -> Input:
        # After `pickle` the default is another object, and would count as given.
        is_default = type(self.alpha) is float and self.alpha == DEFAULT_SLOPE
        return choose_slope(DEFAULT_SLOPE if is_default else self.alpha, self.negative_slope)

    def __call__(self, x: Input) -> Array:
        return leaky_relu(x, self._slope())


class HardSigmoid(_WithSettings):
    """Applies `jaxops.hard_sigmoid`, with ONNX's defaults; `alpha=1/6` gives that of `jax.nn`."""

    alpha: Input = 0.2
    beta: Input = 0.5

    def __post_init__(self) -> None:
        settings.check_hard_sigmoid(self.alpha, self.beta)
        super().__post_init__()

    def __call__(self, x: Input) -> Array:
        return hard_sigmoid(x, self.alpha, self.beta)


class PReLU(linen.PReLU, StandIn):
    """Replaces `flax.linen.PReLU`, with its fields and its parameter `negative_slope`.

    `num_features=n` gives one slope per channel of the last axis.
    """

    num_features: int | None = None

    @linen.compact
    def __call__(self, inputs: Input) -> Array:
        if is_plain() and self.num_features is None:
            return super().__call__(inputs)
        initial = (self.negative_slope_init, self.num_features, self.param_dtype)
        slopes = self.param("negative_slope", lambda _: shared.initial_slopes(*initial))
        shared.check_features(inputs, self.num_features)
        return leaky_relu(inputs, slopes)


def _mode_and_keys(
    module: Any, deterministic: Input | None, rng: Array | None
) -> tuple[Any, shared.KeySource]:
    mode = linen.merge_param("deterministic", module.deterministic, deterministic)
    return mode, lambda: module.make_rng(module.rng_collection) if rng is None else rng


class _Dropping(linen.Dropout):
    generator: Generator = "jax"
    _function: ClassVar[Function]

    def __post_init__(self) -> None:
        settings.check_dropout(self)
        super().__post_init__()

    def __call__(
        self,
        inputs: Input,
        deterministic: Input | None = None,
        rng: Array | None = None,
        *,
        rate: Input | None = None,
    ) -> Array:
        if isinstance(self, Dropout) and shared.drops_as_flax(self, deterministic, rate):
            return super().__call__(inputs, deterministic, rng)  # type: ignore[arg-type]
        mode, next_key = _mode_and_keys(self, deterministic, rng)
        return shared.drop(self._function, self, inputs, rate, mode, next_key)


# Linen derives a module's keys from its class name, so this name is what keeps Flax's masks.
class Dropout(_Dropping, StandIn):
    """Replaces `flax.linen.Dropout`: the same fields, keys and masks.

    A call also takes `rate=`, for schedules. `generator` is that of `jaxops.dropout`.
    """

    _function = staticmethod(dropout)


class AlphaDropout(_Dropping):
    """Applies `jaxops.alpha_dropout`, with the fields, keys and modes of `Dropout`."""

    _function = staticmethod(alpha_dropout)


class RReLU(_WithSettings):
    """Applies `jaxops.rrelu`, with the keys and modes of `Dropout`."""

    lower: Input = 1 / 8
    upper: Input = 1 / 3
    deterministic: bool | None = None
    rng_collection: str = "dropout"

    def __post_init__(self) -> None:
        check_rrelu(0.0, self.lower, self.upper)
        super().__post_init__()

    def __call__(
        self, inputs: Input, deterministic: Input | None = None, rng: Array | None = None
    ) -> Array:
        return shared.randomize_slopes(self, inputs, *_mode_and_keys(self, deterministic, rng))


def _norm_parameter(module: Any, name: str, x: Any) -> Array | None:
    if not getattr(module, f"use_{name}"):
        return None
    initializer, shape = getattr(module, f"{name}_init"), norms.feature_shape(module, x)
    if initializer is norms.neutral_scale:
        initializer = functools.partial(initializer, offset=module.scale_offset)
    return module.param(name, initializer, shape, module.param_dtype)


class RMSNorm(linen.RMSNorm, StandIn):
    """Replaces `flax.linen.RMSNorm`: the same fields, parameters and dtypes, on `jaxops.rms_norm`.

    `scale_offset` is added to the scale. Gemma's is 1. By default their sum starts at 1.
    """

    scale_init: Initializer = norms.neutral_scale
    scale_offset: float = 0.0

    @linen.compact
    def __call__(self, x: Input, *, mask: Array | None = None) -> Array:
        if is_plain() and not self.scale_offset:
            return super().__call__(x, mask=mask)
        x = as_array("x", x)
        return norms.rms_norm(self, x, _norm_parameter(self, "scale", x), mask)


class LayerNorm(linen.LayerNorm, StandIn):
    """Replaces `flax.linen.LayerNorm`: the same fields, parameters and dtypes."""

    @linen.compact
    def __call__(self, x: Input, *, mask: Array | None = None) -> Array:
        if is_plain():
            return super().__call__(x, mask=mask)
        x = as_array("x", x)
        scale, bias = (_norm_parameter(self, name, x) for name in ("scale", "bias"))
        return norms.layer_norm(self, x, scale, bias, mask)


class GroupNorm(linen.GroupNorm, StandIn):
    """Replaces `flax.linen.GroupNorm`: the same fields, parameters and dtypes."""

    @linen.compact
    def __call__(self, x: Input, *, mask: Array | None = None) -> Array:
        if is_plain():
            return super().__call__(x, mask=mask)
        x = as_array("x", x)
        groups: Any
        groups, size, channels = self.num_groups, self.group_size, shape_of(x)[-1]
        if (groups is None) == (size is None):
            raise ValueError("Give `num_groups`, or `group_size` with num_groups=None.")
        if size is not None:
            if size < 1 or channels % size:
                raise ValueError(f"`group_size` must divide the {channels} channels, got {size}.")
            groups = channels // size
        scale, bias = (_norm_parameter(self, name, x) for name in ("scale", "bias"))
        return norms.group_norm(self, x, scale, bias, mask, groups)


@with_signature_of(linen.dot_product_attention)
def dot_product_attention(*args: object, **kwargs: object) -> Array:
    """Replaces `flax.linen.dot_product_attention`: the same arguments, results and masks."""

    def promote(given: Mapping[str, Any]) -> Sequence[Array]:
        return flax_promote_dtype(
            given["query"], given["key"], given["value"], dtype=given["dtype"]
        )

    return attend_like(linen.dot_product_attention, promote, *args, **kwargs)


class MultiHeadDotProductAttention(linen.MultiHeadDotProductAttention, StandIn):
    """Replaces Flax's class of this name, with our attention as the default `attention_fn`."""

    attention_fn: Callable[..., Array] = dot_product_attention


class MultiHeadAttention(linen.MultiHeadAttention, StandIn):
    """Replaces `flax.linen.MultiHeadAttention`, with our attention as the default `attention_fn`.

    `MultiHeadDotProductAttention` and `SelfAttention` are replaced in the same way.
    """

    attention_fn: Callable[..., Array] = dot_product_attention


class SelfAttention(linen.SelfAttention, StandIn):
    """Replaces Flax's class of this name, with our attention as the default `attention_fn`."""

    attention_fn: Callable[..., Array] = dot_product_attention


class Embed(linen.Embed, StandIn):
    """Replaces `flax.linen.Embed`. Its gradient is summed as that of `jaxops.embed` is."""

    def __call__(self, inputs: Array) -> Array:
        table, dtype = self.embedding, self.dtype
        if self.promote_dtype is not flax_promote_dtype:
            (table,), dtype = self.promote_dtype(table, dtype=dtype, inexact=False), None
        rows = look_up_like_flax(table, inputs, dtype)
        return super().__call__(inputs) if rows is None else rows


class _Loss(_WithSettings):
    _: dataclasses.KW_ONLY
    reduction: Reduction = "mean"
    ignore_index: Input | None = None

    def __post_init__(self) -> None:
        settings.check_loss(self)
        super().__post_init__()


class _LossOnClasses(_Loss):
    _: dataclasses.KW_ONLY
    class_weights: Input | None = None


class _LossOnLogits(_LossOnClasses):
    _: dataclasses.KW_ONLY
    label_smoothing: Input = 0.0
    z_loss: Input = 0.0
    softcap: Input | None = None
    where: Input | None = None


class NLLLoss(_LossOnClasses):
    """Applies `jaxops.nll_loss`. Call it with `(x, labels, sample_weights=None)`."""

    _: dataclasses.KW_ONLY
    log_probs: bool = False
    axis: int = -1

    def __call__(self, x: Input, labels: Input, sample_weights: Input | None = None) -> Array:
        options = shared.fields(self, shared.NLL_OPTIONS)
        return nll_loss(x, labels, sample_weights=sample_weights, **options)


class CrossEntropyLoss(_LossOnLogits):
    """Applies `jaxops.cross_entropy`. Call it with `(logits, labels, sample_weights=None)`."""

    _: dataclasses.KW_ONLY
    focal_gamma: Input = 0.0
    axis: int = -1

    def __call__(self, logits: Input, labels: Input, sample_weights: Input | None = None) -> Array:
        options = shared.fields(self, shared.CROSS_ENTROPY_OPTIONS)
        return cross_entropy(logits, labels, sample_weights=sample_weights, **options)


class BinaryCrossEntropyLoss(_Loss):
    """Applies `jaxops.binary_cross_entropy_with_logits`.

    Call it with `(logits, labels, sample_weights=None)`.
    """

    _: dataclasses.KW_ONLY
    pos_weight: Input | None = None
    label_smoothing: Input = 0.0
    focal_gamma: Input = 0.0

    def __call__(self, logits: Input, labels: Input, sample_weights: Input | None = None) -> Array:
        options = shared.fields(self, shared.BINARY_OPTIONS)
        return binary_cross_entropy_with_logits(
            logits, labels, sample_weights=sample_weights, **options
        )


class LinearCrossEntropy(head.Methods, _LossOnLogits):
    """A language model's head: the `kernel` and `bias` of `linen.Dense`, with the fused loss.

    Call it with `(x, labels, sample_weights=None)` for `jaxops.linear_cross_entropy`; a call may
    also give `reduction` and `return_stats`. `log_probs(x, labels)` scores labels, and `logits(x)`
    serves inference. With `transposed=True` the kernel is `[vocabulary, hidden]`.
    """

    features: int
    use_bias: bool = True
    dtype: Dtype | None = None
    param_dtype: Dtype = jnp.float32
    precision: PrecisionLike = None
    kernel_init: Initializer = head.lecun_normal
    bias_init: Initializer = linen.initializers.zeros_init()
    chunk_size: int | None = None
    transposed: bool = False
    axis_name: Hashable | None = None
    optimize: Optimize = None
    promote_dtype: Function | None = None

    @linen.compact
    def _operands(self, x: Input) -> Sequence[Any]:
        recipe = head.kernel_recipe(
            self.kernel_init, shape_of(x)[-1], self.features, self.transposed
        )
        kernel, bias = self.param("kernel", *recipe, self.param_dtype), None
        if self.use_bias:
            bias = self.param("bias", self.bias_init, (self.features,), self.param_dtype)
        if self.promote_dtype is None:
            return x, kernel, bias
        return self.promote_dtype(x, kernel, bias, dtype=self.dtype)

    # Linen wraps only the methods that it finds in a module's own class.
    __call__, log_probs, logits = head.Methods.__call__, head.Methods.log_probs, head.Methods.logits
