"""ONNX's own test cases. The adapter only renames arguments and casts results."""

import importlib

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from onnx.backend.test.case import node as onnx_cases

import jaxops
from jaxops._testing.compiling import quick_jit
from tests.contract import rows


def clip(x, low=None, high=None):
    bounds = {
        "min_val": -np.inf if low is None else low,
        "max_val": np.inf if high is None else high,
    }
    return jaxops.hard_tanh(x, **bounds)


def dropout(x, rate=None, training=False, *, seed=0, ratio=0.5):
    rate = ratio if rate is None else rate
    key, off = jax.random.key(seed), jnp.logical_not(training)
    return jaxops.dropout(x, key, rate, deterministic=off, return_mask=True)


def with_approximate(function):
    return lambda *inputs, approximate="none": function(*inputs, approximate=approximate == "tanh")


def nll(x, labels, weights=None, **attributes):
    return jaxops.nll_loss(x, labels, log_probs=True, class_weights=weights, axis=1, **attributes)


def softmax_cross_entropy(x, labels, weights=None, **attributes):
    loss = jaxops.cross_entropy(x, labels, class_weights=weights, axis=1, **attributes)
    return loss, jaxops.log_softmax(x, axis=1)


def over_trailing_axes(norm):
    def adapter(x, *parameters, axis=-1, epsilon=1e-5):
        return norm(x, *parameters, epsilon=epsilon, axis=tuple(range(axis % x.ndim, x.ndim)))

    return adapter


def group_norm(x, scale, bias, num_groups, epsilon=1e-5):
    y = jaxops.group_norm(x.swapaxes(1, -1), num_groups, scale, bias, epsilon=epsilon)
    return y.swapaxes(1, -1)


def attention(
    q,
    k,
    v,
    mask=None,
    past_k=None,
    past_v=None,
    lengths=None,
    *,
    q_num_heads=None,
    kv_num_heads=None,
    is_causal=0,
    left_window_size=-1,
    right_window_size=-1,
    qk_matmul_output_mode=0,
    softmax_precision=None,
    **options,
):
    is_flat, offset = q.ndim == 3, 0 if lengths is None else lengths - q.shape[-2]
    heads = (q_num_heads, kv_num_heads, kv_num_heads)
    q, k, v = (
        x.reshape(*x.shape[:2], n, -1) if is_flat else x.swapaxes(1, 2)
        for x, n in zip((q, k, v), heads, strict=True)
    )
    if past_k is not None:
        k, v = (
            jnp.concatenate([past.swapaxes(1, 2), x], 1) for past, x in ((past_k, k), (past_v, v))
        )
        offset = past_k.shape[2]
    if mask is not None:
        name, hidden = ("mask", False) if mask.dtype == bool else ("bias", -np.inf)
        padding = [(0, 0)] * (mask.ndim - 1) + [(0, k.shape[1] - mask.shape[-1])]
        options[name] = jnp.pad(mask, padding, constant_values=hidden)
    window = tuple(None if n < 0 else n for n in (left_window_size, right_window_size))
    options |= {
        "local_window_size": window,
        "query_offset": offset,
        "key_value_seq_lengths": lengths,
    }
    y = jaxops.dot_product_attention(q, k, v, is_causal=bool(is_causal), **options)
    return y.reshape(*y.shape[:2], -1) if is_flat else y.swapaxes(1, 2)


ADAPTERS = {
    "Attention": attention,
    "Celu": jaxops.celu,
    "Clip": clip,
    "Dropout": dropout,
    "Elu": jaxops.elu,
    "GeGLU": with_approximate(jaxops.geglu),
    "Gelu": with_approximate(jaxops.gelu),
    "GroupNormalization": group_norm,
    "LayerNormalization": over_trailing_axes(jaxops.layer_norm),
    "RMSNormalization": over_trailing_axes(jaxops.rms_norm),
    "HardSigmoid": jaxops.hard_sigmoid,
    "HardSwish": jaxops.hard_swish,
    "LeakyRelu": jaxops.leaky_relu,
    "LogSoftmax": jaxops.log_softmax,
    "Mish": jaxops.mish,
    "NegativeLogLikelihoodLoss": nll,
    "PRelu": jaxops.leaky_relu,
    "Relu": jaxops.relu,
    "Selu": jaxops.selu,
    "Shrink": jaxops.shrink,
    "Sigmoid": jaxops.sigmoid,
    "Softmax": jaxops.softmax,
    "SoftmaxCrossEntropyLoss": softmax_cross_entropy,
    "Softplus": jaxops.softplus,
    "Softsign": jaxops.soft_sign,
    "SwiGLU": jaxops.swiglu,
    "Swish": jaxops.swish,
    "Tanh": jaxops.tanh,
    "ThresholdedRelu": lambda x, alpha=1.0: jaxops.threshold(x, alpha),
}

for operator in ADAPTERS:
    module = {"SoftmaxCrossEntropyLoss": "softmax_cross_entropy_loss"}.get(
        operator, operator.lower()
    )
    importlib.import_module(f"{onnx_cases.__name__}.{module}")
# Importing fills this list. The public `collect_testcases` would build every operator's cases.
CASES = [case for case in onnx_cases._NodeTestCases if "_expanded" not in case.name]


def test_every_operator_has_cases():
    assert {case.model.graph.node[0].op_type for case in CASES} == set(ADAPTERS)


@pytest.mark.parametrize(
    "case",
    [
        rows.case(c, id=c.name, always=i % (32 if "attention" in c.name else 3) == 0)
        for i, c in enumerate(CASES)
    ],
)
def test_conformance(case):
    (node,), ((inputs, expected),) = case.model.graph.node, case.data_sets
    attributes = {
        a.name: a.s.decode() if a.s else onnx.helper.get_attribute_value(a) for a in node.attribute
    }
    given = iter(inputs)
    inputs = [next(given) if name else None for name in node.input]
    with jax.enable_x64(inputs[0].dtype == np.float64):
        run = quick_jit(lambda *inputs: ADAPTERS[node.op_type](*inputs, **attributes))
        results = jax.device_get(jax.tree.leaves(run(*inputs)))

    if node.op_type == "Dropout" and len(inputs) == 3 and inputs[2] and inputs[1]:
        # The expected mask is NumPy's random stream, so check the result against its own mask.
        (x, rate, _), (y, mask) = inputs, results
        assert_allclose(y[mask], x[mask] / (1 - rate), 1e-6)
        assert_array_equal(y[~mask], 0)
        assert abs(mask.mean() - (1 - rate)) < 0.2
        return
    if node.op_type in ("LayerNormalization", "Attention"):
        expected = expected[:1]  # The others are steps on the way: the mean, the cache, the scores.
    rtol = case.rtol
    if node.op_type == "Attention" and inputs[0].dtype.itemsize == 2:
        rtol = 2 * float(jnp.finfo(inputs[0].dtype).eps)  # ONNX's reference rounds at every step.
    for result, truth in zip(results[: len(expected)], expected, strict=True):
        assert result.shape == truth.shape
        assert_allclose(np.float64(result.astype(truth.dtype)), np.float64(truth), rtol, case.atol)
