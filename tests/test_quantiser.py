"""Switched models under qwix, with no `jaxops.plain()`. It needs the extra `test-tools`."""

import flax.linen
import flax.nnx
import jax
import numpy as np
import optax
import pytest

import jaxops
import jaxops.linen
import jaxops.nnx
from catalog import attention, definitions
from catalog.operators import uniform
from tests.contract.rows import assert_close

qwix = pytest.importorskip("qwix")
pytestmark = pytest.mark.filterwarnings("ignore")
X, KERNEL = uniform(-1, 1, 2, 6, 16), uniform(-1, 1, 16, 10)
IDS, KEY = np.arange(12).reshape(2, 6) % 10, jax.random.key(0)
INT8 = {"weight_qtype": "int8", "act_qtype": "int8"}
ADAPTER = {"rank": 2, "alpha": 1.0, "lora_b_initializer": jax.nn.initializers.normal(1.0)}
PROVIDERS = {
    "training": lambda: qwix.QtProvider([qwix.QuantizationRule(**INT8)]),
    "post-training": lambda: qwix.PtqProvider([qwix.QuantizationRule(**INT8)]),
    "LoRA": lambda: qwix.LoraProvider([qwix.LoraRule(**ADAPTER)]),
    "QLoRA": lambda: qwix.LoraProvider([qwix.LoraRule(**ADAPTER, weight_qtype="int8")]),
}
every_provider = pytest.mark.parametrize("provider", PROVIDERS.values(), ids=PROVIDERS)


def loss_and_logits(head, x):
    if hasattr(head, "logits"):
        return head(x, IDS), head.logits(x)
    logits = head(x)
    return optax.softmax_cross_entropy_with_integer_labels(logits, IDS).mean(), logits


class LinenModel(flax.linen.Module):
    is_switched: bool

    @flax.linen.compact
    def __call__(self, ids):
        nn = jaxops.linen if self.is_switched else flax.linen
        x = nn.gelu(nn.LayerNorm()(nn.MultiHeadAttention(2)(nn.Embed(10, 16)(ids))))
        head = nn.LinearCrossEntropy if self.is_switched else nn.Dense
        return loss_and_logits(head(10, name="head"), x)


class NnxModel(flax.nnx.Module):
    def __init__(self, is_switched):
        nnx, rngs = jaxops.nnx if is_switched else flax.nnx, flax.nnx.Rngs(0)
        self.embed, self.norm = nnx.Embed(10, 16, rngs=rngs), nnx.LayerNorm(16, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(2, 16, decode=False, rngs=rngs)
        self.head = (nnx.LinearCrossEntropy if is_switched else nnx.Linear)(16, 10, rngs=rngs)

    def __call__(self, ids):
        return loss_and_logits(self.head, self.norm(self.attention(self.embed(ids))))


@every_provider
def test_a_switched_linen_model_gives_stocks_quantised_result(provider):
    def results(is_switched):
        model = qwix.quantize_model(LinenModel(is_switched), provider())
        variables = model.init(KEY, IDS)
        return variables, model.apply(variables, IDS), jax.jit(model.apply)(variables, IDS)

    assert_close(results(True), results(False), 1e-5)


@every_provider
def test_a_switched_nnx_model_gives_stocks_quantised_result(provider):
    def results(is_switched):
        model = qwix.quantize_model(NnxModel(is_switched), provider(), IDS, rngs=flax.nnx.Rngs(1))
        return model(IDS), flax.nnx.jit(lambda model: model(IDS))(model)

    assert_close(results(True), results(False), 1e-5)


class Calling(flax.linen.Module):
    function: object

    @flax.linen.compact
    def __call__(self, x):
        return self.function(self, x)


def attend(_, x):
    x = x.reshape(2, 6, 2, 8)
    return jaxops.dot_product_attention(x, x, x)


def head(_, x):
    return jaxops.linear_cross_entropy(x, KERNEL, IDS)


def quantised(module, provider="training"):
    return qwix.quantize_model(module, PROVIDERS[provider]())


@pytest.mark.parametrize(
    ("module", "count"),
    [(jaxops.linen.MultiHeadAttention(2), 6), (Calling(attend), 2), (Calling(head), 1)],
)
def test_every_product_is_quantised(module, count):
    variables = module.init(KEY, X)  # Its trace must not be reused.
    program = jax.jit(quantised(module).apply).lower(variables, X).as_text()
    products = [line for line in program.splitlines() if "dot_general" in line]
    assert ["xi8>" in line for line in products] == [True] * count


def test_the_float_model_stays_as_it_was():
    heads, stock = X.reshape(2, 6, 2, 8), flax.linen.MultiHeadAttention(2)
    cases = [
        (jaxops.linen.MultiHeadAttention(2), stock.init_with_output(KEY, X)[0]),
        (Calling(attend), attention.dot_product_attention(heads, heads, heads)),
        (Calling(head), definitions.cross_entropy(X @ KERNEL, IDS)),
    ]
    jax.clear_caches()
    for module, expected in cases:
        variables = quantised(module).init(KEY, X)
        assert_close(module.apply(variables, X), expected, 1e-6)


def test_a_float_trace_is_not_compiled_inside_the_quantiser():
    jitted = jax.jit(lambda x: head(None, x))
    jax.eval_shape(jitted, X)
    model = quantised(Calling(lambda _, x: jitted(x)))
    with pytest.raises(RuntimeError, match=r"jaxops\.plain"):
        model.apply({}, X)
    with jaxops.plain():
        assert_close(model.apply({}, X), quantised(Calling(head)).apply({}, X), 0.01)
    assert_close(jitted(X), definitions.cross_entropy(X @ KERNEL, IDS), 1e-6)


@pytest.mark.parametrize(
    "call",
    [
        lambda head, x: head.log_probs(x, IDS),
        lambda head, x: head(x, IDS, return_stats=True),
    ],
)
def test_what_needs_a_float_kernel_says_so(call):
    module = Calling(lambda _, x: call(jaxops.linen.LinearCrossEntropy(10), x))
    model = quantised(module, "post-training")
    with pytest.raises(TypeError, match=r"`kernel` is quantised.*rules"):
        model.apply(model.init(KEY, X), X)
