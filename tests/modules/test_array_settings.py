"""Modules that hold arrays as settings, under Flax's transformations and from stored files."""

import pickle
import re

import jax
import orbax.checkpoint as ocp
import pytest
from flax import linen, nnx

import jaxops.linen
import jaxops.nnx
from tests.contract.rows import assert_close
from tests.modules.array_settings import ARGUMENTS, EXPECTED, modules
from tests.modules.releases import STORED
from tools.pages import ROOT

pytestmark = pytest.mark.slow


def stored(name):
    return pickle.loads((STORED / "settings-0.3.0.pickle").read_bytes())[name]


def results(model):
    return {name: module(*ARGUMENTS[name]) for name, module in model.items()}


new_and_stored = pytest.mark.parametrize("is_stored", [False, True], ids=["new", "stored"])


@new_and_stored
def test_nnx_transformations(is_stored):
    model = stored("nnx") if is_stored else modules(jaxops.nnx)
    assert_close(nnx.cached_partial(nnx.jit(results), model)(), EXPECTED, 1e-6)
    for name, module in model.items():
        assert type(module).__name__ in nnx.tabulate(module, *ARGUMENTS[name])
    assert set(nnx.state(model["head"], nnx.Param)) == {"kernel", "bias"}
    assert model["head"].logits(ARGUMENTS["head"][0])[0, 3] == -float("inf")


@new_and_stored
def test_linens_jit(is_stored):
    for name, module in (stored("linen") if is_stored else modules(jaxops.linen)).items():
        call = linen.jit(type(module).__call__)
        found, _ = module.init_with_output(jax.random.key(0), *ARGUMENTS[name], method=call)
        assert_close(found, EXPECTED[name], 1e-6)


@pytest.mark.parametrize("form", ["state", "pure"])
def test_a_stored_state_loads(form):
    model = modules(jaxops.nnx, factor=2)
    nnx.update(model, stored(form))
    assert_close(results(model), EXPECTED, 1e-6)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="it names a CPU's device")
def test_the_changelogs_migration_loads_a_stored_checkpoint():
    section = (ROOT / "CHANGELOG.md").read_text().split("### Checkpoints from 0.3.0")[1]
    model, path = modules(jaxops.nnx, factor=2), STORED / "settings-0.3.0.orbax"
    with ocp.StandardCheckpointer() as checkpointer:
        names = {"nnx": nnx, "model": model, "checkpointer": checkpointer, "path": path}
        exec(re.search("```py\n(.*?)```", section, re.DOTALL)[1], names)
    assert_close(results(model), EXPECTED, 1e-6)
