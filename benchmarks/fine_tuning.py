"""The fused heads as fine-tuning calls them: ignored tokens, `dtype`, LoRA and a stored top k."""

import functools
import math

import jax
import jax.numpy as jnp
import optax

import jaxops
from benchmarks.heads import on_table, setting_of
from benchmarks.work import Work
from catalog import peers, samples, tuned
from catalog.operators import log_probs_with_bonus
from catalog.samples import Sample

IGNORED = -100
_SMOOTHING = 0.1
_TILE = 128  # Every chunk of tokens is a multiple of it.


def _ignoring(head):
    def call(x, kernel, labels, counts):
        return head(x, kernel, jnp.where(counts, labels, IGNORED), ignore_index=IGNORED)

    return call


def _masked(per_token):
    return lambda x, kernel, labels, counts: jnp.where(counts, per_token(x, kernel, labels), 0)


def _masked_mean(log_probs):
    masked = _masked(lambda x, kernel, labels: log_probs(x @ kernel, labels))
    return lambda *arguments: -masked(*arguments).sum() / arguments[-1].sum()


def _stock_log_probs(logits, labels):
    log_p = jax.nn.log_softmax(logits.astype(jnp.float32))
    return jnp.take_along_axis(log_p, labels.reshape(len(labels), -1), -1).reshape(labels.shape)


def trips_for(rows, share):
    """States the length of a loop over the counted tokens, for each size of its chunks."""
    sizes = range(_TILE, rows + 1, _TILE)
    return {f"needed_chunks_of_{size}/": math.ceil(share * rows / size) for size in sizes}


def _counting(name, head, baselines, shape, dtype, share, devices=1):
    """For the compiler's model, each device has the same share of tokens that count."""
    axes = ("d",) * (devices > 1)
    (x, kernel), (labels,) = peers.HEAD.arguments(shape, dtype)
    split = ", batch split" * (devices > 1)
    return Work(
        {f"{name}, {share:.0%} counted{split}, {setting_of(shape, dtype)}": _ignoring(head)},
        baselines,
        [x._replace(axes=axes), kernel],
        [labels._replace(axes=axes), samples.mask(shape[0], share, axes)],
        mesh={"d": devices} if axes else None,
        stated=trips_for(shape[0] // devices, share),
    )


def against_no_skipping(shape, dtype):
    """Here "stock" is the same head without `ignore_index`."""
    for name, head in (
        ("mean", jaxops.linear_cross_entropy),
        ("log-probabilities", jaxops.linear_log_probs),
    ):
        whole = {"stock": lambda *arguments, head=head: head(*arguments[:-1])}
        for share in (1, 0.5, 0.15):
            yield _counting(f"skipping, {name}", head, whole, shape, dtype, share)


def _tuned_with_smoothing(logits, labels):
    spread = tuned.wide(logits).mean(-1) - jax.nn.logsumexp(tuned.wide(logits), -1)
    return -jnp.mean((1 - _SMOOTHING) * tuned.log_probs(logits, labels) + _SMOOTHING * spread)


def _stock_with_smoothing(logits, labels):
    targets = optax.smooth_labels(jax.nn.one_hot(labels, logits.shape[-1]), _SMOOTHING)
    return optax.softmax_cross_entropy(tuned.wide(logits), targets).mean()


def float32_table(shape, extra=""):
    """A bfloat16 model with float32 parameters. `extra` may be "smoothing" or "accuracy"."""
    tokens, hidden, words = shape
    losses = peers.CROSS_ENTROPY.stock, tuned.cross_entropy
    losses = (_stock_with_smoothing, _tuned_with_smoothing) if extra == "smoothing" else losses

    def unfused(loss, x, kernel, labels):
        logits = x @ kernel.astype(x.dtype)
        accuracy = jnp.mean(logits.argmax(-1) == labels) if extra == "accuracy" else None
        return loss(logits, labels), accuracy

    def ours(x, table, labels):
        options = {"label_smoothing": _SMOOTHING} if extra == "smoothing" else {}
        options |= {"transposed": True, "dtype": x.dtype, "return_stats": extra == "accuracy"}
        found = jaxops.linear_cross_entropy(x, table, labels, **options)
        return (
            (found[0], jnp.mean(found[1].predictions == labels)) if extra == "accuracy" else found
        )

    stock, its_tuned = (on_table(functools.partial(unfused, loss)) for loss in losses)
    name = ", ".join(filter(None, ["tuning, float32 table", extra, setting_of(shape, "bfloat16")]))
    return Work(
        {name: ours},
        {"stock": stock, "tuned": its_tuned},
        [Sample((tokens, hidden), "bfloat16"), samples.kernel((words, hidden), hidden_axis=-1)],
        [samples.labels((tokens,), words)],
    )


def per_token(shape):
    return Work(
        {f"tuning, log-probabilities, {setting_of(shape, 'bfloat16')}": jaxops.linear_log_probs},
        {
            "stock": lambda x, kernel, labels: _stock_log_probs(x @ kernel, labels),
            "tuned": lambda x, kernel, labels: tuned.log_probs(x @ kernel, labels),
        },
        *peers.HEAD.arguments(shape, "bfloat16"),
    )


def low_rank(shape, dtype, rank):
    (x, kernel), labels = peers.HEAD.arguments(shape, dtype)

    def unfused(log_probs):
        return lambda x, a, b, kernel, labels: -log_probs(x @ kernel + x @ a @ b, labels).mean()

    def ours(x, a, b, kernel, labels):
        return jaxops.linear_cross_entropy(x, kernel, labels, low_rank=(a, b))

    return Work(
        {f"tuning, rank {rank} on a frozen kernel, {setting_of(shape, dtype)}": ours},
        {"stock": unfused(_stock_log_probs), "tuned": unfused(tuned.log_probs)},
        [x, samples.kernel((shape[1], rank), dtype), samples.kernel((rank, shape[2]), dtype)],
        [kernel, *labels],
    )


def top_k(shape, dtype, k):
    ours = functools.partial(jaxops.linear_log_probs, optimize="memory")
    return Work(
        {f"tuning, top {k}, {setting_of(shape, dtype)}": ours},
        {"stock": lambda x, kernel, labels: _stock_log_probs(x @ kernel, labels)},
        peers.HEAD.arguments(shape, dtype)[0],
        [samples.labels((shape[0], k), shape[2])],
    )


def masked_mean(shape, share, devices=1, dtype="bfloat16"):
    baselines = {"stock": _masked_mean(_stock_log_probs), "tuned": _masked_mean(tuned.log_probs)}
    ours = jaxops.linear_cross_entropy
    return _counting("tuning, mean", ours, baselines, shape, dtype, share, devices)


def for_accelerators():
    yield from (masked_mean((8192, 4096, 128256), share) for share in (1, 0.5))
    yield masked_mean((16384, 4096, 128256), 0.5, devices=4)
    bonus = {"stock": _masked(peers.LOG_PROBS.stock), "tuned": _masked(peers.LOG_PROBS.tuned)}
    yield _counting(
        "tuning, entropy bonus", log_probs_with_bonus, bonus, (8192, 2048, 131072), "bfloat16", 0.5
    )
    yield from map(float32_table, [(4096, 640, 262144), (16384, 768, 30522)])
    yield from (float32_table((8192, 1024, 32000), each) for each in ("", "smoothing", "accuracy"))
    yield per_token((8192, 2048, 131072))
    yield low_rank((2048, 2048, 128256), "bfloat16", 16)
    yield top_k((8192, 1024, 151936), "bfloat16", 32)
