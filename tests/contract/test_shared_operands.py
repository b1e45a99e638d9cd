"""Under `grad` of `vmap`, what the items share is not copied, and gets one gradient."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxops
import jaxops.linen
from catalog.probe import Probe, S, T
from jaxops._testing.compiling import quick_jit
from tests.contract.results import varied
from tests.contract.rows import assert_close, every_operator_on_request
from tests.platforms import cpu_only, one_device


@every_operator_on_request
def test_the_gradient_of_a_map_over_the_data(op):
    data = {"ids"} if op.name == "embed" else {op.input, "labels", "mask"} & set(op.arguments)
    items = [{k: varied(v, i * (k in data)) for k, v in op.arguments.items()} for i in range(3)]
    arguments = op.arguments | {k: np.stack([item[k] for item in items], -1) for k in data}
    ours = jax.vmap(op, ({k: -1 if k in data else None for k in arguments},))

    def reference(given):
        each = (given | {k: given[k][..., i] for k in data} for i in range(3))
        return np.array(list(map(op.reference, each)))

    probe = Probe(ours, reference, arguments)
    y, gradients = quick_jit(lambda a: (ours(a), probe.gradients(a)))(arguments)
    assert_close(y, reference(arguments))
    assert_close(probe.slopes_from(gradients), [probe.expected(S), probe.expected(T)])


def shaped(*shape, dtype=np.float32):
    return jax.ShapeDtypeStruct(shape, dtype)


_IDS = shaped(32, 128, dtype=np.int32)
_TABLE = {"params": {"embedding": shaped(32000, 512)}}
# A function of what is shared and of an item, which also takes all items at once.
SHARING = {
    "embed": (jaxops.embed, shaped(32000, 512, dtype=jnp.bfloat16), _IDS),
    "Embed": (jaxops.linen.Embed(32000, 512).apply, _TABLE, _IDS),
    "slopes": (lambda a, x: jaxops.leaky_relu(x, a), shaped(4096), shaped(1024, 4096)),
    "scale": (lambda s, x: jaxops.layer_norm(x, s), shaped(4096), shaped(1024, 4096)),
    "bias": (
        lambda bias, x: jaxops.dot_product_attention(x, x, x, bias),
        shaped(8, 512, 512),
        shaped(32, 512, 8, 64),
    ),
    "kernel": (
        lambda w, item: jaxops.linear_cross_entropy(item[0], w, item[1], reduction="none"),
        shaped(512, 32000),
        (shaped(32, 128, 512), _IDS),
    ),
}


def memory_of_gradient(f, shared, items):
    step = jax.grad(lambda shared, items: jnp.sin(jnp.float32(f(shared, items))).sum())
    return quick_jit(step).lower(shared, items).compile().memory_analysis().temp_size_in_bytes


@cpu_only
@pytest.mark.parametrize("name", SHARING)
def test_a_map_takes_the_memory_of_one_call(name):
    f, *arrays = SHARING[name]
    mapped, whole = (memory_of_gradient(g, *arrays) for g in (jax.vmap(f, (None, 0)), f))
    assert mapped <= 1.1 * whole


@cpu_only
def test_mapped_queries_on_shared_keys_take_no_more_than_stock():
    arrays = (shaped(2048, 8, 64),) * 2, shaped(1024, 1, 8, 64)
    ours, stock = (
        memory_of_gradient(jax.vmap(lambda kv, q, f=f: f(q, *kv), (None, 0)), *arrays)
        for f in (jaxops.dot_product_attention, jax.nn.dot_product_attention)
    )
    assert ours <= stock


def assert_memory_near(ours, stock, *arrays, slack):
    with one_device():
        found, expected = (
            memory_of_gradient(jax.vmap(f, (None, 0)), *arrays) for f in (ours, stock)
        )
    assert found <= expected + slack


@cpu_only
@pytest.mark.parametrize(
    "loss",
    [
        jaxops.cross_entropy,
        functools.partial(jaxops.cross_entropy, label_smoothing=0.1, z_loss=0.1, ignore_index=0),
        functools.partial(jaxops.nll_loss, log_probs=True),
        lambda z, mask: jaxops.cross_entropy(z, np.arange(256), sample_weights=mask),
        lambda z, mask: jaxops.distillation_loss(z, -z, sample_weights=mask),
    ],
)
def test_shared_logits_get_one_gradient(loss):
    logits, stock = shaped(256, 4096), optax.softmax_cross_entropy_with_integer_labels
    # The logits take 4 MiB, and a gradient for each item would take 256.
    assert_memory_near(loss, stock, logits, shaped(64, 256, dtype=np.int32), slack=5 * 2**22)


@cpu_only
@pytest.mark.parametrize(("name", "dtype"), [("scale", "f"), ("key_value_seq_lengths", "i")])
def test_a_mapped_option_copies_no_keys(name, dtype):
    def attend(f, kv, item):
        return f(item[0], *kv, **{name: item[1]})

    items = shaped(64, 1, 2, 8, 64), shaped(64, *[1] * (dtype == "i"), dtype=dtype)
    sides = (functools.partial(attend, m.dot_product_attention) for m in (jaxops, jax.nn))
    # The 64 copies of the keys alone would take 256 MiB.
    assert_memory_near(*sides, (shaped(1, 2048, 8, 64),) * 2, items, slack=2**24)


def test_nan_beyond_a_mapped_length_reaches_only_the_longer_items():
    value = np.float32([1, 2, np.nan, np.nan]).reshape(4, 1, 1)

    def attend(value, length):
        query = np.zeros((1, 1, 1))
        return jaxops.dot_product_attention(query, value, value, key_value_seq_lengths=length).sum()

    mapped = jax.vmap(attend, (None, 0))
    assert_array_equal(quick_jit(mapped)(value, np.arange(4)), [0, 1, 1.5, np.nan])
    gradient = quick_jit(jax.grad(lambda value: mapped(value, np.arange(3)).sum()))(value)
    assert_array_equal(gradient.ravel(), [1.5, 0.5, 0, 0])


def test_a_key_that_all_items_have_may_be_infinite_under_a_cap():
    def attend(length):
        key, value = np.float32([[np.inf, 0], [1, 3]])[..., None, None]
        options = {"key_value_seq_lengths": length, "softcap": np.log(3)}
        return jaxops.dot_product_attention(np.ones((1, 1, 1)), key, value, **options).sum()

    assert_allclose(quick_jit(jax.vmap(attend))(np.int32([1, 2])), [1, 1.5], 1e-6)


def test_shared_logits_under_masked_and_bad_labels():
    logits, labels = np.float32([[20, 0], [np.nan, 0], [0, 0]]), np.int32([[0, -100, 1]] * 2)

    @quick_jit
    @jax.value_and_grad
    def total(logits, labels):
        loss = functools.partial(jaxops.cross_entropy, ignore_index=-100, reduction="sum")
        return jax.vmap(loss, (None, 0))(logits, labels).sum()

    value, gradient = total(logits, labels)
    assert_allclose(value, 2 * np.log(2), 1e-6)
    assert_allclose(gradient, [[-4.122307e-9, 4.122307e-9], [0, 0], [1, -1]], 1e-5)
    labels[1, 2] = 2
    assert_array_equal(np.isnan(total(logits, labels)[1]), [[0, 0], [0, 0], [1, 1]])


def test_a_narrow_tables_gradient_does_not_stall_over_the_items():
    def total(table):
        return jnp.float32(jax.vmap(jaxops.embed, (None, 0))(table, np.zeros(1000, int))).sum()

    gradient = quick_jit(jax.grad(total))(np.zeros((2000, 1), jnp.bfloat16))
    assert_array_equal(np.float32(gradient[:2, 0]), [1000, 0])
