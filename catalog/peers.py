"""What each operator is raced against: stock JAX, as written and tuned, and PyTorch."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import linen

from catalog import samples, tuned
from catalog.samples import Sample
from catalog.tuned import wide

BASELINES = ("stock", "tuned", "chunked")
RATE = 0.1
GROUPS = 32
ENTROPY_BONUS = 0.01


def _alone(shape, dtype):
    return [Sample(shape, dtype)], []


class Peers(NamedTuple):
    """`torch` takes `torch.nn.functional`. `arguments(shape, dtype)` gives inputs and constants.

    `stock` is what most people write, `tuned` an expert's form, and `chunked` the expert's form
    for little memory. Rows with the same peers are raced together, and share the peers' timings.
    """

    stock: Callable
    torch: Callable | None
    arguments: Callable = _alone
    tuned: Callable | None = None
    chunked: Callable | None = None

    @property
    def baselines(self):
        """The forms in stock JAX that there are, by name."""
        return {name: form for name in BASELINES if (form := getattr(self, name))}


def _with_key(shape, dtype):
    return [Sample(shape, dtype)], [samples.KEY]


def _with_gate(shape, dtype):
    return [Sample(shape, dtype), Sample(shape, dtype, seed=1)], []


def _with_labels(shape, dtype):
    return [Sample(shape, dtype)], [samples.labels(shape[:-1], shape[-1])]


def _with_parameters(count):
    def arguments(shape, dtype):
        return [
            Sample(shape, dtype),
            *(Sample(shape[-1:], dtype, seed=1 + i) for i in range(count)),
        ], []

    return arguments


def _head(shape, dtype):
    """`shape` is tokens, hidden, vocabulary."""
    tokens, hidden, words = shape
    inputs = [Sample((tokens, hidden), dtype), samples.kernel((hidden, words), dtype)]
    return inputs, [samples.labels((tokens,), words)]


def _two_heads(shape, dtype):
    tokens, hidden, words = shape
    teacher = [
        Sample((tokens, 2 * hidden), dtype, seed=2),
        samples.kernel((2 * hidden, words), dtype),
    ]
    return _head(shape, dtype)[0], teacher


def _flax_dropout(x, key):
    return linen.Dropout(RATE, deterministic=False).apply({}, x, rng=key)


def _alpha_dropout(x, key):
    floor = -1.7580993408473766
    dropped = jnp.where(jax.random.bernoulli(key, 1 - RATE, x.shape), x, floor)
    return (dropped - RATE * floor) * ((1 - RATE) * (1 + RATE * floor**2)) ** -0.5


def _rrelu(x, key):
    return jax.nn.leaky_relu(x, jax.random.uniform(key, x.shape, x.dtype, 1 / 8, 1 / 3))


def _flax_norm(module):
    def norm(x, *parameters):
        return module.apply({"params": dict(zip(("scale", "bias"), parameters, strict=False))}, x)

    return norm


def _cross_entropy(logits, labels):
    return optax.softmax_cross_entropy_with_integer_labels(wide(logits), labels).mean()


def _forward_kl(logits, teacher_logits):
    log_q, log_p = (jax.nn.log_softmax(wide(z)) for z in (logits, teacher_logits))
    return optax.losses.kl_divergence_with_log_targets(log_q, log_p).mean()


def _log_probs_with_bonus(x, kernel, labels):
    log_p = jax.nn.log_softmax(wide(x @ kernel))
    entropy = -jnp.sum(jnp.exp(log_p) * log_p, -1)
    return jnp.take_along_axis(log_p, labels[..., None], -1)[..., 0] + ENTROPY_BONUS * entropy


def _tuned_log_probs_with_bonus(x, kernel, labels):
    logits = x @ kernel
    return tuned.log_probs(logits, labels) + ENTROPY_BONUS * tuned.entropy(logits)


def _and_in_chunks(head):
    return head, tuned.in_chunks(head)


def _torch_kl(F):
    def divergence(logits, teacher_logits):
        log_q, log_p = (F.log_softmax(z, -1) for z in (logits, teacher_logits))
        return F.kl_div(log_q, log_p, reduction="batchmean", log_target=True)

    return divergence


def _torch_head(F):
    from torch.nn import LinearCrossEntropyOptions

    options = LinearCrossEntropyOptions()
    return lambda x, kernel, labels: F.linear_cross_entropy(x, kernel.T, labels, options=options)


GLU = Peers(jax.nn.glu, lambda F: F.glu)
SWIGLU = Peers(
    lambda g, up: jax.nn.silu(g) * up, lambda F: lambda g, up: F.silu(g) * up, _with_gate
)
GEGLU = Peers(
    lambda g, up: jax.nn.gelu(g) * up,
    lambda F: lambda g, up: F.gelu(g, approximate="tanh") * up,
    _with_gate,
)
SOFTMAX = Peers(jax.nn.softmax, lambda F: functools.partial(F.softmax, dim=-1))
LOG_SOFTMAX = Peers(jax.nn.log_softmax, lambda F: functools.partial(F.log_softmax, dim=-1))
DROPOUT = Peers(_flax_dropout, lambda F: lambda x, _: F.dropout(x, RATE), _with_key)
ALPHA_DROPOUT = Peers(
    _alpha_dropout, lambda F: lambda x, _: F.alpha_dropout(x, RATE, True), _with_key
)
RRELU = Peers(_rrelu, lambda F: lambda x, _: F.rrelu(x, training=True), _with_key)
RMS_NORM = Peers(
    _flax_norm(linen.RMSNorm()),
    lambda F: lambda x, scale: F.rms_norm(x, scale.shape, scale, 1e-6),
    _with_parameters(1),
)
LAYER_NORM = Peers(
    _flax_norm(linen.LayerNorm()),
    lambda F: lambda x, scale, bias: F.layer_norm(x, scale.shape, scale, bias, 1e-6),
    _with_parameters(2),
)
GROUP_NORM = Peers(
    _flax_norm(linen.GroupNorm(GROUPS)),
    lambda F: lambda x, scale, bias: F.group_norm(x.mT, GROUPS, scale, bias, 1e-6).mT,
    lambda shape, dtype: _with_parameters(2)((4, shape[0] * shape[1] // 512, 128), dtype),
)
NLL = Peers(
    lambda x, labels: -jnp.take_along_axis(x, labels[:, None], -1).mean(dtype=wide(x).dtype),
    lambda F: F.nll_loss,
    _with_labels,
)
CROSS_ENTROPY = Peers(_cross_entropy, lambda F: F.cross_entropy, _with_labels, tuned.cross_entropy)
BINARY = Peers(
    lambda x, y: optax.sigmoid_binary_cross_entropy(x, y).mean(dtype=wide(x).dtype),
    lambda F: F.binary_cross_entropy_with_logits,
    lambda shape, dtype: ([Sample(shape, dtype)], [samples.bits(shape, dtype)]),
    tuned.binary_cross_entropy,
)
DISTILLATION = Peers(
    _forward_kl,
    _torch_kl,
    lambda shape, dtype: ([Sample(shape, dtype)], [Sample(shape, dtype, seed=1)]),
    tuned.forward_kl,
)
HEAD = Peers(
    lambda x, kernel, labels: _cross_entropy(x @ kernel, labels),
    _torch_head,
    _head,
    *_and_in_chunks(lambda x, kernel, labels: tuned.cross_entropy(x @ kernel, labels)),
)
LOG_PROBS = Peers(_log_probs_with_bonus, None, _head, *_and_in_chunks(_tuned_log_probs_with_bonus))
DISTILLING_HEAD = Peers(
    lambda x, w, tx, tw: _forward_kl(x @ w, tx @ tw),
    None,
    _two_heads,
    *_and_in_chunks(lambda x, w, tx, tw: tuned.forward_kl(x @ w, tx @ tw)),
)
