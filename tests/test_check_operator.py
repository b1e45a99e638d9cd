"""`check_operator` must name each planted fault, and raise no false alarm."""

import functools
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxops
from catalog.activations import ACTIVATIONS
from jaxops.testing import check_operator, hard_inputs
from tests.contract.rows import CHECKS, all_checks_but, case

X = np.float32([[0.3, -1.2, 2.0], [1.7, 0.4, -0.6]])
W = np.float32([0.5, -2.0, 1.5])
WITH_KINKS = np.arange(-28, 28, dtype=np.float32).reshape(8, 7) / 4


def product(x, w):
    return jnp.sin(x) * w


def right(x, w, g):
    return g * jnp.cos(x) * w, (g * jnp.sin(x)).sum(0)


def ruled(bwd=right, fun=product, value=None, decorator=jaxops.custom_vjp):
    """`bwd` takes the arguments and the cotangent. `value` is what the forward rule returns."""
    f = decorator(fun)
    f.defvjp(lambda *args: ((value or fun)(*args), args), lambda args, g: bwd(*args, g))
    return f


def with_dx(change):
    return ruled(lambda x, w, g: (change(right(x, w, g)[0], x), right(x, w, g)[1]))


def with_dw(dw):
    return ruled(lambda x, w, g: (right(x, w, g)[0], dw(g * jnp.sin(x))))


def with_cotangent(change):
    return ruled(lambda x, w, g: right(x, w, change(g)))


@jax.custom_batching.custom_vmap
def doubled_when_mapped(x):
    return x


doubled_when_mapped.def_vmap(lambda size, mapped, x: (2 * x, mapped[0]))


def short_cut():
    """It forgets `w` when only `x` is differentiated."""

    def fwd(x, w):
        return product(x.value, w.value), (
            x.value,
            w.value if w.perturbed else jnp.ones_like(w.value),
        )

    f = jaxops.custom_vjp(product)
    f.defvjp(fwd, lambda args, g: right(*args, g), symbolic_zeros=True)
    return f


def forgotten_in_scan():
    """JAX differentiates the body, which is flat, once a `scan` has made it drop the rule."""
    f = jax.custom_jvp(lambda x: jnp.exp(lax.stop_gradient(x)))
    f.defjvp(lambda xs, ts: (f(*xs), f(*xs) * ts[0]))
    return lambda x, w: f(x) * w


def scan_drops_rules():
    def in_scan(x):
        return lax.scan(lambda _, x: (None, forgotten_in_scan()(x, 1.0)), None, x[None])[1][0]

    return jax.grad(jax.grad(in_scan))(jnp.zeros(())) == 0


def inside(name):
    """1 while a function of JAX of this name is running, and else 0."""
    frame = sys._getframe()
    while frame and not (frame.f_code.co_name == name and "/jax/" in frame.f_code.co_filename):
        frame = frame.f_back
    return float(frame is not None)


def concrete_only(x, w):
    return product(x, w) if x[0, 0] > 0 else x


naive_softplus = ruled(
    lambda x, w, g: (8 * g * w * jnp.exp(8 * x) / (1 + jnp.exp(8 * x)), None),
    lambda x, w: jax.nn.softplus(8 * x) * w,
)
FAULTS = {
    "a factor of 1.01": (with_dx(lambda dx, x: 1.01 * dx), "gradient", r"x\[0, 0\] = 0.3 is"),
    "a wrong sign": (with_dx(lambda dx, x: -dx), "gradient", r"x\[0, 0\]"),
    "one wrong entry": (with_dx(lambda dx, x: dx.at[1, 2].mul(1.001)), "gradient", r"x\[1, 2\]"),
    "a wrong branch": (with_dx(lambda dx, x: dx * (x > -1)), "gradient", r"x\[0, 1\] = -1.2 is 0,"),
    "swapped rows": (with_dx(lambda dx, x: dx[::-1]), "gradient", r"x\[0, 0\]"),
    "a NaN": (with_dx(lambda dx, x: dx + 0 * jnp.log(x)), "gradient", r"x\[0, 1\] = -1.2 is nan"),
    "a silent zero": (with_dw(lambda terms: None), "gradient", r"w\[0\] = 0.5 is 0,"),
    "a mean for a sum": (with_dw(lambda terms: terms.mean(0)), "gradient", r"w\[0\]"),
    "a wrong short cut": (short_cut(), "gradient", r"x\[0, 0\] is .* when no other is asked for"),
    "an overflow in float32": (
        lambda x, w: naive_softplus(10 * x, lax.stop_gradient(0 * w) + 1),
        "gradient",
        r"x\[0, 2\] is nan, but .* in float64",
    ),
    "a cotangent taken for 1": (with_cotangent(jnp.ones_like), "linearity", "cotangent times"),
    "a clipped cotangent": (with_cotangent(lambda g: g.clip(-5, 5)), "linearity", r"w\[0\]"),
    "a rectified cotangent": (with_cotangent(jnp.abs), "linearity", "cotangent times -"),
    "a cotangent's median": (
        with_cotangent(lambda g: g + jnp.median(g)),
        "linearity",
        "sum of two",
    ),
    "another value": (ruled(value=lambda x, w: x * w), "value", "under differentiation"),
    "no forward mode": (ruled(decorator=jax.custom_vjp), "forward", "raised TypeError"),
    "a stopped residual": (
        ruled(lambda x, w, g: right(lax.stop_gradient(x), w, g)),
        "second order",
        r"a second derivative in [xw]\[0",
    ),
    "a rule that scan drops": (forgotten_in_scan(), "second order", "inside scan"),
    "Python's if": (concrete_only, "jit", "raised TracerBoolConversionError"),
    "another value when traced": (
        lambda x, w: product(x, w) + isinstance(x, jax.core.Tracer),
        "jit",
        r"result\[0, 0\] is .* under jit",
    ),
    "a rule that is wrong when mapped": (
        with_dx(lambda dx, x: dx * doubled_when_mapped(jnp.cos(x)) / jnp.cos(x)),
        "vmap",
        r"gradient of x\[0, 0, 0\] is .* under vmap over `x`",
    ),
    "a parameter that is wrong when mapped": (
        ruled(lambda x, w, g: right(x, doubled_when_mapped(w), g)),
        "vmap",
        "over `w`",
    ),
    "another value in scan": (lambda x, w: product(x, w) + inside("scan"), "scan", "inside scan"),
    "another value in checkpoint": (
        lambda x, w: product(x, w) + inside("fun_remat"),
        "checkpoint",
        "under checkpoint",
    ),
    "a float32 gradient": (
        with_dx(lambda dx, x: dx.astype(jnp.promote_types(dx.dtype, jnp.float32))),
        "dtypes",
        "float32",
    ),
    "an overflow in float16": (naive_softplus, "dtypes", r"x\[0, 2\] = 2.0 is nan in float16"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_named(fault):
    f, check, message = FAULTS[fault]
    if fault == "a rule that scan drops" and not scan_drops_rules():
        pytest.skip("this JAX keeps the rule, so there is no fault")
    with pytest.raises(AssertionError, match=f"\n{check}: .*{message}"):
        check_operator(f, X, W, skip=all_checks_but(check))


def test_the_right_rule_passes_and_the_report_is_a_table():
    report = check_operator(ruled(), X, W, reference=lambda x, w: np.sin(x) * w)
    assert re.findall(r"(?m)^(.+?) +passed$", str(report)) == [*report.outcomes]
    assert set(report.outcomes) == CHECKS
    assert report.saved_bytes == X.nbytes + W.nbytes
    assert str(report).endswith("residuals     36 bytes")


def test_every_failed_check_is_named_with_both_values():
    f = jaxops.elementwise(lambda x: (2 * x, 3.0))
    with pytest.raises(AssertionError) as raised:
        check_operator(
            f, 0.25, reference=lambda x: 4 * x, skip=all_checks_but("value", "gradient", "jit")
        )
    heading, value, gradient = str(raised.value).splitlines()
    assert heading == "2 of 3 checks failed."
    assert value == "value: result is 0.5, but the reference gives 1"
    found, true = map(float, re.search(r"x = 0.25 is (\S+), .* give (\S+)", gradient).groups())
    assert found / true == pytest.approx(1.5)


def test_a_wrong_forward_mode():
    """Its transpose is right, so reverse mode is."""

    def f(x):
        return lax.custom_linear_solve(
            lambda v: v, x, lambda _, b: b.at[1, 1].mul(2), lambda _, b: b
        )

    with pytest.raises(AssertionError, match=r"forward: a derivative in x\[1, 1\] = 0.4 is"):
        check_operator(f, X, skip=all_checks_but("forward"))


def test_a_gradient_that_a_float32_parameter_promotes():
    with pytest.raises(AssertionError, match="x has dtype bfloat16, but its gradient has dtype"):
        check_operator(ruled(), X.astype(jnp.bfloat16), W, skip=all_checks_but("dtypes"))


def test_one_wrong_entry_of_many():
    x = np.random.default_rng(0).standard_normal((300, 301), np.float32)
    f = ruled(lambda x, g: ((g * jnp.cos(x)).at[123, 45].mul(2),), jnp.sin)
    with pytest.raises(AssertionError, match=r"x\[123, 45\]"):
        check_operator(lambda x: f(x), x, skip=all_checks_but("gradient"))


def test_a_factor_is_found_among_many_kinks_and_in_float32():
    x = np.random.default_rng(0).integers(0, 3, (300, 301)).astype(np.float32)
    f = ruled(lambda x, g: (1.01 * g * (x > 0),), lambda x: jnp.maximum(jnp.float32(x), 0))
    with pytest.raises(AssertionError, match="finite differences"):
        check_operator(f, x, skip=all_checks_but("gradient"))


def test_a_result_that_overflows_excuses_its_gradient():
    def f(x, w):
        return jnp.exp(x * w)

    skip = all_checks_but("gradient", "forward")
    for largest in (100, 1000):  # The second overflows float64 too.
        report = check_operator(f, np.float32([1, largest]), np.float32([1, 1]), skip=skip)
        assert report.outcomes["forward"] == "passed"


def test_a_straight_through_estimator_needs_a_skip():
    rounded = jaxops.elementwise(lambda x: (jnp.round(x), 1.0))
    with pytest.raises(AssertionError, match=r"1 of 10 checks failed.\ngradient"):
        check_operator(rounded, X)
    assert check_operator(rounded, X, skip="gradient").outcomes["gradient"] == "skipped"


def test_pytrees_keys_integers_and_complex_numbers():
    def f(parameters, key, ids, axis):
        z = jaxops.dropout(parameters["table"][ids], key, 0.25) * parameters["phase"]
        return {"z": z.sum(axis), "largest": jnp.argmax(z.real)}

    parameters = {"table": X.astype(jnp.bfloat16), "phase": 0.6 + 0.8j}
    arguments = parameters, jax.random.key(0), np.int32([1, 0, 1]), 1
    report = check_operator(f, *arguments, reference=f, skip=("second order", "checkpoint"))
    assert set(report.outcomes.values()) == {"passed", "skipped"}
    assert not jax.config.jax_enable_x64


def test_a_function_that_takes_only_float32():
    f = functools.partial(lax.mul, X)
    report = check_operator(f, X, reference=f, skip=all_checks_but("value", "gradient", "dtypes"))
    assert report.outcomes["dtypes"] == "passed (`f` does not take bfloat16 or float16)"


def test_wrong_calls():
    with pytest.raises(ValueError, match=r"`skip` must be .*'gradient'.*'grad'"):
        check_operator(jnp.sin, X, skip=["grad"])
    with pytest.raises(ValueError, match="at least one float"):
        check_operator(jnp.argmax, X)
    with pytest.raises(TypeError, match="`dtype` must be a floating-point type"):
        hard_inputs(int)


STOCK = "relu relu6 sigmoid softplus sparse_plus sparse_sigmoid soft_sign silu log_sigmoid elu celu"
STOCK += " leaky_relu hard_sigmoid hard_silu hard_tanh selu gelu squareplus mish tanh softmax"
STOCK += " log_softmax standardize logsumexp"


@pytest.mark.parametrize("name", [case(name, always=name == "gelu") for name in STOCK.split()])
def test_no_false_alarm_on_jax_nn(name):
    assert set(check_operator(getattr(jax.nn, name), WITH_KINKS).outcomes) == CHECKS


@pytest.mark.parametrize(
    "row", [case(row, always=row.name == "hard_sigmoid", id=row.label) for row in ACTIVATIONS]
)
def test_no_false_alarm_on_our_activations_at_kinks_and_hard_inputs(row):
    x = np.append(WITH_KINKS, hard_inputs(jnp.float32))
    assert set(check_operator(row.function, x).outcomes) == CHECKS


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16, jnp.float32, jnp.float64])
def test_hard_inputs_break_naive_formulas(dtype):
    x = np.asarray(hard_inputs(dtype))
    assert x.dtype == dtype
    assert np.isfinite(x).all()
    assert np.signbit(x[x == 0]).tolist() == [True, False]
    with np.errstate(all="ignore"):
        assert np.isinf(np.exp(x[x < 1000])).any()
        assert np.isinf(x * x).any()
        assert ((np.exp(x) == 1) & (x != 0)).any()


def test_importing_jaxops_imports_neither_the_checker_nor_pytest():
    program = """
import sys, jaxops
assert not any("testing" in name for name in sys.modules if name.startswith("jaxops"))
import jaxops.testing
assert "pytest" not in sys.modules"""
    subprocess.run([sys.executable, "-c", program], check=True)
