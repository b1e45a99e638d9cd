"""A race is fair only if every side computes the same."""

import jax
import pytest

from benchmarks import llama
from benchmarks.work import Work
from catalog import samples
from catalog.operators import races
from jaxops._testing.compiling import quick_jit
from tests.contract.rows import assert_close, case

WORKS = {
    rows[0].name: Work.of(
        peers, rows[:1], "", (16, 8, 24)[: 2 + (rows[0].kind == "head")], "float32"
    )
    for peers, rows in races("loss", "head").items()
    if peers.tuned
}


def results_by_side(work):
    arguments = samples.drawn(work.arguments())
    sides = work.baselines | work.ours
    return {name: quick_jit(work.program(f))(*arguments) for name, f in sides.items()}


@pytest.mark.parametrize("name", [case(n, always=n == "linear_cross_entropy") for n in WORKS])
def test_every_baseline_gives_the_same_value_and_gradients(name):
    results = results_by_side(WORKS[name])
    for found in results.values():
        assert_close(found, results["stock"], 1e-5)


@pytest.mark.whole_contract
def test_every_side_of_the_llama_gives_the_same_loss():
    work = llama.step("default", "checkpointed", sizes=llama.SMALL)
    losses = [jax.tree.leaves(found)[0] for found in results_by_side(work).values()]
    assert_close(losses, losses[:1] * 4, 2**-7)
