"""Attention alone: its value and three gradients. Sizes are batch, length, heads and width."""

import functools
import math

import jax
import jax.numpy as jnp
from flax import linen

import jaxops
import jaxops.linen
from benchmarks.work import Work
from catalog import samples
from catalog.samples import Sample
from jaxops._attention.tiles import tile_shape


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


def causal_tiles(batch, length, heads):
    """States how many tiles a causal row has on average, for the offline reader."""
    *_, keys = tile_shape((batch, heads, 1, length, length), devices=1)
    return {"visible_tiles": (math.ceil(length / keys) + 1) / 2}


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
        stated=causal_tiles(*sizes[:3]),
    )


def on_cudnn(sizes, key_heads=None, rule="", dtype="bfloat16", implementation=None):
    """A call as real models make it. `tuned` is `jax.nn` on cuDNN, padded by hand if it is odd."""
    batch, length, heads, _ = sizes
    bias = [Sample((1, heads, length, length), dtype)] * ("bias" in rule)

    def under_rule(attend):
        def run(q, k, v, *others):
            *bias, padding = others
            options = {"is_causal": "causal" in rule}
            if "window" in rule:
                options["local_window_size"] = length // 2 - 1, 0
            if "lengths" in rule:
                options["query_seq_lengths"] = options["key_value_seq_lengths"] = length - padding
            if "packed" in rule:
                options["mask"] = _dense_mask(jnp.zeros((batch, length), int) + padding[0], 4)
            return attend(q, k, v, *bias, **options)

        return run

    def by_hand(*arrays, **options):
        if length % 2:
            arrays = (jnp.pad(x, [(0, 0), (0, 1), (0, 0), (0, 0)]) for x in arrays)
            if not options["is_causal"]:
                options["key_value_seq_lengths"] = jnp.full(batch, length, jnp.int32)
        return jax.nn.dot_product_attention(*arrays, **options, implementation="cudnn")[:, :length]

    is_learned = "learned" in rule
    ours = functools.partial(jaxops.dot_product_attention, implementation=implementation)
    return Work(
        {_name(sizes, key_heads and f"on {key_heads}", dtype, rule): under_rule(ours)},
        {"stock": under_rule(jax.nn.dot_product_attention), "tuned": under_rule(by_hand)},
        _inputs(*sizes, dtype, key_heads) + bias * is_learned,
        [*bias * (not is_learned), samples.labels((batch,), length // 4)],
    )


def like_flax(sizes, dtype, rule="", rate=0.0, attend=jaxops.linen.dot_product_attention):
    """The stand-in against Linen's function, under Linen's causal mask or a mask on the keys."""

    def under_rule(attend):
        def run(q, k, v, padding, key):
            exists = jnp.arange(sizes[1]) < sizes[1] - padding[:, None]
            masks = {"causal": linen.make_causal_mask(exists), "padded": exists[:, None, None]}
            return attend(q, k, v, mask=masks.get(rule), dropout_rng=key, dropout_rate=rate)

        return run

    return Work(
        {_name(sizes, dtype, rule, "with dropout" * bool(rate), "as Flax"): under_rule(attend)},
        {"stock": under_rule(linen.dot_product_attention)},
        _inputs(*sizes, dtype),
        [samples.labels(sizes[:1], sizes[1] // 2), samples.KEY],
    )


def with_split_heads(key_heads, sizes=(4, 2048, 16, 64)):
    """Tensor parallelism over 4 devices, each of which has all key heads unless 4 divides them."""
    work = on_cudnn(sizes, key_heads, "causal")
    split = (x._replace(axes=(None, None, None if x.shape[2] % 4 else "m")) for x in work.inputs)
    return work._replace(
        ours={f"{name}, heads split": f for name, f in work.ours.items()},
        baselines={"stock": work.stock},
        inputs=list(split),
        mesh={"m": 4},
    )


def for_accelerators():
    for implementation in (None, "xla"):
        yield on_accelerator((4, 2048, 32, 64), "bfloat16", True, 8, implementation)
    yield on_cudnn((128, 197, 12, 64))
    yield on_cudnn((4, 2047, 32, 64), 8, "causal")
    yield on_cudnn((4, 4096, 8, 256), 4, "causal")
    yield on_cudnn((2, 8192, 32, 128), 8, "causal window")
    yield on_cudnn((2, 8192, 32, 128), 8, "causal lengths")
    yield on_cudnn((4, 2048, 16, 64), rule="bias")
    yield like_flax((16, 1024, 12, 64), "bfloat16", "causal", 0.1)
    yield like_flax((32, 512, 12, 64), "bfloat16", "padded", 0.1)
    yield like_flax((32, 577, 12, 64), "float32")
    yield like_flax((2, 4096, 16, 36), "bfloat16", "causal")
    yield from map(with_split_heads, (1, 2, 4))
    yield on_accelerator((2, 8192, 8, 128), "float32", True)
    yield on_accelerator((64, 1024, 16, 64), "float32", True)
    yield on_accelerator((64, 256, 12, 64), "float32", False)
    for dtype in ("float32", "bfloat16"):
        yield on_accelerator((8, 1000, 16, 80), dtype, False, 4, "xla")
    yield decoding("bfloat16")
