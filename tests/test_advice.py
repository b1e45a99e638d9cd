"""`jaxops.advise`, on code as people write it."""

import functools
import inspect
import logging
import re

import equinox
import flax.linen
import flax.nnx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxops
import jaxops.linen
import jaxops.nnx
from jaxops._attention.cudnn import choice
from tests.operators.cudnn_double import double
from tests.operators.head_shapes import array
from tests.platforms import four_devices, variants_of

Q, KV = array(2, 16, 4, 8), array(2, 16, 2, 8)
X, KERNEL, LABELS = array(2, 16, 8), array(8, 50), array(2, 16, dtype="int32")
KEY = jax.random.key(0)


def line_of(f, text):
    lines, first = inspect.getsourcelines(f)
    return f"{__file__}:{first + next(i for i, line in enumerate(lines) if text in line)}"


def summary(advice):
    return [(place.operator, place.calls, place.in_use) for place in advice]


def by_hand(q, k, v, softmax=jax.nn.softmax):
    scores = jnp.einsum("btnh,bsnh->bnts", q, k) / 8**0.5
    weights = softmax(jnp.where(jnp.tri(16, dtype=bool), scores, -1e9))
    return jnp.einsum("bnts,bsnh->btnh", weights, v)


def grouped_and_capped(q, k, v):
    scores = jnp.einsum("btkgh,bskh->btkgs", q.reshape(2, 16, 2, 2, 8), k).reshape(2, 16, 4, 16)
    weights = jax.nn.softmax(50 * jnp.tanh(scores.astype(jnp.float32) / 50)).astype(q.dtype)
    return jnp.einsum("btkgs,bskh->btkgh", weights.reshape(2, 16, 2, 2, 16), v)


def with_head_mask(z):
    return jnp.einsum("bhqk,h->bhqk", jax.nn.softmax(z), jnp.ones(4))


def spelt_out(z):
    e = jnp.exp(z - z.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


@pytest.mark.parametrize(
    ("f", "keys"),
    [
        (by_hand, Q),
        (functools.partial(by_hand, softmax=with_head_mask), Q),
        (grouped_and_capped, KV),
        (jax.nn.dot_product_attention, KV),
        (flax.linen.dot_product_attention, Q),
        *((functools.partial(by_hand, softmax=f), Q) for f in (spelt_out, jaxops.softmax)),
        (functools.partial(by_hand, softmax=jaxops.linen.softmax), Q),
    ],
)
def test_attention(f, keys):
    (place,) = jaxops.advise(f, Q, keys, keys)
    assert (place.operator, place.in_use, place.calls) == ("dot_product_attention", False, 1)
    assert place.bytes == 4 * np.prod(place.shape) == 4 * 2 * 4 * 16 * 16


def picked(logits, labels):
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), labels[..., None], -1).mean()


def one_hot(logits, labels):
    return -jnp.sum(jax.nn.one_hot(labels, 50) * jax.nn.log_softmax(logits), -1).mean()


@pytest.mark.parametrize(
    "loss", [optax.softmax_cross_entropy_with_integer_labels, picked, one_hot, jaxops.cross_entropy]
)
def test_a_loss_with_and_without_its_head(loss):
    def shifted(x, kernel, labels):
        return loss((x @ kernel + 1).astype(jnp.float32)[:, :-1], labels[:, 1:])

    assert summary(jaxops.advise(shifted, X, KERNEL, LABELS)) == [
        ("linear_cross_entropy", 1, False)
    ]
    alone = jaxops.advise(loss, array(2, 16, 50), LABELS)
    assert summary(alone) == [("cross_entropy", 1, loss is jaxops.cross_entropy)]


def dense_mixture(x, router, experts):
    return jnp.einsum(
        "bte,bted->btd", jax.nn.softmax(x @ router), jnp.einsum("btd,edf->btef", x, experts)
    )


def sparse_mixture(x, router, experts):
    gates = jax.nn.softmax(x @ router)
    chosen = jax.lax.top_k(gates, 2)[1]
    outputs = jnp.einsum("btd,btkdf->btkf", x, experts[chosen])
    return (jnp.take_along_axis(gates, chosen, -1)[..., None] * outputs).sum(2)


def normalized_activation(x, router, _):
    return jaxops.layer_norm(jaxops.silu(x @ router)) @ router.T


@pytest.mark.parametrize("f", [dense_mixture, sparse_mixture, normalized_activation])
def test_what_is_neither(f):
    advice = jaxops.advise(f, X, array(8, 8), array(8, 8, 8))
    assert (len(advice), str(advice)) == (0, "Nothing here would gain from an edit.")


def in_an_mlp(activate, before=lambda x: x, after=lambda x: x):
    def mlp(x, kernel):
        return after(activate(before(x @ kernel + 1).astype(jnp.bfloat16))) @ kernel.T

    advice = jaxops.advise(mlp, X, KERNEL)
    return [place for place in advice if place.operator != "dropout"], str(advice)


@pytest.mark.parametrize("name", ["relu", "leaky_relu", "hard_sigmoid"])
def test_two_slopes_between_layers(name):
    for after in (lambda x: x, lambda x: flax.linen.Dropout(0.5).apply({}, x, False, KEY), drop):
        (place,), _ = in_an_mlp(getattr(jax.nn, name), after=after)
        assert (place.operator, place.in_use, place.bytes) == (name, False, 2 * 16 * 50 * 2)
        assert f"jaxops.nn.{name}" in place.note
    (place,), table = in_an_mlp(getattr(jaxops.linen, name))
    assert place.in_use
    assert "Nothing here would gain" in table


def drop(x):
    return jaxops.dropout(x, KEY)


@pytest.mark.parametrize("name", ["softplus", "elu", "celu", "selu"])
def test_keeping_the_output_between_layers(name):
    for home in (jax.nn, jaxops):
        (place,), table = in_an_mlp(getattr(home, name))
        assert (place.operator, place.in_use) == (name, home is jaxops)
        assert 'keep="output"' in place.note
        assert "Nothing here would gain" not in table
    (place,), table = in_an_mlp(functools.partial(getattr(jaxops, name), keep="output"))
    assert (place.note, "Nothing here would gain" in table) == ("In use.", True)


@pytest.mark.parametrize(
    ("activate", "context"),
    [
        (jax.nn.relu, {"before": jax.nn.standardize}),
        (jax.nn.relu, {"after": lambda x: x * x[::-1]}),
        (jax.nn.elu, {"after": drop}),
        (jaxops.elu, {"before": jax.nn.standardize}),
    ],
)
def test_an_activation_that_would_gain_nothing(activate, context):
    assert in_an_mlp(activate, **context)[0] == []


def test_each_caller_of_a_shared_trace_gets_its_own_line():
    def twice(x):
        first = jax.nn.softplus(x)
        return first, jax.nn.softplus(x), jaxops.softplus(x[0]), jaxops.softplus(x[0], 2.0)

    advice = jaxops.advise(twice, X)
    first, second = (line_of(twice, text) for text in ("first =", "return"))
    found = [(place.source, place.shape, place.calls, place.in_use) for place in advice]
    assert found == [
        (first, X.shape, 1, False),
        (second, X.shape, 1, False),
        (second, (16, 8), 2, True),
    ]


def scanned(f):
    return lambda q, k, v: jax.lax.scan(lambda q, _: (f(q, k, v), None), q, length=5)[0]


def branched(f):
    return lambda q, k, v: jax.lax.cond(q.sum() > 0, f, lambda q, *_: q, q, k, v)


def with_a_rule(f):
    ruled = jax.custom_vjp(lambda q, k, v: f(q, k, v))
    ruled.defvjp(lambda *arrays: (f(*arrays), None), lambda _, g: (g, g, g))
    return ruled


def on_shards(f):
    mesh = jax.sharding.Mesh(four_devices()[:2], "d")
    return jax.shard_map(
        lambda q, k, v: f(q, k, v), mesh=mesh, in_specs=jax.P("d"), out_specs=jax.P("d")
    )


@pytest.mark.mesh
@pytest.mark.parametrize(
    "wrap", [jax.jit, jax.checkpoint, scanned, branched, with_a_rule, on_shards]
)
def test_it_looks_inside(wrap):
    (place,) = jaxops.advise(wrap(by_hand), Q, Q, Q)
    assert (place.source, place.calls) == (
        line_of(by_hand, "weights ="),
        5 if wrap is scanned else 1,
    )
    assert place.bytes == place.calls * 4 * np.prod(place.shape)


@pytest.mark.parametrize("nn", [flax.linen, jaxops.linen], ids=["flax", "jaxops"])
def test_linen(nn):
    class Model(nn.Module):
        @nn.compact
        def __call__(self, x, train):
            for _ in range(3):
                x = nn.MultiHeadAttention(4)(x)
                x = nn.Dropout(0.1, deterministic=not train)(x)
            return x

    variables = jax.eval_shape(functools.partial(Model().init, train=False), KEY, X)
    advice = jaxops.advise(Model().apply, variables, X, train=True, rngs={"dropout": KEY})
    is_ours = nn is jaxops.linen
    assert summary(advice) == [("dot_product_attention", 3, is_ours), ("dropout", 3, is_ours)]
    assert [p.source for p in advice] == [line_of(Model.__call__, t) for t in ("Multi", "Dropout")]
    assert [(p.shape, p.bytes) for p in advice] == [((2, 4, 16, 16), 24576), (X.shape, 768)]
    assert ("Nothing here would gain" in str(advice)) == is_ours


@pytest.mark.parametrize("nnx", [flax.nnx, jaxops.nnx], ids=["flax", "jaxops"])
def test_nnx_keeps_its_state_and_nothing_is_compiled(nnx, caplog):
    rngs = nnx.Rngs(0)
    attention = nnx.MultiHeadAttention(4, 8, decode=False, rngs=rngs)
    model = nnx.Sequential(attention, nnx.Dropout(0.5, rngs=rngs), nnx.BatchNorm(8, rngs=rngs))
    before = jax.tree.leaves(nnx.state(model))
    caplog.set_level(logging.DEBUG, "jax")
    for call in ((model,), (model.__call__,), (lambda model, x: model(x), model)):
        assert [p.operator for p in jaxops.advise(*call, X)] == ["dot_product_attention", "dropout"]
    assert "Compiling" not in caplog.text
    assert all(a is b for a, b in zip(before, jax.tree.leaves(nnx.state(model)), strict=True))


def test_equinox():
    def loss(attention, head, x, labels):
        logits = jax.vmap(jax.vmap(head))(jax.vmap(attention)(x, x, x))
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels)

    layers = equinox.nn.MultiheadAttention(4, 8, key=KEY), equinox.nn.Linear(8, 50, key=KEY)
    advice = jaxops.advise(loss, *layers, X, LABELS)
    assert [(p.operator, p.source) for p in advice] == [
        ("dot_product_attention", line_of(loss, "logits =")),
        ("linear_cross_entropy", line_of(loss, "return")),
    ]


def test_the_table_leaves_out_what_is_small():
    advice = jaxops.advise(lambda x: [jax.nn.softplus(x[:n]) for n in (1000, 10, 9)], array(1000))
    assert (len(advice), len(str(advice).splitlines())) == (3, 1 + 2)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"ignore_index": 0}, "'accumulate'.* skips"),
        ({"optimize": "memory"}, "'recompute'.*ignore_index"),
    ],
)
def test_a_head_in_use_tells_its_plan(options, words):
    head = functools.partial(jaxops.linear_cross_entropy, **options)
    (place,) = jaxops.advise(head, array(4096, 64), array(64, 8192), array(4096, dtype="int32"))
    assert (place.shape, place.in_use) == ((4096, 8192), True)
    assert re.search(words, place.note)


@pytest.mark.parametrize(
    ("dtype", "words", "by_hand_words"),
    [("bfloat16", "cuDNN, if it passes", "cuDNN then"), ("float32", "half precision", "memory")],
)
def test_attention_on_a_gpu_runs_no_check(dtype, words, by_hand_words, monkeypatch):
    monkeypatch.setattr(jax.nn, "dot_product_attention", double)
    monkeypatch.setattr(choice, "_cuda_device", lambda: jax.devices()[0])
    monkeypatch.setattr(choice, "_capability", lambda _: 9.0)
    monkeypatch.setattr(choice, "passes_check", None)
    arrays = [array(2, 16, 4, 8, dtype=dtype)] * 3
    with variants_of("gpu"):
        assert words in jaxops.advise(jaxops.dot_product_attention, *arrays)[0].note
        assert by_hand_words in jaxops.advise(by_hand, *arrays)[0].note
    jax.clear_caches()


def test_what_is_no_function_is_refused():
    with pytest.raises(TypeError, match="`f`"):
        jaxops.advise(X)
