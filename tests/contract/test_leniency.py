"""What stock JAX and Flax accept, we accept too."""

import jax
import numpy as np
import pytest
from jax.experimental import checkify

import jaxops
import jaxops.nnx
from catalog import attention
from catalog.operators import OPERATORS, uniform
from catalog.probe import ORIGIN, Probe, T
from jaxops._testing.compiling import quick_jit
from tests.contract.rows import assert_close, each

QUERY = uniform(-1, 1, 2, 3, 2, 4)
ATTENDED = attention.dot_product_attention(QUERY, QUERY, QUERY)


@each(OPERATORS, always={"embed", "nll_loss", "cross_entropy", "layer_norm"})
def test_the_gradient_of_a_checked_function(op):
    probe = Probe(op, op.reference, op.arguments)
    checked = checkify.checkify(probe, checkify.index_checks | checkify.nan_checks)
    slope = quick_jit(jax.grad(lambda s, t: checked(s, t)[1], T))(*ORIGIN)
    assert_close(slope, probe.expected(T))


def test_a_traced_deterministic_without_dropout():
    def attend(flag):
        return jaxops.nnx.dot_product_attention(QUERY, QUERY, QUERY, deterministic=flag)

    assert_close(quick_jit(attend)(True), ATTENDED)


def test_a_list_for_a_precision():
    precision = ["highest", "highest"]
    for attend in (jaxops.nnx.dot_product_attention, jaxops.dot_product_attention):
        assert_close(attend(QUERY, QUERY, QUERY, precision=precision), ATTENDED)
    loss = jaxops.linear_cross_entropy(np.ones(2), np.ones((2, 3)), 0, precision=precision)
    assert_close(loss, np.log(3))


@pytest.mark.parametrize("wrap", [lambda f: f, quick_jit], ids=["eager", "jit"])
def test_a_list_of_two_segment_ids_is_no_pair(wrap):
    x = QUERY[0, :2]
    y = wrap(lambda ids: jaxops.dot_product_attention(x, x, x, segment_ids=ids))([0, 1])
    assert_close(y, x)


def test_a_list_of_two_arrays_of_segment_ids_is_a_pair():
    x, ids = QUERY[0, :2], np.arange(2)
    assert_close(jaxops.dot_product_attention(x, x, x, segment_ids=[ids, ids[::-1]]), x[::-1])
