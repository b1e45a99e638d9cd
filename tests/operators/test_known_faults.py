"""Inputs on which other libraries fail or have failed. The figures are from 40-digit arithmetic."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy import inf, nan
from numpy.testing import assert_allclose, assert_array_equal

import jaxops
from catalog import definitions
from jaxops._testing.compiling import quick_jit
from tests.contract.rows import assert_close


def check(f, x, value=None, gradient=None, dtype=jnp.float32, rtol=4e-6):
    x = jnp.array(x, dtype)
    if value is not None:
        assert_allclose(np.float64(f(x)), value, rtol)
    if gradient is not None:
        assert_allclose(np.float64(jax.grad(lambda x: f(x).sum())(x)), gradient, rtol)


def test_softplus_with_a_negative_beta():
    check(lambda x: jaxops.softplus(x, beta=-1), 2, -0.126928, 0.119203)


def test_softplus_is_still_curved_at_its_threshold():
    check(lambda x: jaxops.softplus(x, threshold=1), [1, 1.5], [1.313262, 1.5], [0.731059, 1])


def test_softplus_does_not_overflow_in_the_other_branch():
    check(lambda x: jaxops.softplus(x, 1e30, 1e30), [0.5, -1, 2], [0.5, 0, 2], [1, 0, 1])


def test_softplus_tails():
    check(jaxops.softplus, -30, 9.357623e-14, 9.357623e-14)
    check(jax.grad(jaxops.softplus), 17, gradient=4.139937e-8)


def test_softplus_curvature_at_zero():
    check(jax.grad(lambda x: jaxops.softplus(x, beta=3)), 0, 0.5, 0.75)


def test_softplus_has_no_half_precision_intermediate():
    check(lambda x: jaxops.softplus(x, beta=100), 1000, 1000, dtype=jnp.float16)


def test_softplus_beta_has_a_gradient():
    check(lambda beta: jaxops.softplus(1, beta), 2, gradient=-0.0913335)


def test_leaky_relu_with_a_negative_slope():
    check(lambda x: jaxops.leaky_relu(x, alpha=-2), [-1, 0, 1], [2, 0, 1], [-2, 1, 1])


def test_hard_sigmoid_has_no_half_slopes():
    check(lambda x: jaxops.hard_sigmoid(x, 1 / 6), [-4, -3, -2.97, 3], gradient=[0, 0, 1 / 6, 0])


def test_dropout_of_everything_is_exactly_zero():
    check(lambda x: jaxops.dropout(x, jax.random.key(0), 1.0), [inf, nan], [0, 0], [0, 0])


def test_dropout_refuses_a_negative_rate():
    with pytest.raises(ValueError, match="rate"):
        jaxops.dropout(jnp.ones(3), jax.random.key(0), -0.5)


def test_dropout_takes_a_traced_rate():
    drop = jax.vmap(lambda rate: jaxops.dropout(jnp.ones(64), jax.random.key(0), rate))
    assert_array_equal(drop(jnp.array([0.0, 0.5, 1.0])).max(-1), [1, 2, 0])


def test_nll_learns_under_its_clamp():
    check(lambda p: jaxops.nll_loss(p, np.array([0])), [[0, 1]], 16.118096, [[-1e10, 0]])


@pytest.mark.parametrize(
    ("dtype", "value", "slope"), [(jnp.bfloat16, 16.118096, -1e10), (jnp.float16, 9.703981, -16383)]
)
def test_only_float16_has_a_higher_floor(dtype, value, slope):
    check(lambda p: jaxops.nll_loss(p, 0), [0, 1], value, dtype=dtype)
    check(lambda p: jaxops.nll_loss(p, 0), [0, 1], gradient=[slope, 0], dtype=dtype, rtol=2**-8)


def test_nll_ignores_unlabelled_infinities():
    check(lambda x: jaxops.nll_loss(x, np.array([1]), log_probs=True), [[-inf, 0]], 0, [[0, -1]])


def test_nll_with_every_label_ignored():
    check(lambda p: jaxops.nll_loss(p, np.array([7]), ignore_index=7), [[0.5, 0.5]], 0, [[0, 0]])


def test_nll_mean_counts_all_axes():
    labels = np.arange(6).reshape(2, 3) % 4
    expected = -np.eye(4)[labels] / 6
    check(lambda x: jaxops.nll_loss(x, labels, log_probs=True), -np.ones((2, 3, 4)), 1, expected)


def test_nll_counts_and_sums_in_float32():
    x, labels = np.full((70_000, 2), -10), np.zeros(70_000, int)
    check(lambda x: jaxops.nll_loss(x, labels, log_probs=True), x, 10, dtype=jnp.float16)


def test_a_negative_label_does_not_wrap():
    logits, labels = jnp.zeros((1, 128)), jnp.array([-100])
    with pytest.raises(ValueError, match="ignore_index=-100"):
        jaxops.cross_entropy(logits, labels)
    value, gradient = jax.jit(jax.value_and_grad(jaxops.cross_entropy))(logits, labels)
    assert np.isnan(value)
    assert np.isnan(gradient).all()


def test_cross_entropy_of_huge_logits():
    check(lambda z: jaxops.cross_entropy(z, 0), [1e8, 1e8], 0.693147, [-0.5, 0.5])


def test_a_tiny_cross_entropy():
    check(lambda z: jaxops.cross_entropy(z, 0), [20, 0], 2.061154e-9, [-2.061154e-9, 2.061154e-9])


def test_cross_entropy_of_bfloat16_is_computed_in_float32():
    check(lambda z: jaxops.cross_entropy(z, 0), [20, 16], 0.01814993, dtype=jnp.bfloat16)


def test_a_masked_class_without_target_mass():
    target = np.array([0.0, 1.0, 0.0])
    check(lambda z: jaxops.cross_entropy(z, target), [-inf, 0, 0], 0.693147, [0, -0.5, 0.5])


@pytest.mark.parametrize("filler", [-inf, inf, nan])
def test_an_ignored_row_has_no_gradient(filler):
    def loss(z):
        return jaxops.cross_entropy(z, np.array([-100, 0]), ignore_index=-100)

    check(loss, [[filler, filler], [0, 0]], 0.693147, [[0, 0], [-0.5, 0.5]])


def test_cross_entropy_options_together():
    options = {"ignore_index": -100, "class_weights": np.array([0.2, 0.3]), "label_smoothing": 0.1}
    labels = np.array([-100, 1])
    check(lambda z: jaxops.cross_entropy(z, labels, **options), [[1, 2], [3, 0.4]], 2.540451)


def test_sigmoid_slope_is_not_from_the_rounded_value():
    check(jaxops.sigmoid, 7, gradient=9.10e-4, dtype=jnp.bfloat16, rtol=2**-8)


def test_tanh_slope_does_not_cancel():
    check(jaxops.tanh, 10, gradient=8.244614e-9)


def test_gelu_tail_does_not_cancel():
    check(lambda x: jaxops.gelu(x, approximate=False), -5.5, -1.044426e-7)


@pytest.mark.parametrize("f", [jaxops.silu, jaxops.mish, jaxops.gelu])
def test_limits_at_minus_infinity(f):
    assert_array_equal(jax.value_and_grad(f)(-inf), (0, 0))


def test_tanh_shrink_near_zero():
    check(jaxops.tanh_shrink, 1e-3, 3.333332e-10)


def test_log_softmax_near_zero():
    check(jaxops.log_softmax, [20, 0], [-2.061154e-9, -20])


def test_gelu_refuses_a_string():
    with pytest.raises(TypeError, match="approximate=False"):
        jaxops.gelu(1.0, approximate="none")


LOSSES = {
    "nll_loss": lambda z, **options: jaxops.nll_loss(z, np.arange(4), log_probs=True, **options),
    "cross_entropy": lambda z, **options: jaxops.cross_entropy(z, np.arange(4), **options),
    "soft": lambda z, **options: jaxops.cross_entropy(z, np.eye(4), **options),
    "binary": lambda z, **options: jaxops.binary_cross_entropy_with_logits(z, np.eye(4), **options),
    "distillation": lambda z, **options: jaxops.distillation_loss(z, np.eye(4), **options),
    "head": lambda z, **options: jaxops.linear_cross_entropy(z, np.eye(4), np.arange(4), **options),
    "distilling head": lambda z, **options: jaxops.linear_distillation_loss(
        z, *[np.eye(4)] * 3, **options
    ),
}
LOGITS = np.linspace(-3, 1, 16, dtype="f").reshape(4, 4) ** 2


@pytest.mark.parametrize("name", LOSSES)
def test_a_mean_over_weights_that_cancel(name):
    weights = np.float32([0.3, -0.1, -0.7, 0.5])
    with pytest.raises(ValueError, match='reduction="sum"'):
        LOSSES[name](LOGITS, sample_weights=weights)
    traced = jax.value_and_grad(lambda z, weights: LOSSES[name](z, sample_weights=weights))
    value, gradient = quick_jit(traced)(LOGITS, weights)
    assert np.isnan(value)
    assert np.isnan(gradient).any()


@pytest.mark.parametrize("name", LOSSES)
def test_a_mean_does_not_depend_on_the_size_of_its_weights(name):
    f = quick_jit(jax.value_and_grad(lambda z, w: LOSSES[name](z, sample_weights=w)))
    expected = f(LOGITS, np.ones(4, "f"))
    for size in (2e37, 3e38, 1e-37):
        assert_close(f(LOGITS, np.full(4, size, "f")), expected, 1e-6)


@pytest.mark.parametrize("name", ["cross_entropy", "head"])
def test_a_huge_cap_changes_nothing(name):
    check(
        lambda z: LOSSES[name](z, softcap=1e38),
        LOGITS,
        definitions.cross_entropy(LOGITS, np.arange(4)),
    )


def test_integer_one_hot_labels():
    with pytest.raises(ValueError, match=r"argmax.*floats"):
        jaxops.cross_entropy(LOGITS, np.eye(4, dtype=int))


def head_on(logits, label=0, **options):
    """The logits are the bias, where an infinity is no factor of a product."""
    x, kernel = np.zeros(1, "f"), np.zeros((1, len(logits)), "f")
    return jaxops.linear_log_probs(x, kernel, label, bias=logits, return_stats=True, **options)


def test_entropy_with_a_masked_class():
    logits, gradient = [0, np.log(3), -inf], [0.205990, -0.205990, 0]
    check(lambda z: head_on(z)[1].entropy, logits, 0.562335, gradient)


def test_a_tiny_entropy():
    check(lambda z: head_on(z, 1)[1].entropy, [20, 0], 4.328423e-8, [-4.122307e-8, 4.122307e-8])


def test_the_temperature_reaches_every_statistic():
    gradient = [-1.959258, 1.964115, -0.00485652]
    check(lambda z: head_on(z, 1, temperature=0.5)[0], [2, 0, -1], -4.020581, gradient)
    check(lambda z: head_on(z, 1, temperature=0.5)[1].entropy, [2, 0, -1], 0.106921)


@pytest.mark.parametrize(
    ("beta", "expected"),
    [(0, 0.368064), (0.25, 0.071881), (0.5, 0.101749), (0.75, 0.083303), (1, 0.510826)],
)
def test_the_mixtures_weights(beta, expected):
    check(
        lambda z: jaxops.distillation_loss(z, np.log([0.9, 0.1]), beta=beta),
        [0, 0],
        expected,
        rtol=1e-5,
    )


def test_a_class_that_the_teacher_rules_out():
    teacher = np.array([0, 0, -inf])
    check(
        lambda z: jaxops.distillation_loss(z, teacher), [0, 0, 0], 0.405465, [-1 / 6, -1 / 6, 1 / 3]
    )


def test_smoothing_passes_over_padding():
    options = {"where": np.array([True, True, False]), "label_smoothing": 0.1}
    check(
        lambda z: jaxops.cross_entropy(z, 0, **options),
        [1, 2, nan],
        1.263262,
        [-0.681059, 0.681059, 0],
    )


def test_a_focal_loss_at_certainty():
    check(lambda z: jaxops.cross_entropy(z, 0, focal_gamma=0.5), [200, 0], 0, [0, 0])
    check(lambda z: jaxops.binary_cross_entropy_with_logits(z, 1, focal_gamma=0.5), 200, 0, 0)


def test_a_variance_does_not_cancel():
    expected = [-1.069042, -0.267260, 1.336302]
    check(lambda x: jaxops.layer_norm(x, epsilon=1e-5), [30000, 30001, 30003], expected)


def test_squares_do_not_overflow():
    check(jaxops.rms_norm, [300, -400], [0.848528, -1.131371], dtype=jnp.float16, rtol=2**-11)
    check(jaxops.rms_norm, [3e25, -4e25], [0.848528, -1.131371])


def test_the_offset_is_added_in_float32():
    scale = jnp.full(2, 2**-8, jnp.bfloat16)
    expected = [0.201172, 1.40625]
    check(lambda x: jaxops.rms_norm(x, scale, scale_offset=1), [1, 7], expected, dtype=jnp.bfloat16)


def test_a_negative_lambd_shrinks_as_in_onnx():
    """ONNX asks first whether `x < -lambd`."""
    assert_allclose(jaxops.shrink(np.float32([0.5, 1, 2]), -1.0, 0.25), [0.75, 0.75, 1.75])


def test_the_range_of_a_probability_is_the_same_when_traced():
    p, labels = np.float32([[-0.002], [-0.001], [1.01], [1.02]]), np.zeros(4, int)
    losses = jax.jit(lambda p: jaxops.nll_loss(p, labels, reduction="none"))(p)
    assert_allclose(losses, [np.nan, 16.118096, -0.00995033, np.nan], 1e-5)
    assert_allclose(jaxops.nll_loss(p[1:3], labels[:2], reduction="none"), losses[1:3], 1e-6)


@pytest.mark.parametrize(("p", "slope"), [(0.5, -2), (1e-8, -1e8), (0.0, -1e10)])
def test_the_nll_has_the_rules_slope_without_the_rule(p, slope):
    with jaxops.plain():
        assert_allclose(jax.grad(jaxops.nll_loss)(np.float32([p]), 0), [slope], 1e-6)


@pytest.mark.parametrize(("label", "sign"), [(1, 1), (0.0, -1), (True, 1)])
def test_one_number_as_the_binary_label(label, sign):
    logits = np.float32([[-2, 0], [1, 30]])
    losses = np.logaddexp(0, -sign * np.float64(logits))
    loss = functools.partial(jaxops.binary_cross_entropy_with_logits, logits)
    np.testing.assert_allclose(loss(label), losses.mean(), 1e-6)
    np.testing.assert_allclose(loss(label, reduction="none"), losses, 1e-6)
    with pytest.raises(ValueError, match="`labels` must be in"):
        loss(2, sample_weights=np.ones(2))


@pytest.mark.parametrize("loss", [jaxops.nll_loss, jaxops.cross_entropy])
@pytest.mark.parametrize(
    ("scores", "labels", "remedy"),
    [
        ([[0.9], [0.2]], [1, 0], "binary_cross_entropy_with_logits"),
        ([[0.9], [0.2]], [[1], [0]], "binary_cross_entropy_with_logits"),
        ([[0.9, 0.1], [0.2, 0.8]], [1, 2], "subtract 1"),
    ],
)
def test_no_error_advises_to_ignore_real_samples(loss, scores, labels, remedy):
    with pytest.raises(ValueError, match=remedy) as raised:
        loss(np.float32(scores), np.int32(labels))
    assert "ignore_index" not in str(raised.value)


def test_the_form_that_the_manual_teaches_learns_from_a_confident_mistake():
    def loss(z):
        return jaxops.nll_loss(jaxops.log_softmax(z), np.int32(1), log_probs=True)

    value, gradient = jax.value_and_grad(loss)(np.float32([40, 0]))
    assert (value, *gradient) == (40, 1, -1)
