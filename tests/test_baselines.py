"""A race is fair only if every side computes the same."""

import jax
import pytest

from benchmarks import first_step, llama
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


@pytest.mark.slow
def test_every_side_of_the_llama_gives_the_same_loss():
    work = llama.step("default", "checkpointed", sizes=llama.SMALL)
    losses = [jax.tree.leaves(found)[0] for found in results_by_side(work).values()]
    assert_close(losses, losses[:1] * 4, 2**-7)


@pytest.mark.slow
@pytest.mark.parametrize("build", [first_step.linen_gpt, first_step.nnx_gpt])
def test_both_sides_of_a_first_step_give_the_same_loss(build, monkeypatch):
    monkeypatch.setattr(first_step, "GPT", first_step.GPT._replace(layers=1, width=24, words=50))
    sides = (build(5, side, "float32") for side in ("jaxops", "stock"))
    assert_close(*(quick_jit(loss)(*samples.drawn(arguments)) for loss, *arguments in sides), 1e-5)
