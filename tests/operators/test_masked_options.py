"""A weight or an option that only masked samples read has no effect, whatever it holds."""

import jax
import numpy as np
import pytest

import jaxops
from catalog import definitions
from jaxops._testing.compiling import quick_jit
from tests.contract.rows import assert_close, case

P = np.float32([[0.5, 0.3, 0.2], [0.1, 0.8, 0.1], [0.6, 0.3, 0.1], [0.2, 0.2, 0.6]])
LABELS, COUNTS = np.int32([0, 1, 0, 2]), np.arange(4) < 3
EYE = np.eye(3, dtype=np.float32)
LOSSES = {
    "nll": lambda z, **options: jaxops.nll_loss(jax.numpy.exp(z), LABELS, **options),
    "logits": lambda z, **options: jaxops.cross_entropy(z, LABELS, **options),
    "soft": lambda z, **options: jaxops.cross_entropy(z, EYE[LABELS], **options),
    "head": lambda z, **options: jaxops.linear_cross_entropy(z, EYE, LABELS, **options),
    "no smoothing": lambda z, **options: jaxops.cross_entropy(
        z, LABELS, label_smoothing=np.float32(0), **options
    ),
}


@pytest.mark.parametrize("name", [case(name, always=name != "head") for name in LOSSES])
def test_the_class_weight_of_a_masked_sample(name):
    def loss(z, weights):
        return LOSSES[name](z, class_weights=weights, sample_weights=COUNTS)

    step, each = quick_jit(jax.value_and_grad(loss)), np.array([0.5, 1, 0.5, 0])
    each /= 3 if name == "soft" else each.sum()
    slopes = each[:, None] * ((name != "nll") * P - EYE[LABELS])
    for bad in (np.inf, np.nan):
        found = step(np.log(P), np.float32([0.5, 1, bad]))
        assert_close(found, (-each @ np.log([0.5, 0.8, 0.6, 0.6]), slopes), 1e-6)


def test_the_weight_of_a_class_that_does_not_exist():
    options = {"where": np.arange(3) < 2, "label_smoothing": 0.1}
    found = jaxops.cross_entropy(P, LABELS % 2, class_weights=np.array([1, 2, np.inf]), **options)
    expected = definitions.cross_entropy(
        P, LABELS % 2, class_weights=np.array([1, 2, 0]), **options
    )
    assert_close(found, expected, 1e-6)


def test_the_temperature_of_an_ignored_token():
    def score(x, kernel, temperature):
        options = {"temperature": temperature, "ignore_index": 2, "return_stats": True}
        log_probs, stats = jaxops.linear_log_probs(x, kernel, LABELS, **options)
        return (log_probs + stats.entropy).sum()

    step = quick_jit(jax.value_and_grad(score, (0, 1, 2)))
    expected = step(P, EYE, np.float32([1, 2, 3, 4]))
    for bad in (0, np.nan):
        assert_close(step(P, EYE, np.float32([1, 2, 3, bad])), expected, 0)
    assert np.isnan(step(P, EYE, np.float32([0, 2, 3, 4]))[0])


def test_the_positive_weight_of_a_masked_column():
    def loss(pos_weight, module=jaxops):
        options = {"pos_weight": pos_weight, "sample_weights": np.arange(3) < 2}
        return module.binary_cross_entropy_with_logits(P, EYE[LABELS], **options)

    traced = quick_jit(loss)
    assert_close(traced(np.float32([2, 3, np.inf])), loss(np.array([2, 3, 1]), definitions), 1e-6)
    assert np.isnan(traced(np.float32([2, np.inf, 3])))
