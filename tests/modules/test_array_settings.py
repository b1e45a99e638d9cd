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


def stored(name, release):
    return pickle.loads((STORED / f"settings-{release}.pickle").read_bytes())[name]


def results(model):
    return {name: module(*ARGUMENTS[name]) for name, module in model.items()}


RELEASES = ["0.3.0", "0.4.0"]
new_and_stored = pytest.mark.parametrize("release", [None, *RELEASES])


@new_and_stored
def test_nnx_transformations(release):
    model = stored("nnx", release) if release else modules(jaxops.nnx)
    assert_close(nnx.cached_partial(nnx.jit(results), model)(), EXPECTED, 1e-6)
    for name, module in model.items():
        assert type(module).__name__ in nnx.tabulate(module, *ARGUMENTS[name])
    assert set(nnx.state(model["head"], nnx.Param)) == {"kernel", "bias"}
    assert model["head"].logits(ARGUMENTS["head"][0])[0, 3] == -float("inf")


@new_and_stored
def test_linens_jit(release):
    for name, module in (stored("linen", release) if release else modules(jaxops.linen)).items():
        call = linen.jit(type(module).__call__)
        found, _ = module.init_with_output(jax.random.key(0), *ARGUMENTS[name], method=call)
        assert_close(found, EXPECTED[name], 1e-6)


@pytest.mark.parametrize("form", ["state", "pure"])
@pytest.mark.parametrize("release", RELEASES)
def test_a_stored_state_loads(form, release):
    model = modules(jaxops.nnx, factor=2)
    nnx.update(model, stored(form, release))
    assert_close(results(model), EXPECTED, 1e-6)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="it names a CPU's device")
def test_the_changelogs_migration_loads_a_stored_checkpoint():
    section = (ROOT / "CHANGELOG.md").read_text().split("### Checkpoints from 0.3.0")[1]
    model, path = modules(jaxops.nnx, factor=2), STORED / "settings-0.3.0.orbax"
    with ocp.StandardCheckpointer() as checkpointer:
        names = {"nnx": nnx, "model": model, "checkpointer": checkpointer, "path": path}
        exec(re.search("```py\n(.*?)```", section, re.DOTALL)[1], names)
    assert_close(results(model), EXPECTED, 1e-6)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="it names a CPU's device")
def test_a_later_checkpoint_loads_as_it_is():
    model = modules(jaxops.nnx, factor=2)
    with ocp.StandardCheckpointer() as checkpointer:
        nnx.update(model, checkpointer.restore(STORED / "settings-0.4.0.orbax", nnx.state(model)))
    assert_close(results(model), EXPECTED, 1e-6)
