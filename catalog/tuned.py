"""The losses as an expert would write them in stock JAX.

Each takes the `logsumexp` of the widened logits, and gathers the label's entry before widening, so
that no float32 array of the logits' size is stored.
"""

import jax
import jax.numpy as jnp

CHUNKS = 8


def wide(logits):
    """At least float32, as anyone who trains in half precision needs."""
    return logits.astype(jnp.promote_types(logits.dtype, jnp.float32))


def _log_total(logits):
    return jax.nn.logsumexp(wide(logits), -1)


def _expected(values, logits):
    return jnp.sum(jnp.exp(wide(logits) - _log_total(logits)[..., None]) * values, -1)


def log_probs(logits, labels):
    return wide(jnp.take_along_axis(logits, labels[..., None], -1)[..., 0]) - _log_total(logits)


def entropy(logits):
    return _log_total(logits) - _expected(wide(logits), logits)


def cross_entropy(logits, labels):
    return -log_probs(logits, labels).mean()


def binary_cross_entropy(logits, labels):
    z = wide(logits)
    return jnp.mean(jax.nn.softplus(z) - z * labels)


def forward_kl(logits, teacher_logits):
    gaps = _expected(wide(teacher_logits) - wide(logits), teacher_logits)
    return jnp.mean(gaps + _log_total(logits) - _log_total(teacher_logits))


def in_chunks(head):
    """`head` on an eighth of the tokens at a time, each under `jax.checkpoint`, to save memory.

    The arguments of `head` alternate between arrays of tokens and kernels. It returns a mean, or
    one number per token.
    """

    def chunked(*arguments):
        tokens = arguments[0].shape[:-1]

        def split(array):  # Every eighth token, so that a sharded batch stays where it is.
            return array.reshape(-1, CHUNKS, *array.shape[len(tokens) :]).swapaxes(0, 1)

        @jax.checkpoint
        def on_chunk(parts):
            return head(*(a if i % 2 else parts[i // 2] for i, a in enumerate(arguments)))

        results = jax.lax.map(on_chunk, [split(array) for array in arguments[::2]])
        return results.mean() if results.ndim == 1 else results.T.reshape(tokens)

    return chunked
