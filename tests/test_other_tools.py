"""An ONNX exporter, under `jaxops.plain()`. It needs the extra `test-tools`."""

import flax.linen
import flax.nnx
import jax
import numpy as np
import pytest

import jaxops
import jaxops.linen
import jaxops.nnx
from catalog.operators import OPERATORS, uniform
from jaxops.demo import Classifier
from tests.contract.rows import assert_close, each

jax2onnx, onnxruntime = map(pytest.importorskip, ["jax2onnx", "onnxruntime"])
pytestmark = pytest.mark.filterwarnings("ignore")
# The exporter gives the losses' integer constants the wrong type. Draws serve only training.
EXPORTED = {op.label for op in OPERATORS if op.kind in ("elementwise", "rows")}
EXPORTED -= {op.label for op in OPERATORS if "key" in op.arguments}
EXPORTED |= {"dot_product_attention"}


def exported_result(f, *arrays):
    with jaxops.plain():
        model = jax2onnx.to_onnx(f, [jax.ShapeDtypeStruct(a.shape, a.dtype) for a in arrays])
    session = onnxruntime.InferenceSession(model.SerializeToString())
    names = (each.name for each in session.get_inputs())
    return session.run(None, dict(zip(names, arrays, strict=True)))[0]


def test_the_demos_model_exports():
    model, images = Classifier(flax.nnx.Rngs(0)), uniform(0, 1, 5, 64)
    model.eval()
    assert_close(exported_result(model, images), model(images), 1e-5)


class Block(flax.nnx.Module):
    def __init__(self, nnx):
        rngs = nnx.Rngs(0)
        self.embed = nnx.Embed(10, 16, rngs=rngs)
        self.first, self.second = nnx.LayerNorm(16, rngs=rngs), nnx.RMSNorm(16, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(2, 16, decode=False, rngs=rngs)
        self.dense = nnx.Linear(16, 16, rngs=rngs)
        self.dropout = nnx.Dropout(0.1, deterministic=True)
        self.activation = nnx.gelu

    def __call__(self, ids):
        x = self.embed(ids)
        x += self.dropout(self.attention(self.first(x)))
        return x + self.activation(self.dense(self.second(x)))


def test_a_switched_transformer_block_exports():
    ids, model = np.int32([[1, 4, 9, 0], [2, 2, 7, 3]]), Block(jaxops.nnx)
    assert_close(exported_result(model, ids), model(ids), 1e-5)
    assert_close(model(ids), Block(flax.nnx)(ids), 1e-5)


@each(op for op in OPERATORS if op.label in EXPORTED)
def test_an_operator_exports(op):
    def f(*arrays):
        return op(dict(zip(op.arguments, arrays, strict=True)))

    found = exported_result(f, *map(np.asarray, op.arguments.values()))
    assert found.dtype == np.float32
    assert_close(found, op.reference(op.arguments), 1e-5)


def test_without_plain_the_exporters_error_names_it():
    with pytest.raises(NotImplementedError, match=r"jaxops\.plain"):
        jax2onnx.to_onnx(jaxops.softplus, [(2, 3)])
