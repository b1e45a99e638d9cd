"""Every public argument has a case in which it changes the result, and that result is right."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
import jaxops.linen
import jaxops.nnx
from catalog.definitions import is_float
from catalog.probe import Probe, S, T
from jaxops._testing.compiling import quick_jit
from jaxops.testing import check_operator
from tests.contract import rows
from tests.contract.argument_cases import FUNCTIONS, MODULES, STAND_INS, parameters_of
from tests.contract.rows import assert_close

pytestmark = pytest.mark.slow
# These choose how, where or under what name a result is computed. Other tests watch them.
SAME_RESULT = {
    *("keep", "precision", "optimize", "chunk_size", "implementation", ".out_sharding", "module"),
    *("use_fast_variance", "force_float32_reductions", "learnable", "parent", "name"),
    *(f"{name}_metadata" for name in ("kernel", "bias", "scale", "embedding", "negative_slope")),
}
ALSO_THE_SAME = {
    "linear": {"axis_name"},  # A split vocabulary gives the same loss.
    "Linear": {"axis_name"},
    "PReLU": {"num_features"},  # The slopes start equal.
    "nnx.GroupNorm": {"reduction_axes"},  # Flax's is wrong. The norms' tests take Linen's.
    "Softplus": {"param_dtype"},  # It serves `learnable`.
}
TOLERANCE = 1e-5


def every(subjects):
    def marks(subject):
        is_split = any("axis_index_groups" in case for case in cases_of(subject))
        return [pytest.mark.mesh] * is_split

    cases = [pytest.param(subject, id=subject.name, marks=marks(subject)) for subject in subjects]
    return pytest.mark.parametrize("subject", cases)


def cases_of(subject):
    """They are shared, so each keeps what this subject takes, in the installed version."""
    return [{k: v for k, v in case.items() if k in subject.parameters} for case in subject.cases]


def as_vector(results, xp=np):
    vector = xp.concatenate([xp.ravel(y).astype(float) for y in jax.tree.leaves(results)])
    return xp.where(vector == -np.inf, -9, vector)


def dtypes(results):
    return [jnp.result_type(y) for y in jax.tree.leaves(results)]


def changes_the_result(subject, case, name, result):
    try:
        with np.errstate(all="ignore"):
            other = subject.reference(**{k: v for k, v in case.items() if k != name})
    except Exception:  # The case cannot do without it.
        return True
    a, b = as_vector(result), as_vector(other)
    if a.shape != b.shape or dtypes(result) != dtypes(other):
        return True
    return not np.abs(a - b).max() <= 3 * TOLERANCE * np.abs(a).max(initial=1)


@every(FUNCTIONS + STAND_INS + MODULES)
def test_every_argument_changes_a_result(subject):
    open_names = subject.parameters - SAME_RESULT
    open_names -= {
        n for part, names in ALSO_THE_SAME.items() if part in subject.name for n in names
    }
    for case in cases_of(subject):
        result = subject.reference(**case)
        given = open_names & case.keys()
        open_names -= {name for name in given if changes_the_result(subject, case, name, result)}
    assert not open_names


def test_everything_public_is_a_subject():
    covered = {subject.ours for subject in FUNCTIONS + STAND_INS}
    assert {getattr(jaxops, n) for n in set(jaxops.__all__) - rows.NOT_OPERATORS} <= covered
    modules = {subject.name for subject in MODULES}
    for home in (jaxops.nn, jaxops.nnx, jaxops.linen):
        for name in home.__all__:
            found = getattr(home, name)
            if not getattr(found, "__module__", "").startswith("jaxops"):
                continue
            if isinstance(found, type):  # Attention's classes are Flax's, around our function.
                assert f"{home.__name__}.{name}" in modules or "Attention" in name
            else:
                assert found in covered or parameters_of(found) == {"x"}


def is_array(value):
    return isinstance(value, np.ndarray | np.generic)


def assert_value_and_gradients(ours, reference, case):
    """Both functions take the case's arrays of floats."""
    floats = {k: v for k, v in case.items() if is_array(v) and is_float(v)}
    probe = Probe(ours, reference, floats, step=1e-5)
    y, gradients = quick_jit(lambda floats: (ours(floats), probe.gradients(floats)))(floats)
    assert_close(y, reference(floats), TOLERANCE)
    if "dtype" not in case:  # Finite differences cannot see through a rounding.
        assert_close(probe.slopes_from(gradients), [probe.expected(S), probe.expected(T)])


@every(FUNCTIONS)
def test_a_function_and_its_gradients(subject):
    for case in cases_of(subject):
        assert_value_and_gradients(
            lambda floats, case=case: as_vector(subject.ours(**case | floats), jnp),
            lambda floats, case=case: as_vector(subject.reference(**case | floats)),
            case,
        )


def check_vmap(subject, case, names):
    def ours(*arrays):
        return subject.ours(**case | dict(zip(names, arrays, strict=True)))

    report = check_operator(ours, *(case[name] for name in names), skip=rows.all_checks_but("vmap"))
    assert report.outcomes["vmap"] == "passed"


@every(FUNCTIONS)
def test_vmap_over_each_argument_alone(subject):
    for case in cases_of(subject):
        check_vmap(subject, case, [name for name, value in case.items() if is_array(value)])


def test_vmap_over_the_weights_of_log_probabilities_alone():
    subject = next(subject for subject in FUNCTIONS if subject.name == "nll_loss")
    check_vmap(subject, cases_of(subject)[1], ["x", "class_weights"])


def test_vmap_over_a_heads_options_alone():
    subject = next(subject for subject in FUNCTIONS if subject.name == "linear_distillation_loss")
    check_vmap(subject, cases_of(subject)[0], ["bias", "teacher_bias", "where"])


@every(STAND_INS + MODULES)
def test_a_stand_in_or_a_module(subject):
    cases = cases_of(subject)
    if any("axis_index_groups" in case for case in cases):  # These compile themselves.
        found = [subject.ours(**case) for case in cases]
    else:
        found = quick_jit(lambda: [subject.ours(**case) for case in cases])()
    for case, result in zip(cases, found, strict=True):
        expected = subject.reference(**case)
        is_half = (
            any(dtype.itemsize == 2 for dtype in dtypes(result)) or "force_fp32_for_softmax" in case
        )
        assert_close(as_vector(result), as_vector(expected), 2**-6 if is_half else TOLERANCE)
        if not isinstance(jax.tree.leaves(expected)[0], np.ndarray | np.generic):
            assert dtypes(result) == dtypes(expected)
