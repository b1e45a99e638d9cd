"""The fused heads as fine-tuning calls them: ignored tokens, `dtype`, LoRA and a stored top k."""

import functools
import math

import jax
import jax.numpy as jnp

import jaxops
from benchmarks.heads import setting_of
from benchmarks.work import Work
from catalog import peers, samples, tuned
from catalog.samples import Sample

IGNORED = -100
_TILE = 128  # Every chunk of tokens is a multiple of it.


def _with_bonus(x, kernel, labels, **options):
    log_probs, stats = jaxops.linear_log_probs(x, kernel, labels, return_stats=True, **options)
    return log_probs + peers.ENTROPY_BONUS * stats.entropy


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


def _counting(name, head, baselines, shape, dtype, share, devices=1):
    """For the compiler's model, each device has the same share of tokens that count."""
    axes = ("d",) * (devices > 1)
    (x, kernel), (labels,) = peers.HEAD.arguments(shape, dtype)
    rows = shape[0] // devices
    trips = {
        f"needed_chunks_of_{size}/": math.ceil(share * rows / size)
        for size in range(_TILE, rows + 1, _TILE)
    }
    split = ", batch split" * (devices > 1)
    return Work(
        {f"{name}, {share:.0%} counted{split}, {setting_of(shape, dtype)}": _ignoring(head)},
        baselines,
        [x._replace(axes=axes), kernel],
        [labels._replace(axes=axes), samples.mask(shape[0], share, axes)],
        mesh={"d": devices} if axes else None,
        stated=trips,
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


def float32_table(shape):
    tokens, hidden, words = shape

    def on_cast_table(loss):
        return lambda x, table, labels: loss(x, table.astype(x.dtype).T, labels)

    ours = functools.partial(jaxops.linear_cross_entropy, transposed=True, dtype=jnp.bfloat16)
    return Work(
        {f"tuning, float32 table, {setting_of(shape, 'bfloat16')}": ours},
        {"stock": on_cast_table(peers.HEAD.stock), "tuned": on_cast_table(peers.HEAD.tuned)},
        [Sample((tokens, hidden), "bfloat16"), samples.kernel((words, hidden), hidden_axis=-1)],
        [samples.labels((tokens,), words)],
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
        "tuning, entropy bonus", _with_bonus, bonus, (8192, 2048, 131072), "bfloat16", 0.5
    )
    yield float32_table((8192, 1024, 151936))
    yield low_rank((2048, 2048, 128256), "bfloat16", 16)
    yield top_k((8192, 1024, 151936), "bfloat16", 32)
