"""The three forms in which the benchmarks race each real model compute the same."""

import jax
import pytest

import jaxops
from benchmarks import real_models
from catalog import samples
from jaxops._testing.compiling import quick_jit
from tests.contract.rows import assert_close

every_model = pytest.mark.parametrize("model", real_models.MODELS, ids=lambda m: m.__name__)


@pytest.mark.slow
@every_model
def test_the_import_and_the_port_change_no_result(model):
    work = model.work(model.TINY, "float32")
    inputs, *others = samples.drawn(work.arguments())
    inputs = jax.tree.map(lambda parameter: 20 * parameter, inputs)
    expected = quick_jit(work.program(work.stock))(inputs, *others)
    for ours in work.ours.values():
        assert_close(quick_jit(work.program(ours))(inputs, *others), expected, 1e-4)


@pytest.mark.slow
@every_model
def test_a_port_leaves_nothing_large_to_advise(model):
    work = model.work(model.Sizes(), "bfloat16")
    arguments = samples.abstract([*work.inputs, *work.constants])
    before, after = (jaxops.advise(f, *arguments) for f in (work.stock, [*work.ours.values()][-1]))
    assert {place.operator for place in before} >= {"dot_product_attention"}
    assert all(model.__file__ in place.source for place in before)
    assert str(after).endswith("Nothing here would gain from an edit.")
