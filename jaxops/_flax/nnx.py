"""Flax NNX modules, thin over the functions of `jaxops`, whose arguments they take."""

from collections.abc import Hashable, Mapping, Sequence
from functools import partial
from types import MappingProxyType
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import nnx
from flax.nnx.nn.dtypes import promote_dtype as flax_promote_dtype
from flax.typing import Dtype, Initializer, PrecisionLike
from jax import Array, reshard
from jax.sharding import NamedSharding, PartitionSpec

from jaxops._activations.piecewise import hard_sigmoid
from jaxops._activations.rectifiers import DEFAULT_SLOPE, choose_slope, leaky_relu
from jaxops._activations.smooth import softplus
from jaxops._base.checks import as_array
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
from jaxops._norms import check_offset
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
    "NLLLoss",
    "PReLU",
    "RMSNorm",
    "RReLU",
    "Softplus",
    "dot_product_attention",
]

_Streams = nnx.Rngs | nnx.RngStream | None
_NO_METADATA: Mapping[str, Any] = MappingProxyType({})


def _setting(value: Any) -> Any:
    """Makes an array a variable. NNX would hash it, or lose it in some transformations."""
    is_array = isinstance(value, np.ndarray | Array)
    return nnx.Variable(value, tag="jaxops.setting") if is_array else value


class _WithSettings(nnx.Module):
    def __setstate__(self, state: dict[str, Any]) -> None:
        """Restores a pickle. Up to 0.3.0, one holds bare arrays."""
        wrapped = {name: _setting(state[name]) for name in state if name in shared.SETTINGS}
        vars(self).update(state | wrapped)


class Softplus(_WithSettings):
    """Applies `jaxops.softplus`. With `learnable=True`, `beta` is a parameter of `param_dtype`.

    A setting of any module that is given as an `nnx.Param` stays that variable, and trains.
    """

    keep: Keep = "input"  # For pickles from before this option.

    def __init__(
        self,
        beta: Input = 1.0,
        threshold: Input = 20.0,
        *,
        keep: Keep = "input",
        learnable: bool = False,
        param_dtype: Dtype = jnp.float32,
    ) -> None:
        checked, _ = settings.check_softplus(beta, threshold, keep)
        if learnable and not isinstance(beta, nnx.Param):
            beta = nnx.Param(jnp.asarray(checked, param_dtype))
        self.beta = _setting(beta)
        self.threshold = _setting(threshold)
        self.keep, self.learnable = keep, learnable

    def __call__(self, x: Input) -> Array:
        return softplus(x, self.beta, self.threshold, keep=self.keep)


class LeakyReLU(_WithSettings):
    """Applies `jaxops.leaky_relu`."""

    def __init__(
        self, alpha: Input = DEFAULT_SLOPE, *, negative_slope: Input | None = None
    ) -> None:
        self.alpha = _setting(choose_slope(alpha, negative_slope))
        settings.check_leaky_relu(self.alpha)

    def __call__(self, x: Input) -> Array:
        return leaky_relu(x, self.alpha)


class HardSigmoid(_WithSettings):
    """Applies `jaxops.hard_sigmoid`, with ONNX's defaults; `alpha=1/6` gives that of `jax.nn`."""

    def __init__(self, alpha: Input = 0.2, beta: Input = 0.5) -> None:
        settings.check_hard_sigmoid(alpha, beta)
        self.alpha, self.beta = _setting(alpha), _setting(beta)

    def __call__(self, x: Input) -> Array:
        return hard_sigmoid(x, self.alpha, self.beta)


class PReLU(nnx.PReLU, StandIn):
    """Replaces `flax.nnx.PReLU`, with its arguments and its parameter `negative_slope`.

    `num_features=n` gives one slope per channel of the last axis.
    """

    num_features: int | None = None

    def __init__(
        self,
        negative_slope_init: float = 0.01,
        *args: Any,
        num_features: int | None = None,
        **kwargs: Any,
    ) -> None:
        slopes: Any = shared.initial_slopes(negative_slope_init, num_features, float)
        super().__init__(slopes, *args, **kwargs)
        self.num_features = num_features

    def __call__(self, inputs: Input) -> Array:
        if is_plain() and self.num_features is None:
            return super().__call__(inputs)
        slopes = self.negative_slope[...]
        if self.dtype is not None:
            inputs, slopes = self.promote_dtype((inputs, slopes), dtype=self.dtype)
        shared.check_features(inputs, self.num_features)
        return leaky_relu(inputs, slopes)


class _Stochastic(nnx.Dropout):
    """Inherits the stream and the mode switches, whose workings differ between Flax versions."""

    def _mode_and_keys(
        self, deterministic: Input | None, rngs: Any
    ) -> tuple[Any, shared.KeySource]:
        name = type(self).__name__
        deterministic = self.deterministic if deterministic is None else deterministic
        if deterministic is None:
            raise ValueError(f"{name} needs `deterministic`. Pass it, or call train() or eval().")

        def next_key() -> Any:
            source = self.rngs if rngs is None else rngs
            if source is None:
                raise ValueError(
                    f"`deterministic` is False, but {name} has no `rngs`. Pass nnx.Rngs to its "
                    "constructor or to this call."
                )
            if isinstance(source, nnx.Rngs):
                source = source[self.rng_collection]
            return source() if isinstance(source, nnx.RngStream) else source

        return deterministic, next_key


class _Dropping(_Stochastic):
    _function: Function

    def __init__(
        self,
        rate: float,
        *,
        broadcast_dims: Sequence[int] = (),
        deterministic: bool = False,
        rng_collection: str = "dropout",
        rngs: _Streams = None,
        generator: Generator = "jax",
    ) -> None:
        super().__init__(
            rate,
            broadcast_dims=broadcast_dims,
            deterministic=deterministic,
            rng_collection=rng_collection,
            rngs=rngs,
        )
        self.generator = generator
        settings.check_dropout(self)

    def __call__(
        self,
        inputs: Input,
        *,
        deterministic: Input | None = None,
        rngs: _Streams | Array = None,
        rate: Input | None = None,
    ) -> Array:
        if isinstance(self, Dropout) and shared.drops_as_flax(self, deterministic, rate):
            return super().__call__(
                inputs, **shared.without_none(deterministic=deterministic, rngs=rngs)
            )
        mode, next_key = self._mode_and_keys(deterministic, rngs)
        return shared.drop(self._function, self, inputs, rate, mode, next_key)


class Dropout(_Dropping, StandIn):
    """Replaces `flax.nnx.Dropout`: the same arguments, modes, keys and masks.

    A call also takes `rate=`, for schedules. `generator` is that of `jaxops.dropout`.
    """

    _function = staticmethod(dropout)


class AlphaDropout(_Dropping):
    """Applies `jaxops.alpha_dropout`, with the arguments, keys and modes of `Dropout`."""

    _function = staticmethod(alpha_dropout)


class RReLU(_Stochastic, _WithSettings):
    """Applies `jaxops.rrelu`, with the keys and modes of `Dropout`."""

    def __init__(
        self,
        lower: Input = 1 / 8,
        upper: Input = 1 / 3,
        *,
        deterministic: bool = False,
        rng_collection: str = "dropout",
        rngs: _Streams = None,
    ) -> None:
        super().__init__(0.0, deterministic=deterministic, rng_collection=rng_collection, rngs=rngs)
        check_rrelu(0.0, lower, upper)
        self.lower, self.upper = _setting(lower), _setting(upper)

    def __call__(
        self, inputs: Input, *, deterministic: Input | None = None, rngs: _Streams | Array = None
    ) -> Array:
        return shared.randomize_slopes(self, inputs, *self._mode_and_keys(deterministic, rngs))


def _value(parameter: Any) -> Array | None:
    return None if parameter is None else parameter[...]


def _norm_operands(module: Any, x: Input, *parameters: Any) -> tuple[Any, ...]:
    operands = (as_array("x", x), *map(_value, parameters))
    if module.promote_dtype is flax_promote_dtype and module.dtype is None:
        return operands  # It would only widen them.
    return module.promote_dtype(operands, dtype=module.dtype)


class RMSNorm(nnx.RMSNorm, StandIn):
    """Replaces `flax.nnx.RMSNorm`: the same arguments, parameters and dtypes, on `jaxops.rms_norm`.

    `scale_offset` is added to the scale. Gemma's is 1. By default their sum starts at 1.
    """

    def __init__(self, num_features: int, *, scale_offset: Input = 0.0, **kwargs: Any) -> None:
        if (offset := check_offset(scale_offset)) is not None:
            kwargs.setdefault("scale_init", partial(norms.neutral_scale, offset=offset))
        super().__init__(num_features, **kwargs)
        self.scale_offset = scale_offset

    def __call__(self, x: Input, mask: Array | None = None) -> Array:
        if is_plain() and check_offset(self.scale_offset) is None:
            return super().__call__(x, **shared.without_none(mask=mask))
        x, scale = _norm_operands(self, x, self.scale)
        return norms.rms_norm(self, x, scale, mask)


class LayerNorm(nnx.LayerNorm, StandIn):
    """Replaces `flax.nnx.LayerNorm`: the same arguments, parameters and dtypes."""

    def __call__(self, x: Input, *, mask: Array | None = None) -> Array:
        if is_plain():
            return super().__call__(x, **shared.without_none(mask=mask))
        x, scale, bias = _norm_operands(self, x, self.scale, self.bias)
        return norms.layer_norm(self, x, scale, bias, mask)


class GroupNorm(nnx.GroupNorm, StandIn):
    """Replaces `flax.nnx.GroupNorm`: the same arguments, parameters and dtypes."""

    def __call__(self, x: Input, *, mask: Array | None = None) -> Array:
        if is_plain() and self.reduction_axes is None:  # With others, Flax's mixes up its groups.
            return super().__call__(x, **shared.without_none(mask=mask))
        x, scale, bias = _norm_operands(self, x, self.scale, self.bias)
        return norms.group_norm(self, x, scale, bias, mask, self.num_groups)


@with_signature_of(nnx.dot_product_attention)
def dot_product_attention(*args: object, **kwargs: object) -> Array:
    """Replaces `flax.nnx.dot_product_attention`: the same arguments, results and masks."""

    def promote(given: Mapping[str, Any]) -> Sequence[Array]:
        return given["promote_dtype"](
            (given["query"], given["key"], given["value"]), dtype=given["dtype"]
        )

    return attend_like(nnx.dot_product_attention, promote, *args, **kwargs)


class MultiHeadAttention(nnx.MultiHeadAttention, StandIn):
    """Replaces `flax.nnx.MultiHeadAttention`, with our attention as the default `attention_fn`."""

    @with_signature_of(nnx.MultiHeadAttention.__init__)
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        kwargs.setdefault("attention_fn", dot_product_attention)
        super().__init__(*args, **kwargs)

    @with_signature_of(nnx.MultiHeadAttention.__call__)
    def __call__(self, *args: Any, decode: bool | None = None, **kwargs: Any) -> Array:
        if self.decode if decode is None else decode:
            # The cache's mask is causal already. Flax 0.12.8 would hide all keys but the first.
            kwargs.pop("is_causal", None)
        return super().__call__(*args, decode=decode, **kwargs)


class Embed(nnx.Embed, StandIn):
    """Replaces `flax.nnx.Embed`. Its gradient is summed as that of `jaxops.embed` is."""

    def __call__(
        self, inputs: Array, out_sharding: NamedSharding | PartitionSpec | None = None
    ) -> Array:
        table, dtype = self.embedding[...], self.dtype
        if self.promote_dtype is not flax_promote_dtype:
            (table,), dtype = self.promote_dtype((table,), dtype=dtype, inexact=False), None
        if (rows := look_up_like_flax(table, inputs, dtype)) is None:
            return super().__call__(inputs, **shared.without_none(out_sharding=out_sharding))
        return rows if out_sharding is None else reshard(rows, out_sharding)


class _Loss(_WithSettings):
    def _store(self, names: tuple[str, ...], arguments: dict[str, Any]) -> None:
        for name in names:
            setattr(self, name, _setting(arguments[name]))
        settings.check_loss(self)


class NLLLoss(_Loss):
    """Applies `jaxops.nll_loss`. Call it with `(x, labels, sample_weights=None)`."""

    def __init__(
        self,
        *,
        log_probs: bool = False,
        reduction: Reduction = "mean",
        ignore_index: Input | None = None,
        class_weights: Input | None = None,
        axis: int = -1,
    ) -> None:
        self._store(shared.NLL_OPTIONS, locals())

    def __call__(self, x: Input, labels: Input, sample_weights: Input | None = None) -> Array:
        options = shared.fields(self, shared.NLL_OPTIONS)
        return nll_loss(x, labels, sample_weights=sample_weights, **options)


class CrossEntropyLoss(_Loss):
    """Applies `jaxops.cross_entropy`. Call it with `(logits, labels, sample_weights=None)`."""

    where, focal_gamma = None, 0.0  # For pickles from before these options.

    def __init__(
        self,
        *,
        reduction: Reduction = "mean",
        ignore_index: Input | None = None,
        class_weights: Input | None = None,
        label_smoothing: Input = 0.0,
        z_loss: Input = 0.0,
        softcap: Input | None = None,
        where: Input | None = None,
        focal_gamma: Input = 0.0,
        axis: int = -1,
    ) -> None:
        self._store(shared.CROSS_ENTROPY_OPTIONS, locals())

    def __call__(self, logits: Input, labels: Input, sample_weights: Input | None = None) -> Array:
        options = shared.fields(self, shared.CROSS_ENTROPY_OPTIONS)
        return cross_entropy(logits, labels, sample_weights=sample_weights, **options)


class BinaryCrossEntropyLoss(_Loss):
    """Applies `jaxops.binary_cross_entropy_with_logits`.

    Call it with `(logits, labels, sample_weights=None)`.
    """

    def __init__(
        self,
        *,
        reduction: Reduction = "mean",
        pos_weight: Input | None = None,
        ignore_index: Input | None = None,
        label_smoothing: Input = 0.0,
        focal_gamma: Input = 0.0,
    ) -> None:
        self._store(shared.BINARY_OPTIONS, locals())

    def __call__(self, logits: Input, labels: Input, sample_weights: Input | None = None) -> Array:
        options = shared.fields(self, shared.BINARY_OPTIONS)
        return binary_cross_entropy_with_logits(
            logits, labels, sample_weights=sample_weights, **options
        )


class LinearCrossEntropy(head.Methods, _Loss):
    """A language model's head: the `kernel` and `bias` of `nnx.Linear`, with the fused loss.

    Call it with `(x, labels, sample_weights=None)` for `jaxops.linear_cross_entropy`; a call may
    also give `reduction` and `return_stats`. `log_probs(x, labels)` scores labels, and `logits(x)`
    serves inference. With `transposed=True` the kernel is `[vocabulary, hidden]`.
    """

    # For pickles from before these options.
    where = axis_name = optimize = promote_dtype = None
    transposed = False

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        use_bias: bool = True,
        dtype: Dtype | None = None,
        param_dtype: Dtype = jnp.float32,
        precision: PrecisionLike = None,
        kernel_init: Initializer = head.lecun_normal,
        bias_init: Initializer = nnx.initializers.zeros,
        reduction: Reduction = "mean",
        ignore_index: Input | None = None,
        class_weights: Input | None = None,
        label_smoothing: Input = 0.0,
        z_loss: Input = 0.0,
        softcap: Input | None = None,
        where: Input | None = None,
        transposed: bool = False,
        axis_name: Hashable | None = None,
        optimize: Optimize = None,
        chunk_size: int | None = None,
        promote_dtype: Function | None = None,
        kernel_metadata: Mapping[str, Any] = _NO_METADATA,
        bias_metadata: Mapping[str, Any] = _NO_METADATA,
        rngs: nnx.Rngs,
    ) -> None:
        initializer, shape = head.kernel_recipe(kernel_init, in_features, out_features, transposed)
        self.kernel = nnx.Param(initializer(rngs.params(), shape, param_dtype), **kernel_metadata)
        bias = None
        if use_bias:
            bias = nnx.Param(
                bias_init(rngs.params(), (out_features,), param_dtype), **bias_metadata
            )
        self.bias = nnx.data(bias)
        self.in_features, self.out_features = in_features, out_features
        self._store(
            (*shared.LOGIT_OPTIONS, *head.ENGINE_OPTIONS, "dtype", "promote_dtype"), locals()
        )

    def _operands(self: Any, x: Input) -> Sequence[Any]:
        operands = (x, self.kernel[...], _value(self.bias))
        return (
            operands
            if self.promote_dtype is None
            else self.promote_dtype(operands, dtype=self.dtype)
        )
