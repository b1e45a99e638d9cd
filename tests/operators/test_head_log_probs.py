"""`linear_log_probs` with a temperature per sequence, or several labels per token."""

import functools

import jax
import numpy as np
import pytest

import jaxops
from catalog import definitions
from catalog.probe import Probe, S, T
from jaxops._testing.compiling import quick_jit
from tests.contract.rows import assert_close, case
from tests.operators.head_cases import HIDDEN, PLANS, TOKENS, WORDS, with_every_option
from tests.operators.head_shapes import array, head_arrays, temporary_bytes
from tests.platforms import cpu_only, four_devices, variants_of


def arguments(plan="recompute"):
    op = with_every_option("linear_log_probs", plan, np.random.default_rng(5))
    return op.arguments | op.options


def check(given, trained, result=lambda y: y, platform="cpu"):
    probe = Probe(
        lambda some: result(jaxops.linear_log_probs(**given | some)),
        lambda some: result(definitions.linear_log_probs(**definitions.widen(given) | some)),
        {key: given[key] for key in trained.split()},
    )
    with variants_of(platform):
        y, gradients = quick_jit(lambda a: (probe.function(a), probe.gradients(a)))(probe.arguments)
    assert_close(y, probe.reference({}))
    assert_close(probe.slopes_from(gradients), [probe.expected(S), probe.expected(T)])


def temperatures(*shape):
    return np.float32(np.random.default_rng(0).uniform(0.5, 2, shape))


@pytest.mark.parametrize(
    ("shape", "plan", "trained"),
    [
        case(shape, plan, trained, always=(shape, plan) == ((TOKENS[0], 1), "recompute"))
        for shape in [(TOKENS[0], 1), (1, TOKENS[1]), TOKENS, (1, 1)]
        for plan, trained in [("store", "x kernel"), ("recompute", "temperature x kernel")]
    ],
)
def test_a_temperature_for_each_sequence_or_token(shape, plan, trained):
    overlapping = {"chunk_size": 12} if plan == "recompute" else {}
    check(arguments(plan) | overlapping | {"temperature": temperatures(*shape)}, trained)


def test_a_bad_temperature_is_refused_or_spoils_its_own_sequence():
    given = arguments()
    for wrong in temperatures(TOKENS[1]), temperatures(3, 1), -temperatures(TOKENS[0], 1):
        with pytest.raises(ValueError, match="`temperature`"):
            jaxops.linear_log_probs(**given | {"temperature": wrong})
    traced = quick_jit(lambda t: jaxops.linear_log_probs(**given | {"temperature": t}))
    is_nan = np.isnan(traced(np.float32([[1], [-1], [2], [3]])))
    assert is_nan[1].all()
    assert not is_nan[[0, 2, 3]].any()


@cpu_only
def test_the_gradient_of_a_temperature_per_token_holds_no_logits():
    x, kernel, labels = head_arrays(2048, 16, 32768)

    def score(temperature, x, kernel, labels):
        return jaxops.linear_log_probs(x, kernel, labels, temperature=temperature).sum()

    assert temporary_bytes(jax.grad(score), array(2048), x, kernel, labels) < 2048 * 32768 * 4 / 2


def several_labels(given, count=5):
    """Some repeat, some are ignored, and at some tokens all are."""
    rng = np.random.default_rng(1)
    labels = rng.choice(np.flatnonzero(given["where"]), (*TOKENS, count))
    labels[..., -1] = labels[..., 0]
    labels[(rng.random(labels.shape) < 0.2) | (given["labels"] == -100)[..., None]] = -100
    return given | {"labels": np.int32(labels)}


@pytest.mark.parametrize(
    ("plan", "count", "platform"),
    [
        case(plan, count, platform, always=(plan, count, platform) == ("store", 5, "cpu"))
        for plan in PLANS
        for count, platform in [(1, "cpu"), (5, "cpu"), (WORDS + 2, "gpu")]
    ],
)
def test_several_labels_per_token(plan, count, platform):
    check(several_labels(arguments(plan), count), "x kernel bias", platform=platform)


@pytest.mark.parametrize(
    "used", [case(u, always=len(u) > 1) for u in [(0,), (1,), (2,), (0, 1, 2)]]
)
def test_the_statistics_of_several_labels(used):
    given = several_labels(arguments()) | {"return_stats": True}
    given["temperature"] = temperatures(TOKENS[0], 1)
    expected = definitions.linear_log_probs(**definitions.widen(given))
    assert_close(jaxops.linear_log_probs(**given), expected)

    def result(pair):
        return sum(pair[1][i].reshape(*TOKENS, -1).mean(-1) for i in used)

    check(given, "temperature x kernel", result)


def test_the_gradient_of_a_sure_class_among_several_does_not_cancel():
    logits, labels = np.float32([[30, 0, 1]]), np.int32([[0, 0]])
    gradient = jax.grad(lambda z: jaxops.linear_log_probs(z, np.eye(3), labels).sum())(logits)
    rivals = np.exp([-30.0, -29.0])
    np.testing.assert_allclose(gradient[0], 2 * np.array([rivals.sum(), *-rivals]), 1e-5)


def test_a_bad_label_among_several_is_refused_or_nan():
    x, kernel, labels = np.ones((2, 3)), np.ones((3, 4)), np.int32([[0, 1], [2, 4]])
    for wrong in labels, labels[:, :0], labels[:1]:
        with pytest.raises(ValueError, match="`labels` must"):
            jaxops.linear_log_probs(x, kernel, wrong)
    traced = quick_jit(jaxops.linear_log_probs)(x, kernel, labels)
    np.testing.assert_array_equal(np.isnan(traced), labels == 4)


@pytest.mark.mesh
@cpu_only
@pytest.mark.parametrize("kind", [case(k, always=False) for k in ("Auto", "Explicit", "Manual")])
def test_several_labels_a_temperature_and_an_adapter_on_a_mesh(kind):
    given, rng = several_labels(arguments()), np.random.default_rng(0)
    given |= {"temperature": temperatures(TOKENS[0], 1)}
    given |= {"a": np.float32(rng.normal(size=(HIDDEN, 2))), "b": temperatures(2, WORDS)}
    specs = dict.fromkeys(("x", "labels", "temperature"), jax.P("d")) | {"a": jax.P()}
    specs |= {"kernel": jax.P(*("m", None)[:: 1 if given["transposed"] else -1])}
    specs |= {"b": jax.P(None, "m")}
    axis_type = getattr(jax.sharding.AxisType, kind.replace("Manual", "Auto"))
    mesh = jax.sharding.Mesh(np.reshape(four_devices(), (2, 2)), ("d", "m"), (axis_type,) * 2)

    def call(f, some, **options):
        every = given | some | options
        return f(low_rank=(every.pop("a"), every.pop("b")), **every)

    ours = functools.partial(call, jaxops.linear_log_probs)
    if kind == "Manual":
        ours = functools.partial(ours, axis_name="m")
        ours = jax.shard_map(ours, mesh=mesh, in_specs=(specs,), out_specs=jax.P("d"))
    arrays = {name: given[name] for name in specs}
    probe = Probe(ours, functools.partial(call, definitions.linear_log_probs), arrays)
    with jax.set_mesh(mesh):
        step = quick_jit(lambda a: (ours(a), probe.gradients(a)))
        y, gradients = jax.device_get(step(jax.device_put(arrays, specs)))
    assert_close(y, probe.reference(definitions.widen(arrays)))
    assert_close(probe.slopes_from(gradients), [probe.expected(S), probe.expected(T)])


def test_a_statistic_has_no_slope_in_the_class_weights():
    def entropy(class_weights):
        options = {"class_weights": class_weights, "label_smoothing": 0.1, "return_stats": True}
        return jaxops.linear_cross_entropy(np.arange(3.0), np.eye(3), 0, **options)[1].entropy

    np.testing.assert_array_equal(quick_jit(jax.grad(entropy))(np.ones(3)), 0)


@pytest.mark.parametrize("return_stats", [False, True])
def test_an_axis_of_one_label_stays(return_stats):
    z, labels = np.float32([[2, 0, -1], [0, 1, 3]]), np.int32([[1], [2]])
    found = jaxops.linear_log_probs(z, np.eye(3), labels, return_stats=return_stats)
    expected = np.take_along_axis(np.log(definitions.softmax(z)), labels, 1)
    if return_stats:
        found, stats = found
        assert [each.shape for each in stats] == [(2, 1), (2,), (2,), (2,)]
    assert_close(found, expected, 1e-6)
