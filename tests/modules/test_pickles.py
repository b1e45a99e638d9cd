"""`stored/` holds pickles that each release wrote, as dicts keyed by "module:name"."""

import importlib
import pickle

import flax.nnx
import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxops.linen
import jaxops.nnx
from catalog import definitions
from tests.modules.inputs import X
from tests.modules.releases import STORED

KEY, LABELS = jax.random.key(0), np.arange(6) % 4
CLASSES = [
    name
    for name in jaxops.nnx.__all__
    if name[0].isupper() and "jaxops" in getattr(getattr(jaxops.nnx, name), "__module__", "")
]


every_release = pytest.mark.parametrize("release", ["0.1.0", "0.2.0", "0.3.0", "0.4.0", "0.5.0"])


def load(name, release):
    return pickle.loads((STORED / f"{name}-{release}.pickle").read_bytes())


def call(module):
    name = type(module).__name__
    arguments = (abs(X) / 3, LABELS) if "Loss" in name or "Entropy" in name else (X,)
    arguments = (X, 1.0) if name.startswith("Binary") else arguments
    arguments = (LABELS,) if name == "Embed" else arguments
    is_random = "Dropout" in name or name == "RReLU"
    if isinstance(module, flax.nnx.Module):
        return module(*arguments, **{"rngs": KEY} if is_random else {})
    return module.init_with_output(KEY, *arguments, *(False, KEY) * is_random)[0]


def build(flavor, name, **options):
    is_nnx = flavor is jaxops.nnx
    sizes = (4,) * is_nnx if "Norm" in name else (4, 5)[not is_nnx :] if "Linear" in name else ()
    if name in ("Embed", "MultiHeadAttention"):  # Flax's default initializers have no pickle.
        sizes, initializer = (4, 4)[: 1 + (is_nnx or name == "Embed")], jaxops.nn.initializers.ones
        options |= (
            {"embedding_init": initializer}
            if name == "Embed"
            else {"kernel_init": initializer, "decode": False}
        )
    options |= {"rngs": flax.nnx.Rngs(0)} if is_nnx and sizes else {}
    options |= {"rate": 0.5} if "Dropout" in name else {}
    options |= {"negative_slope": 0.2} if name == "LeakyReLU" else {}
    options |= {"num_groups": 2} if name == "GroupNorm" else {}
    return getattr(flavor, name)(*sizes, **options)


@every_release
def test_stored_names_load_as_todays(release):
    for key, found in load("names", release).items():
        module, name = key.split(":")
        # Some names were the top level's own functions, or those of `jaxops.nn`.
        homes = importlib.import_module(module), jaxops, jaxops.nn
        assert found in [getattr(home, name, None) for home in homes]


@every_release
def test_stored_modules_give_todays_results(release):
    for key, module in load("modules", release).items():
        flavor, name = key.split(":")
        has_ones = "linen:Linear" in key and release == "0.1.0"  # Its default had no pickle.
        options = {"kernel_init": jax.nn.initializers.ones} if has_ones else {}
        today = build(importlib.import_module(flavor), name, **options)
        if isinstance(today, flax.nnx.Module):  # A normal draw's last bit depends on JAX's version.
            stored, drawn = (flax.nnx.state(each, flax.nnx.Param) for each in (module, today))
            for pair in zip(*map(jax.tree.leaves, (stored, drawn)), strict=True):
                assert_allclose(*pair, atol=1e-6, strict=True)
            flax.nnx.update(today, stored)
        assert_array_equal(call(module), call(today), key)
    assert_allclose(
        call(load("modules", release)["jaxops.linen:CrossEntropyLoss"]),
        definitions.cross_entropy(abs(X) / 3, LABELS),
        1e-6,
    )


@pytest.mark.parametrize("flavor", [jaxops.nnx, jaxops.linen], ids=["nnx", "linen"])
@pytest.mark.parametrize("name", CLASSES)
def test_every_module_survives_pickle(flavor, name):
    module = build(flavor, name)
    assert_array_equal(call(pickle.loads(pickle.dumps(module))), call(module))


def test_what_had_a_pickle_still_has_one():
    for key in load("names", "0.2.0"):
        module, name = key.split(":")
        today = getattr(importlib.import_module(module), name)
        assert pickle.loads(pickle.dumps(today)) is today


def test_every_function_survives_pickle():
    for module in (jaxops, jaxops.nn):
        for function in (getattr(module, name) for name in module.__all__):
            if getattr(function, "__module__", "").startswith("jaxops"):
                assert pickle.loads(pickle.dumps(function)) is function
