import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy import inf, nan
from numpy.testing import assert_allclose, assert_array_equal

import jaxops
from catalog import definitions
from catalog.probe import Probe, S, T
from jaxops._testing.compiling import quick_jit
from tests.contract.rows import case

LABELLED = ["nll_loss", "cross_entropy", "linear_cross_entropy"]
BINARY = "binary_cross_entropy_with_logits"


def random_problem(name, rng):
    """Arrays and constants for one call, with each option on or off at random."""

    def floats(low, high, *shape):
        return np.asarray(rng.uniform(low, high, shape), np.float32)

    def sometimes(**items):
        return {key: value for key, value in items.items() if rng.random() < 0.5}

    shape = tuple(int(n) for n in rng.integers(1, 6, rng.integers(0, 3)))
    classes, axis = int(rng.integers(2, 9)), int(rng.integers(len(shape) + 1))
    full = (*shape[:axis], classes, *shape[axis:])
    options = {"reduction": str(rng.choice(["mean", "sum", "none"]))}
    weights = floats(0.5, 2, *shape[rng.integers(2) :])
    weighting = sometimes(sample_weights=weights if rng.random() < 0.5 else weights > 1)
    if name == BINARY:
        arrays = {"logits": floats(-5, 5, *shape), "labels": floats(0.1, 0.9, *shape)}
        return arrays | weighting | sometimes(pos_weight=floats(0.5, 3, *shape[-1:])), options

    labels = np.asarray(rng.integers(0, classes, shape), np.int32)
    weighting |= sometimes(class_weights=floats(0.5, 2, classes))
    if name == "cross_entropy" and rng.random() < 0.3:
        labels = floats(0, 0.5, *full)
    elif rng.random() < 0.5:
        options["ignore_index"] = int(rng.choice([-100, 0]))
        labels = np.where(rng.random(shape) < 0.3, np.int32(options["ignore_index"]), labels)
    if name == "nll_loss":
        options |= {"axis": axis} | sometimes(log_probs=True)
        return {"x": floats(0.1, 0.9, *full), "labels": labels} | weighting, options

    weighting |= sometimes(
        label_smoothing=floats(0.1, 0.9), z_loss=floats(0.1, 0.2), softcap=floats(1, 4)
    )
    if name == "cross_entropy":
        return {"logits": floats(-5, 5, *full), "labels": labels} | weighting, options | {
            "axis": axis
        }
    arrays = {"x": floats(-2, 2, *shape, 3), "kernel": floats(-1, 1, 3, classes), "labels": labels}
    arrays |= sometimes(bias=floats(-1, 1, classes))
    return arrays | weighting, options | sometimes(chunk_size=int(rng.integers(1, 9)))


@pytest.mark.parametrize(
    "name", [case(name, always=name in ("nll_loss", BINARY)) for name in [*LABELLED, BINARY]]
)
@settings(max_examples=12)
@given(seed=st.integers(0, 2**32))
def test_random_combinations_of_options(name, seed):
    arrays, options = random_problem(name, np.random.default_rng(seed))
    probe = Probe(
        lambda arrays: getattr(jaxops, name)(**arrays, **options),
        lambda arrays: getattr(definitions, name)(**arrays, **options),
        arrays,
        step=1e-6,
    )
    loss, gradients = quick_jit(lambda a: (probe.function(a), probe.gradients(a)))(arrays)
    assert_allclose(loss, probe.reference(definitions.widen(arrays)), 1e-5, 1e-6)
    scale = 1 + np.abs(loss).max()  # The probe's sine turns the loss's rounding into a factor.
    expected = [probe.expected(S), probe.expected(T)]
    assert_allclose(probe.slopes_from(gradients), expected, 1e-4, 2e-6 * scale**2)


def call(name, rows, labels, **options):
    """Any labelled loss on rows of three classes."""
    if name == "linear_cross_entropy":
        return jaxops.linear_cross_entropy(rows, np.eye(3, dtype="f"), labels, **options)
    return getattr(jaxops, name)(rows, labels, **options)


GOOD_ROW = [0.2, 0.3, 0.5]


@pytest.mark.parametrize("name", LABELLED)
@pytest.mark.parametrize(
    ("label", "options"),
    [
        (-100, {"ignore_index": -100}),
        (99, {"sample_weights": np.array([False, True])}),
        (0, {"sample_weights": np.array([0.0, 1.0])}),
        (0, {"class_weights": np.array([0.0, 1.0, 1.0])}),
    ],
    ids=["ignored", "masked", "weightless", "weightless class"],
)
def test_a_masked_sample_adds_exactly_nothing(name, label, options):
    run = quick_jit(jax.value_and_grad(lambda x: call(name, x, np.array([label, 1]), **options)))
    loss, gradient = run(np.float32([GOOD_ROW, GOOD_ROW]))
    assert loss > 0
    assert_array_equal(gradient[0], 0)
    for row in ([nan] * 3, [inf] * 3, [-inf] * 3, [-inf, inf, 0], [0, nan, 1]):
        spoilt = run(np.float32([row, GOOD_ROW]))
        assert_array_equal(spoilt[0], loss)
        assert_array_equal(spoilt[1], gradient)


@pytest.mark.parametrize("classes", [3, 4096])
@pytest.mark.parametrize("options", [{}, {"label_smoothing": 0.1, "z_loss": 0.1, "softcap": 5.0}])
def test_a_masked_nan_reaches_no_gradient_at_any_size(classes, options):
    """On JAX 0.10 the maximum of a large array skips a NaN."""

    def loss(logits, weights, class_weights, options):
        labels = np.zeros(len(logits), int)
        return jaxops.cross_entropy(
            logits, labels, sample_weights=weights, class_weights=class_weights, **options
        )

    logits = np.float32(np.random.default_rng(0).normal(size=(64, classes)))
    logits[0], logits[1, 0], logits[2, 1] = nan, nan, nan
    weights, shared = np.float32(np.arange(64) > 2), (np.ones(classes, "f"), options)
    run = quick_jit(jax.value_and_grad(loss, (0, 1, 2, 3)))
    value, (d_logits, d_weights, *d_shared) = run(logits, weights, *shared)
    assert_array_equal(d_logits[:3], 0)
    assert np.isfinite(d_weights).all()
    assert_allclose(d_weights[:3], -value / 61, 1e-5)  # Only through the mean's divisor.
    found = (value, d_logits[3:], d_weights[3:], d_shared)
    without_them = run(logits[3:], weights[3:], *shared)
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(without_them), strict=True):
        assert_allclose(a, b, 1e-4, 1e-6)


@pytest.mark.parametrize("axis", [0, 1])
def test_large_logits_without_a_gradient(axis):
    """They are summed by another formula, which stores nothing."""
    logits = np.float32(np.random.default_rng(0).normal(0, 3, (65, 2**16)))
    labels = np.arange(65) * 1000
    logits[0, 0], logits[1, [5, 1000]] = 50, 50
    shifted = np.float64(logits) - logits[np.arange(65), labels, None]
    shifted[np.arange(65), labels] = -inf
    expected = np.log1p(np.exp(shifted).sum(-1))
    logits[2, [5, 6, 2000]], logits[3, 3000], logits[4, 4000] = inf, inf, -inf
    logits[5, 9], logits[6, 6000], logits[7] = nan, nan, nan
    labels[7:9] = -100, 2**16
    expected[2:9] = np.log(3), 0, inf, nan, nan, 0, nan
    options = {"reduction": "none", "ignore_index": -100, "axis": axis}
    run = jax.jit(lambda logits, labels: jaxops.cross_entropy(logits, labels, **options))
    assert_allclose(run(np.moveaxis(logits, 1, axis), labels), expected, 3e-6)


@pytest.mark.parametrize("name", LABELLED)
def test_a_weight_of_zero_keeps_its_gradient(name):
    rows, labels = np.float32([GOOD_ROW, GOOD_ROW]), np.array([0, 2])
    reference = definitions.nll_loss if name == "nll_loss" else definitions.cross_entropy
    each = reference(np.float64(rows), labels, reduction="none")
    gradient = quick_jit(jax.grad(lambda w: call(name, rows, labels, sample_weights=w)))
    assert_allclose(gradient(np.float32([0, 1])), [each[0] - each[1], 0], atol=1e-6)


@pytest.mark.parametrize("name", LABELLED)
def test_a_traced_bad_label_spoils_only_its_sample(name):
    def run(x, labels):
        losses, pull = jax.vjp(lambda x: call(name, x, labels, reduction="none"), x)
        return losses, pull(jnp.ones(3))[0]

    losses, gradient = quick_jit(run)(np.float32([GOOD_ROW] * 3), np.array([-1, 3, 2]))
    assert_array_equal(np.isnan(losses), [True, True, False])
    assert_array_equal(np.isnan(gradient), [[True] * 3, [True] * 3, [False] * 3])


@pytest.mark.parametrize("name", LABELLED)
def test_no_samples(name):
    run = quick_jit(jax.value_and_grad(lambda x: call(name, x, np.zeros(0, int))))
    loss, gradient = run(np.zeros((0, 3), "f"))
    assert (loss, gradient.shape) == (0, (0, 3))


def test_ignore_index_is_compared_by_value():
    logits = np.zeros((1, 200), "f")
    loss = jaxops.cross_entropy(logits, np.uint8([156]), ignore_index=-100)
    assert_allclose(loss, np.log(200), 1e-6)
    ignoring = jax.jit(lambda labels: jaxops.cross_entropy(logits, labels, ignore_index=-100))
    assert np.isnan(ignoring(np.uint32([2**32 - 100])))


def test_a_wide_label_does_not_wrap_into_a_class():
    with pytest.raises(ValueError, match="4294967297"):
        jaxops.cross_entropy(np.zeros((1, 3)), np.int64([2**32 + 1]))


def test_nll_of_float16_has_its_own_floor():
    loss, gradient = jax.value_and_grad(jaxops.nll_loss)(np.float16([0, 1]), 0)
    assert (loss.dtype, gradient.dtype) == (np.float32, np.float16)
    assert_allclose(loss, -np.log(6.104e-5), 1e-6)
    assert_allclose(gradient, [-1 / 6.104e-5, 0], 1e-3)


def test_nll_forward_mode_uses_the_same_rule_under_the_clamp():
    slopes = jax.jacfwd(jaxops.nll_loss)(np.float32([1e-9, 1]), 0)
    assert_allclose(slopes, [-1e9, 0], 1e-6)


def test_a_mean_does_not_overflow():
    x = np.full((4, 1), -3e38, "f")
    assert_allclose(jaxops.nll_loss(x, np.zeros(4, int), log_probs=True), 3e38, 1e-6)


def test_softcap_keeps_masked_classes():
    def loss(logits, softcap):
        return jaxops.cross_entropy(logits, 1, softcap=softcap)

    value, gradients = quick_jit(jax.value_and_grad(loss, (0, 1)))(np.float32([-inf, 0, 0]), 5.0)
    assert_allclose([value, *gradients[0], gradients[1]], [np.log(2), 0, -0.5, 0.5, 0], 1e-6)


def test_cross_entropy_keeps_its_accuracy_over_many_classes():
    logits = np.float32(np.random.default_rng(0).normal(0, 3, (4, 50_000)))
    labels = np.append(logits[:2].argmax(-1), [0, 1])
    logits[0, labels[0]] = 40
    expected = definitions.cross_entropy(np.longdouble(logits), labels, reduction="none")
    expected[0] = np.exp(np.delete(np.float64(logits[0]), labels[0]) - 40).sum()
    assert_allclose(
        jaxops.cross_entropy(logits, labels, reduction="none"), np.float64(expected), 2e-6
    )


def test_binary_cross_entropy_limits():
    logits, labels = np.float32([inf, -inf, inf, -inf, 30]), np.float32([1, 0, 0, 1, 1])
    loss = jaxops.binary_cross_entropy_with_logits
    losses, pull = jax.vjp(lambda z: loss(z, labels, reduction="none"), logits)
    assert_allclose(losses, [0, 0, inf, inf, np.exp(-30)], 1e-6)
    assert_allclose(pull(jnp.ones(5))[0], [0, 0, 1, -1, -np.exp(-30)], 1e-6)


def test_binary_cross_entropy_masks_anything():
    def loss(logits):
        labels, mask = np.float32([1, -100, nan, 1]), np.array([False, False, False, True])
        return jaxops.binary_cross_entropy_with_logits(logits, labels, sample_weights=mask)

    value, gradient = jax.value_and_grad(loss)(np.float32([nan, 1, -inf, 0]))
    assert_allclose([value, *gradient], [np.log(2), 0, 0, 0, -0.5], 1e-6)
