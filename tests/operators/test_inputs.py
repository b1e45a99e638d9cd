"""What goes in: the accepted types, the edges, and the errors."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from numpy import inf, nan
from numpy.testing import assert_array_equal

import jaxops
from catalog.operators import OPERATORS
from jaxops._testing.compiling import quick_jit
from tests.contract.rows import each

X = np.float32([[0.2, 0.3, 0.5], [0.1, 0.1, 0.8]])
KEY = np.uint32([0, 1])
LABELS = np.array([0, 2])
BCE = jaxops.binary_cross_entropy_with_logits


def test_importing_has_no_side_effects():
    program = (
        "import sys, jax; before = dict(jax.config.values); import jaxops;"
        "assert 'flax' not in sys.modules;"
        "assert all(jax.config.values[name] == value for name, value in before.items());"
        "jax.config.update('jax_num_cpu_devices', 3)"  # This fails once a backend has started.
    )
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


@each(OPERATORS)
@pytest.mark.parametrize(
    "bad", [[1.0], "1", None, np.complex64([1])], ids=lambda b: type(b).__name__
)
def test_other_types_are_refused(op, bad):
    with pytest.raises(TypeError, match=f"`{op.input}` must"):
        op(op.arguments | {op.input: bad})


@each(op for op in OPERATORS if op.elementwise or "softmax" in op.name)
def test_scalars_integers_and_empty_arrays(op):
    others = {name: 0.5 if value.dtype == "f" else value for name, value in op.arguments.items()}

    def result_for(x):
        return jax.typeof(op(others | {op.input: x}))

    def check():
        assert (result_for(1.0).shape, result_for(1.0).weak_type) == ((), True)
        assert (result_for(np.int8([1])).dtype, result_for(True).dtype) == (np.float32,) * 2
        assert result_for(np.zeros((2, 0), "e")).shape == (2, 0)

    jax.eval_shape(check)


def test_objects_with_jax_array():
    y = jaxops.leaky_relu(nnx.Param(jnp.array([-1.0, 2.0])), nnx.Param(jnp.array(0.5)))
    assert_array_equal(y, [-0.5, 2])


def test_a_parameter_may_enlarge_the_result():
    alpha = np.float32([[2], [3]])
    y, pull = jax.vjp(jaxops.leaky_relu, np.float32([-1, 4]), alpha)
    assert_array_equal(y, [[-2, 4], [-3, 4]])
    assert_array_equal(pull(jnp.ones((2, 2)))[0], [5, 2])


def test_crossed_and_infinite_bounds():
    assert_array_equal(jaxops.hard_tanh(X, min_val=2, max_val=1), 1)
    assert_array_equal(jaxops.hard_tanh(X, min_val=-inf, max_val=inf), X)


def test_hard_sigmoid_with_a_negative_slope():
    x = np.float32([-inf, -1, 0.5, 1])
    y, pull = jax.vjp(lambda x: jaxops.hard_sigmoid(x, -0.5), x)
    assert_array_equal([y, pull(jnp.ones(4))[0]], [[1, 1, 0.25, 0], [0, 0, -0.5, 0]])


BAD_VALUES = [
    ("beta", 0.0, lambda x, v: jaxops.softplus(x, v)),
    ("threshold", nan, lambda x, v: jaxops.softplus(x, threshold=v)),
    ("alpha", inf, lambda x, v: jaxops.leaky_relu(x, v)),
    ("alpha", nan, lambda x, v: jaxops.hard_sigmoid(x, v)),
    ("alpha", 0.0, lambda x, v: jaxops.celu(x, v)),
    ("lambd", -1.0, lambda x, v: jaxops.soft_shrink(x, v)),
    ("rate", 1.5, lambda x, v: jaxops.dropout(x, KEY, v)),
    ("rate", -0.5, lambda x, v: jaxops.alpha_dropout(x, KEY, v)),
    ("lower", 0.9, lambda x, v: jaxops.rrelu(x, KEY, v)),
    ("label_smoothing", 1.5, lambda x, v: jaxops.cross_entropy(x, LABELS, label_smoothing=v)),
    ("softcap", -1.0, lambda x, v: jaxops.cross_entropy(x, LABELS, softcap=v)),
    ("z_loss", -1.0, lambda x, v: jaxops.linear_cross_entropy(x, np.eye(3), LABELS, z_loss=v)),
    ("log_probs=True", -2.0, lambda x, v: jaxops.nll_loss(x[:, :1] * v, 0 * LABELS)[None]),
    ("labels", 2.0, lambda x, v: BCE(x, np.ones((2, 3)) * v)),
    ("labels", 1.1, lambda x, v: BCE(x, np.ones((2, 3)) * v, label_smoothing=0.5)),
    (
        "where",
        0.2,
        lambda x, v: jaxops.cross_entropy(x, np.ones((2, 3)) * v, where=X[0] != X[0, 2]),
    ),
    ("epsilon", -1e-9, lambda x, v: jaxops.layer_norm(x, epsilon=v)),
    ("scale_offset", inf, lambda x, v: jaxops.rms_norm(x, np.ones(3), scale_offset=v)),
]


@pytest.mark.parametrize(("name", "bad", "call"), BAD_VALUES)
def test_a_bad_value_raises_or_gives_nan(name, bad, call):
    for concrete in (bad, jnp.array(bad)):
        with pytest.raises(ValueError, match=name):
            call(X, concrete)

    def run(x, value):
        y, pull = jax.vjp(lambda x: call(x, value), x)
        return y, pull(jnp.ones_like(y))[0]

    y, gradient = quick_jit(run)(X, bad)
    assert np.isnan(y).all()
    assert np.isnan(gradient[:, 0]).all()


@pytest.mark.parametrize(
    ("error", "message", "call"),
    [
        (TypeError, "only one", lambda: jaxops.leaky_relu(X, 0.01, negative_slope=0.2)),
        (ValueError, r"`alpha` \(2,\)", lambda: jaxops.elu(X, np.ones(2))),
        (ValueError, "even size", lambda: jaxops.glu(X)),
        (ValueError, "`axis` is 2", lambda: jaxops.softmax(X, 2)),
        (TypeError, "`where` must be boolean", lambda: jaxops.softmax(X, where=X)),
        (ValueError, "`key` is None", lambda: jaxops.dropout(X)),
        (TypeError, "`key` must be a PRNG key", lambda: jaxops.dropout(X, 0.5)),
        (ValueError, "single key", lambda: jaxops.dropout(X, jax.random.split(KEY))),
        (ValueError, "`rate` must be a scalar", lambda: jaxops.dropout(X, KEY, X)),
        (ValueError, "`generator`", lambda: jaxops.dropout(X, KEY, generator="quick")),
        (ValueError, "`broadcast_dims`", lambda: jaxops.dropout(X, KEY, broadcast_dims=(2,))),
        (TypeError, "`deterministic`", lambda: jaxops.dropout(X, KEY, deterministic="no")),
        (TypeError, "`deterministic`", lambda: jaxops.dropout(X, KEY, deterministic=0.5)),
        (ValueError, "`reduction`", lambda: jaxops.nll_loss(X, LABELS, reduction="avg")),
        (TypeError, "integer class", lambda: jaxops.nll_loss(X, np.float32(LABELS))),
        (ValueError, r"shape \(2,\)", lambda: jaxops.nll_loss(X, LABELS[:, None])),
        (ValueError, "`class_weights`", lambda: jaxops.nll_loss(X, LABELS, class_weights=LABELS)),
        (ValueError, "`sample_weights`", lambda: jaxops.nll_loss(X, LABELS, sample_weights=X)),
        (ValueError, "`ignore_index`", lambda: jaxops.cross_entropy(X, X, ignore_index=0)),
        (ValueError, "embedding.T", lambda: jaxops.linear_cross_entropy(X, X, LABELS)),
        (ValueError, "`bias`", lambda: jaxops.linear_cross_entropy(X, X.T, LABELS, bias=X)),
        (ValueError, "`chunk_size`", lambda: jaxops.linear_cross_entropy(X, X.T, 0, chunk_size=0)),
        (ValueError, "shape of `logits`", lambda: BCE(X, X[0])),
    ],
)
def test_errors_name_the_argument(error, message, call):
    with pytest.raises(error, match=message):
        call()
