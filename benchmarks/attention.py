"""Attention alone: its value and three gradients. Sizes are batch, length, heads and width."""

import functools

import jax
import jax.numpy as jnp
from flax import linen

import jaxops
from benchmarks.work import Work
from catalog import samples
from catalog.samples import Sample

_TILE = 1024  # An accelerator's, which tells how many tiles a causal row has on average.


def _inputs(batch, length, heads, width, dtype, key_heads=None, queries=None):
    shapes = [
        (batch, queries or length, heads, width),
        *[(batch, length, key_heads or heads, width)] * 2,
    ]
    return [Sample(shape, dtype, 1.0, seed) for seed, shape in enumerate(shapes)]


def _name(sizes, *words):
    return " ".join(["attention", "x".join(map(str, sizes)), *filter(None, words)])


def _dense_mask(numbers, documents):
    """A causal mask over packed documents. It depends on an argument, so it is not a constant."""
    length = numbers.shape[-1]
    ids = numbers + jnp.arange(length) * documents // length
    return (ids[:, None, :, None] == ids[:, None, None, :]) & jnp.tri(length, dtype=bool)


def under_rule(sizes, rule="", dtype="float32"):
    """`stock` is `jax.nn`, and `tuned` is Linen, which is faster on a CPU."""
    documents = {"dense mask": 1, "packed": 4}.get(rule)

    def under_mask(attend, has_flag=True):
        def run(q, k, v, numbers):
            if rule == "causal" and has_flag:
                return attend(q, k, v, is_causal=True)
            return attend(q, k, v, mask=_dense_mask(numbers, documents or 1) if rule else None)

        return run

    def in_torch(F):
        import torch

        ids = torch.arange(sizes[1]) * (documents or 1) // sizes[1]
        mask = (ids[:, None] == ids).tril() if documents else None

        def run(q, k, v, numbers):
            q, k, v = (x.transpose(1, 2) for x in (q, k, v))
            return F.scaled_dot_product_attention(
                q, k, v, mask, is_causal=rule == "causal"
            ).transpose(1, 2)

        return run

    return Work(
        {_name(sizes, dtype, rule): under_mask(jaxops.dot_product_attention)},
        {
            "stock": under_mask(jax.nn.dot_product_attention),
            "tuned": under_mask(linen.dot_product_attention, False),
        },
        _inputs(*sizes, dtype),
        [samples.labels(sizes[:2], 1)],
        torch=in_torch,
    )


def decoding(dtype):
    """The value alone, for one query against a long cache."""
    sizes = (4, 16384, 16, 64)

    def with_lengths(attend):
        return lambda q, k, v, unused: attend(q, k, v, key_value_seq_lengths=sizes[1] - unused)

    return Work(
        {_name(sizes, dtype, "one query"): with_lengths(jaxops.dot_product_attention)},
        {"stock": with_lengths(jax.nn.dot_product_attention)},
        _inputs(*sizes, dtype, key_heads=4, queries=1),
        [samples.labels(sizes[:1], 100)],
        gradient=False,
    )


def for_cpus():
    yield from (under_rule((2, 2048, 8, 64), rule) for rule in ("causal", "dense mask", "packed"))
    yield under_rule((2, 1499, 8, 64), "causal")
    yield under_rule((8, 512, 8, 64))
    yield under_rule((32, 128, 4, 32), "causal")
    yield decoding("float32")


def causal_tiles(length):
    """States the length of the traced loop, for the offline reader."""
    return {"visible_tiles": (length // _TILE + 1) / 2}


def on_accelerator(sizes, dtype, causal, key_heads=None, implementation=None):
    """`tuned` is `jax.nn` on cuDNN, where that applies. `implementation` is ours."""
    stock = functools.partial(jax.nn.dot_product_attention, is_causal=causal)
    tuned = (
        {"tuned": functools.partial(stock, implementation="cudnn")} if dtype != "float32" else {}
    )
    ours = functools.partial(
        jaxops.dot_product_attention, is_causal=causal, implementation=implementation
    )
    return Work(
        {_name(sizes, dtype, "causal" * causal, implementation): ours},
        {"stock": stock} | tuned,
        _inputs(*sizes, dtype, key_heads),
        [],
        stated=causal_tiles(sizes[1]),
    )


def for_accelerators():
    for implementation in (None, "xla"):
        yield on_accelerator((4, 2048, 32, 64), "bfloat16", True, 8, implementation)
    yield on_accelerator((2, 8192, 8, 128), "float32", True)
    yield on_accelerator((64, 256, 12, 64), "float32", False)
    yield decoding("bfloat16")
