"""What the backward pass keeps, and that it is the hand-derived rule that runs."""

import jax
import numpy as np
import pytest

import jaxops
from catalog.activations import ACTIVATIONS
from jaxops._testing.residuals import saved_bytes
from tests.operators.head_shapes import array, temporary_bytes
from tests.platforms import cpu_only

ROWS, COLUMNS = 64, 512
X = np.full((ROWS, COLUMNS), 0.5, np.float32)
KEY, LABELS = np.uint32([0, 1]), np.zeros(ROWS, np.int32)
A_FEW_SCALARS, A_FEW_PER_ROW = 64, 48 * ROWS


@pytest.mark.parametrize("row", ACTIVATIONS, ids=lambda row: row.label)
def test_an_activation_keeps_one_array_or_one_byte(row):
    expected = X.size if row.piecewise_linear else X.nbytes
    assert expected <= saved_bytes(row.function, X) <= expected + A_FEW_SCALARS


def test_half_precision_is_kept_as_it_is():
    assert saved_bytes(jaxops.gelu, np.float16(X)) == 2 * X.size


@pytest.mark.parametrize(
    ("function", "most"),
    [
        (lambda x: jaxops.dropout(x, KEY), A_FEW_SCALARS),
        (lambda x: jaxops.alpha_dropout(x, KEY), A_FEW_SCALARS),
        (lambda x: jaxops.rrelu(x, KEY), X.size + A_FEW_SCALARS),
        (lambda x: jaxops.swiglu(x, x + 1), 2 * X.nbytes + A_FEW_SCALARS),
        (jaxops.glu, X.nbytes + A_FEW_SCALARS),
        (jaxops.softmax, X.nbytes + A_FEW_PER_ROW),
        (jaxops.log_softmax, X.nbytes + A_FEW_PER_ROW),
        (lambda x: jaxops.nll_loss(x, LABELS), A_FEW_PER_ROW),
        (lambda x: jaxops.cross_entropy(x, LABELS), X.nbytes + A_FEW_PER_ROW + 4 * COLUMNS),
        (
            lambda x: jaxops.cross_entropy(x, LABELS, label_smoothing=0.1, z_loss=0.1, softcap=9),
            X.nbytes + 2 * A_FEW_PER_ROW + 8 * COLUMNS,  # Each class's number and target.
        ),
        (lambda x: jaxops.distillation_loss(x, X), 2 * X.nbytes + 2 * A_FEW_PER_ROW),
        (lambda x: jaxops.binary_cross_entropy_with_logits(x, X), 2 * X.nbytes + A_FEW_SCALARS),
    ],
)
def test_the_other_operators(function, most):
    assert saved_bytes(function, X) <= most


@pytest.mark.parametrize(
    "norm", [jaxops.rms_norm, jaxops.layer_norm, lambda x, scale: jaxops.group_norm(x, 2, scale)]
)
def test_a_norm_keeps_its_input_as_it_came(norm):
    x, scale = X.astype(jax.numpy.bfloat16), X[0]
    assert saved_bytes(norm, x, scale) <= x.nbytes + scale.nbytes + A_FEW_PER_ROW


def test_a_softmax_shares_its_result_with_the_next_layer():
    def layers(x):
        return jax.lax.scan(lambda x, _: ((p := jaxops.softmax(x)) * p, None), x, length=5)[0]

    assert saved_bytes(layers, X) <= 5 * (X.nbytes + A_FEW_PER_ROW)


@cpu_only
def test_unrolled_layers_of_leaky_relu_need_less_memory_than_stocks():
    def memory(activation):
        def loss(kernels, x):
            for kernel in kernels:
                x = activation(x @ kernel + 1)
            return (x @ kernels[0])[:, 0].sum()

        return temporary_bytes(jax.grad(loss), [array(64, 64)] * 3, array(8192, 64))

    assert memory(jaxops.leaky_relu) < 0.9 * memory(jax.nn.leaky_relu)


def test_a_scan_keeps_no_more_per_step():
    def layers(x):
        def layer(x, key):
            return jaxops.dropout(jaxops.softplus(x), key), None

        return jax.lax.scan(layer, x, jax.random.split(KEY, 5))[0]

    assert saved_bytes(layers, X) <= 5 * (X.nbytes + 2 * A_FEW_SCALARS)


@pytest.mark.parametrize(
    "function",
    [
        jaxops.gelu,
        jaxops.softplus,
        jaxops.softmax,
        jaxops.layer_norm,
        lambda x: jaxops.dropout(x, KEY),
    ],
)
def test_a_checkpointed_scan_takes_no_large_constant_into_its_loop(function):
    def layers(x):
        return jax.lax.scan(jax.checkpoint(lambda x, _: (function(x), None)), x, length=3)[0].sum()

    loop = next(e for e in jax.make_jaxpr(jax.grad(layers))(X).eqns if e.primitive.name == "scan")
    floats = [v.aval for v in loop.invars if v.aval.dtype == X.dtype]
    assert sum(aval.shape == X.shape for aval in floats) == 1
