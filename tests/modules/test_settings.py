"""A module's settings: those that are given as parameters train, and bad ones raise at once."""

import jax
import numpy as np
import pytest
from flax import nnx

import jaxops.linen
import jaxops.nnx
from jaxops._testing.compiling import quick_jit
from tests.modules.inputs import X

pytestmark = pytest.mark.slow
LABELS = np.arange(len(X)) % 4


def built(flavor, name, **settings):
    is_nnx = flavor is jaxops.nnx
    sizes = {"LinearCrossEntropy": (4, 4)[not is_nnx :], "RMSNorm": (4,) * is_nnx}.get(name, ())
    keys = {"rngs": nnx.Rngs(0)} if is_nnx and (sizes or name == "RReLU") else {}
    return getattr(flavor, name)(*sizes, **settings, **keys)


@pytest.mark.parametrize(
    ("name", "setting", "others"),
    [
        ("Softplus", "beta", {}),
        ("Softplus", "beta", {"learnable": True}),
        ("LeakyReLU", "alpha", {}),
        ("LeakyReLU", "negative_slope", {}),
        ("HardSigmoid", "alpha", {}),
        ("HardSigmoid", "beta", {}),
        ("RReLU", "lower", {"upper": 1.0}),
        ("RReLU", "upper", {}),
        ("RMSNorm", "epsilon", {}),
        ("RMSNorm", "scale_offset", {"scale_init": jax.nn.initializers.zeros}),
        ("NLLLoss", "class_weights", {"log_probs": True, "reduction": "sum"}),
        *(("CrossEntropyLoss", n, {}) for n in ("label_smoothing", "z_loss", "focal_gamma")),
        ("BinaryCrossEntropyLoss", "pos_weight", {}),
        ("LinearCrossEntropy", "softcap", {}),
    ],
)
def test_a_setting_that_is_a_parameter_trains(name, setting, others):
    def total(module):
        labels = 1.0 if name.startswith("Binary") else LABELS
        y = module(X, *[labels] * ("Loss" in name or "Entropy" in name))
        return (y * y).sum()

    def at(value):
        return built(jaxops.nnx, name, **{setting: value}, **others)

    start = np.full(4 if setting == "class_weights" else (), 0.375, np.float32)
    given = nnx.Param(start, tag="given")
    graph, parameter, rest = nnx.split(at(given), nnx.WithTag("given"), ...)
    step = jax.grad(lambda parameter: total(nnx.merge(graph, parameter, rest, copy=True)))
    (gradient,) = jax.tree.leaves(quick_jit(step)(parameter))
    difference = (total(at(start + 2**-8)) - total(at(start - 2**-8))) * 2**7
    assert abs(difference) > 1e-3
    np.testing.assert_allclose(gradient.sum(), difference, 0.02)


@pytest.mark.parametrize("flavor", [jaxops.nnx, jaxops.linen], ids=["nnx", "linen"])
@pytest.mark.parametrize(
    ("name", "setting", "bad"),
    [
        ("Softplus", "beta", 0.0),
        ("Softplus", "threshold", np.nan),
        ("LeakyReLU", "alpha", np.inf),
        ("HardSigmoid", "beta", "half"),
        ("Dropout", "rate", 1.5),
        ("AlphaDropout", "rate", -0.5),
        ("RReLU", "lower", 0.9),
        ("NLLLoss", "reduction", "avg"),
        ("NLLLoss", "log_probs", "yes"),
        ("NLLLoss", "ignore_index", 0.5),
        ("NLLLoss", "class_weights", [1, 2]),
        ("CrossEntropyLoss", "label_smoothing", 2.0),
        ("CrossEntropyLoss", "where", np.ones(4)),
        ("CrossEntropyLoss", "axis", 0.5),
        ("BinaryCrossEntropyLoss", "pos_weight", np.nan),
        ("LinearCrossEntropy", "optimize", "both"),
        ("LinearCrossEntropy", "chunk_size", 0),
        ("LinearCrossEntropy", "softcap", -1.0),
    ],
)
def test_a_bad_setting_raises_when_the_module_is_built(flavor, name, setting, bad):
    with pytest.raises((TypeError, ValueError), match=f"`{setting}`"):
        built(flavor, name, **{setting: bad})


def test_a_scale_offset_that_is_a_parameter_starts_at_a_scale_of_1():
    norm = built(jaxops.nnx, "RMSNorm", scale_offset=nnx.Param(np.float32(0.25)))
    np.testing.assert_array_equal(norm.scale[...], [0.75] * 4)
