"""`jaxops.custom_vjp` beside JAX's, and where it goes further."""

import collections
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.custom_derivatives import SymbolicZero
from numpy.testing import assert_allclose

import jaxops
from catalog.operators import BY_NAME
from jaxops._testing.residuals import saved_bytes
from tests.contract.results import results_of
from tests.contract.rows import assert_close
from tests.platforms import four_devices

X = np.float32([[0.3, -1.2, 2.0], [1.7, 0.4, -0.6]])
W = np.float32([0.5, -2.0, 1.5])
Pair = collections.namedtuple("Pair", "first second")


def ruled(decorator, fun, bwd, fwd=None, symbolic_zeros=False, **options):
    """By default the residuals are the arguments."""
    f = decorator(fun, **options)
    f.defvjp(fwd or (lambda *args: (fun(*args), args)), bwd, symbolic_zeros=symbolic_zeros)
    return f


def marked(decorator):
    """`sin(x) * w`. Its gradient in `x` is three times too large, which shows that the rule ran."""

    def bwd(saved, g):
        x, w = saved
        return 3 * g * jnp.cos(x) * w, (g * jnp.sin(x)).reshape(-1, 3).sum(0)

    return ruled(decorator, lambda x, w: jnp.sin(x) * w, bwd)


def straight_through(decorator):
    return ruled(decorator, lambda x: jnp.round(x), lambda _, g: (g,))


def with_bwd(decorator, bwd):
    return ruled(decorator, lambda x: 2 * x, lambda saved, g: (bwd(g),))


# Each takes a decorator, and returns a function of X and W.
def nondiff_argnums(decorator):
    def bwd(f, word, x, g):
        return (g * f(x) * len(word),)

    fwd = lambda f, x, word: (f(x), x)  # noqa: E731
    op = ruled(decorator, lambda f, x, word: f(x), bwd, fwd, nondiff_argnums=(2, 0))
    return lambda x, w: op(jnp.cos, x, "abc") * w


def nondiff_argnames(decorator):
    fwd, bwd = lambda x, n: (x**n, x), lambda n, x, g: (g * x * n,)
    op = ruled(decorator, lambda x, n: x**n, bwd, fwd, nondiff_argnames=("n",))
    return lambda x, w: op(x, n=3) * w


def keywords_and_defaults(decorator):
    op = ruled(
        decorator, lambda x, a=2.0, b=1.0: a * x + b, lambda s, g: (g * s[1] * s[2], None, g.sum())
    )
    return lambda x, w: op(x) + op(x, b=w[0]) + op(b=w[1], x=x, a=4.0)


def pytrees(decorator):
    def fun(tree, nothing):
        return {"sum": tree["x"] + tree["w"].first, "pair": Pair(tree["x"] ** 2, None)}

    def bwd(_, g):
        return {"x": g["sum"] + 5 * g["pair"].first, "w": Pair(g["sum"][0], None)}, None

    op = ruled(decorator, fun, bwd)
    return lambda x, w: op({"x": x, "w": Pair(w, None)}, None)


def integers_and_keys(decorator):
    def fun(x, ids, key):
        return x[ids] * jax.random.normal(key), jnp.argmax(x)

    def bwd(saved, g):
        assert g[1].dtype == jax.dtypes.float0
        return jnp.zeros_like(saved[0]).at[saved[1]].add(7 * g[0]), None, None

    op = ruled(decorator, fun, bwd)
    return lambda x, w: x * op(w, jnp.array([2, 2, 0]), jax.random.key(0))[0]


def an_unused_result(decorator):
    op = ruled(decorator, lambda x: (x, 2 * x), lambda _, g: (3 * g[0] + g[1],))
    return lambda x, w: op(x)[0] * w


def symbolic_zeros(decorator):
    def fwd(x, w):
        return (x.value * w.value, x.value), jnp.float32(1 + x.perturbed + 2 * w.perturbed)

    def bwd(mark, g):
        return mark * g[0] * (1 + isinstance(g[1], SymbolicZero)), g[0].sum(0)

    op = ruled(decorator, lambda x, w: (x * w, x), bwd, fwd, symbolic_zeros=True)
    return lambda x, w: op(x, jnp.ones(3))[0] + op(x, w)[0]


def complex_numbers(decorator):
    op = ruled(decorator, lambda z: z * z, lambda s, g: (2 * s[0] * g,))
    return lambda x, w: jnp.abs(op(x + 1j * w)) + op(x - 2j).imag


def a_forward_rule_that_calls_the_function(decorator):
    op = ruled(decorator, lambda x: jnp.exp(x), lambda y, g: (g * y,), lambda x: (op(x),) * 2)
    return lambda x, w: op(x) * w


def a_backward_rule_that_calls_the_function(decorator):
    op = ruled(decorator, lambda x: x[::-1], lambda _, g: (op(g),))
    return lambda x, w: op(x * x) * w


def a_scan_in_the_backward_rule(decorator):
    def bwd(g):
        total = lax.fori_loop(0, 3, lambda i, total: total + i * g, jnp.zeros_like(g))
        return lax.cond(W.sum() > 1, jnp.zeros_like, lambda t: jnp.where(X > 0, t, 0), total)

    return lambda x, w: with_bwd(decorator, bwd)(x) * w


def a_solve_in_the_backward_rule(decorator):
    matrix = np.float32([[2, 1], [0, 3]])
    return lambda x, w: with_bwd(decorator, lambda g: jnp.linalg.solve(matrix, g / 2))(x) * w


def our_operator_in_the_backward_rule(decorator):
    return lambda x, w: with_bwd(decorator, lambda g: jaxops.dropout(g, jax.random.key(1)))(x) * w


def a_print_in_the_backward_rule(decorator):
    def bwd(g):
        jax.debug.callback(lambda _: None, jnp.linalg.norm(g))
        return 3 * g

    return lambda x, w: with_bwd(decorator, bwd)(x) * w


def mapped(decorator):
    return jax.vmap(marked(decorator), (0, None))


def mapped_with_a_collective(decorator):
    op = with_bwd(decorator, lambda g: lax.psum(g, "rows"))
    return jax.vmap(lambda x, w: op(x) * w, (0, None), axis_name="rows")


def shared_by_a_collective(decorator):
    op = with_bwd(decorator, lambda g: lax.psum(g, "rows"))
    return jax.jit(jax.vmap(lambda x, w: op(w) * x, (0, None), axis_name="rows"))


def scanned(decorator):
    op = marked(decorator)
    return lambda x, w: lax.scan(lambda c, row: (op(c + row, w), op(w, w) * c), w, x)


def branched(decorator):
    return lambda x, w: lax.cond(w[0] > 0, marked(decorator), lambda x, w: x, x, w)


def checkpointed(decorator):
    return jax.checkpoint(marked(decorator))


def on_shards(decorator):
    mesh, split = jax.sharding.Mesh(four_devices()[:2], "d"), jax.P("d")
    op = with_bwd(decorator, lambda g: g + lax.psum(g, "d"))
    return jax.shard_map(
        lambda x, w: op(x) * w, mesh=mesh, in_specs=(split, jax.P()), out_specs=split
    )


def clipped(decorator):
    return lambda x, w: with_bwd(decorator, lambda g: jnp.clip(g, -1, 1))(x) * w


def a_loop_in_the_backward_rule(decorator):
    def halved(g):
        return lax.while_loop(lambda s: s[0] < 2, lambda s: (s[0] + 1, s[1] / 2), (0, g))[1]

    return jax.vmap(lambda x, w: with_bwd(decorator, halved)(x) * w, (0, None))


def a_callback_in_the_backward_rule(decorator):
    def tripled(g):
        return jax.pure_callback(lambda g: 3 * np.asarray(g), g, g, vmap_method="sequential")

    return jax.vmap(lambda x, w: with_bwd(decorator, tripled)(x) * w, (0, None))


LINEAR = [
    *(marked, nondiff_argnums, nondiff_argnames, keywords_and_defaults, pytrees, integers_and_keys),
    *(an_unused_result, complex_numbers, a_forward_rule_that_calls_the_function),
    *(a_backward_rule_that_calls_the_function, a_scan_in_the_backward_rule),
    *(
        a_solve_in_the_backward_rule,
        our_operator_in_the_backward_rule,
        a_print_in_the_backward_rule,
    ),
    *(
        mapped,
        mapped_with_a_collective,
        shared_by_a_collective,
        scanned,
        branched,
        checkpointed,
        on_shards,
    ),
]
REVERSE_ONLY = [clipped, a_loop_in_the_backward_rule, a_callback_in_the_backward_rule]


def every(programs):
    return pytest.mark.parametrize("program", programs, ids=lambda program: program.__name__)


def loss_of(f):
    return lambda x, w: sum(jnp.sin(y).sum() for y in jax.tree.leaves(f(x, w)))


def on_both(run):
    return run(jaxops.custom_vjp), run(jax.custom_vjp)


@pytest.mark.mesh
@every([*LINEAR, symbolic_zeros, *REVERSE_ONLY])
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_the_value_and_the_gradients_are_jaxs(program, wrap):
    def results(decorator):
        loss = wrap(loss_of(program(decorator)))
        return loss(X, W), jax.value_and_grad(loss, (0, 1))(X, W)

    assert_close(*on_both(results), 1e-6)


@pytest.mark.mesh
@pytest.mark.slow
@every([*LINEAR, symbolic_zeros, *REVERSE_ONLY])
def test_the_residuals_and_the_compiled_work_are_jaxs(program):
    def costs(decorator):
        loss = loss_of(program(decorator))
        text = jax.jit(jax.value_and_grad(loss, (0, 1))).lower(X, W).compile().as_text()
        steps = re.findall(r"= (\S+) ([a-z][\w-]*)\(", text)
        return saved_bytes(loss, X, W), collections.Counter(s for s in steps if s[1] != "parameter")

    ours, jaxs = on_both(costs)
    assert ours == jaxs


@pytest.mark.mesh
@every(LINEAR)
def test_forward_mode_is_the_transpose(program):
    found = jax.jit(jax.jacfwd(loss_of(program(jaxops.custom_vjp)), (0, 1)))(X, W)
    assert_close(found, jax.jit(jax.grad(loss_of(program(jax.custom_vjp)), (0, 1)))(X, W), 1e-5)


@pytest.mark.parametrize(
    ("bwd", "cause"),
    [
        (lambda g: jnp.clip(g, -1, 1), "`(max|min)`"),
        (lambda g: g * g, "`mul`"),
        (lambda g: 1 / g, "`div`"),
        (lambda g: g + 0.1, "adds something"),
        (lambda g: jnp.ones_like(g), "adds something"),
        (lambda g: jnp.where(W > 0, g, 1), "adds something"),
        (jnp.sign, "`sign`"),
        (lax.stop_gradient, "`stop_gradient`"),
        (lambda g: g.astype(int).astype(float), "`convert_element_type`"),
        (lambda g: jnp.where(g > 0, g, 0), "`gt`"),
        (lambda g: lax.cond(g.sum() > 0, lambda: g, lambda: -g), "`gt`"),
        (
            lambda g: lax.scan(lambda c, _: ((c[1], c[0] * g), None), (W, W), length=4)[0][0],
            "`mul`|adds",
        ),
        (
            lambda g: lax.while_loop(lambda s: s[0] < 2, lambda s: (s[0] + 1, -s[1]), (0, g))[1],
            "`while`",
        ),
    ],
)
def test_forward_mode_says_why_it_cannot_transpose(bwd, cause):
    for wrap in (lambda f: f, jax.jit):
        with pytest.raises(TypeError, match=f"linear in its cotangent, but .*({cause})"):
            wrap(jax.jacfwd(with_bwd(jaxops.custom_vjp, bwd)))(W)


@every(REVERSE_ONLY)
def test_the_hessian_of_a_rule_without_a_transpose_is_jaxs(program):
    if program is a_callback_in_the_backward_rule:  # JAX cannot differentiate that.
        program = lambda d: lambda x, w: with_bwd(d, jnp.tanh)(x) ** 2  # noqa: E731
    assert_close(*on_both(lambda d: jax.jit(jax.hessian(loss_of(program(d))))(X, W)), 1e-5)


def in_a_scan(f):
    return lambda *args: lax.scan(lambda c, _: (f(c, *args[1:]), None), args[0], length=1)[0]


CONTEXTS = {
    "eager": lambda f: f,
    "jit": jax.jit,
    "scan": in_a_scan,
    "checkpoint": jax.checkpoint,
    "vmap": lambda f: lambda x, a: jax.vmap(f, (0, None))(jnp.stack([x, x]), a)[0],
}


@pytest.mark.parametrize("context", CONTEXTS.values(), ids=CONTEXTS)
@pytest.mark.parametrize("outer", [jax.grad, jax.jacfwd])
@pytest.mark.parametrize("symbolic", [False, True])
def test_higher_orders(context, outer, symbolic):
    def fwd(x, a):
        x, a = (x.value, a.value) if symbolic else (x, a)
        return a * x**3, (x, a)

    def bwd(saved, g):
        return 3 * saved[1] * saved[0] ** 2 * g, saved[0] ** 3 * g

    cube = ruled(jaxops.custom_vjp, lambda x, a: a * x**3, bwd, fwd, symbolic)
    f = context(lambda x, a: cube(x, a) ** 2)  # a^2 x^6
    assert_allclose(outer(jax.grad(f))(2.0, 5.0), 25 * 30 * 16)
    assert_allclose(outer(jax.grad(f), 1)(2.0, 5.0), 10 * 6 * 32)
    assert_allclose(outer(jax.grad(jax.grad(f, 1)))(2.0, 5.0), 10 * 30 * 16)


@pytest.mark.parametrize("context", CONTEXTS.values(), ids=CONTEXTS)
@pytest.mark.parametrize("outer", [jax.grad, jax.jacfwd])
def test_a_result_keeps_its_rule_after_a_differentiation(context, outer):
    rounded = straight_through(jaxops.custom_vjp)
    f = context(lambda x, a: a * rounded(x) ** 2)
    for inner in (0, 1):  # With 1, the inner differentiation passes the operator by.
        assert outer(lambda x, inner=inner: jax.value_and_grad(f, inner)(x, 1.0)[0])(1.7) == 4
    assert outer(jax.grad(f, 1))(1.7, 1.0) == 4
    assert outer(jax.grad(f))(1.7, 1.0) == 2


def closing_over(decorator, a):
    return ruled(decorator, lambda x: a * x**2, lambda saved, g: (2 * a * saved[0] * g,))


@pytest.mark.parametrize("decorator", [jaxops.custom_vjp, jax.custom_vjp], ids=["jaxops", "jax"])
def test_a_closure_over_a_traced_value(decorator):
    def gradient(a, x):
        return jax.grad(closing_over(decorator, a))(x)

    assert jax.jit(lambda a: closing_over(decorator, a)(3.0))(2.0) == 18
    assert jax.jit(gradient)(2.0, 3.0) == 12
    assert_allclose(jax.vmap(gradient, (0, None))(W, 3.0), 6 * W)
    assert_allclose(jax.vmap(lambda a: closing_over(decorator, a)(3.0))(W), 9 * W)
    squared = jax.jit(lambda a, x: jax.grad(lambda x: closing_over(decorator, a)(x) ** 2)(x))
    assert jax.grad(squared, 1)(2.0, 3.0) == 4 * 12 * 9
    with pytest.raises(Exception, match=r"closed-over|constant handler|unexpected tracer"):
        jax.grad(lambda a: closing_over(decorator, a)(a))(2.0)


def test_forward_mode_with_a_closure():
    slope = jax.jit(lambda a, x: jax.jacfwd(closing_over(jaxops.custom_vjp, a))(x))
    assert slope(2.0, 3.0) == 12
    assert_allclose(jax.vmap(slope, (0, None))(W, 3.0), 6 * W)


@pytest.mark.parametrize("decorator", [jaxops.custom_vjp, jax.custom_vjp], ids=["jaxops", "jax"])
def test_eager_rules_see_concrete_values(decorator):
    def fun(x):
        return x**2 if x > 0 else -x

    op = ruled(decorator, fun, lambda s, g: (2 * s[0] * g if s[0] > 0 and g > 0 else 7 * g,))
    assert (op(3.0), jax.grad(op)(3.0), jax.grad(op)(-3.0)) == (9, 6, 7)
    assert jax.grad(jax.grad(op))(3.0) == 2


MISTAKES = {
    "no rule": lambda d: d(jnp.sin)(W),
    "a bare cotangent": lambda d: jax.vjp(ruled(d, lambda x: x, lambda _, g: g), W)[1](W),
    "too many": lambda d: jax.vjp(ruled(d, lambda x: x, lambda _, g: (g, g)), W)[1](W),
    "a wrong shape": lambda d: jax.vjp(ruled(d, lambda x: x, lambda _, g: (X * g,)), W)[1](W),
    "no residuals": lambda d: jax.vjp(ruled(d, lambda x: x, lambda _, g: (g,), lambda x: x), W),
    "an unknown keyword": lambda d: straight_through(d)(y=W),
    "a keyword-only argument": lambda d: ruled(d, lambda x, *, a: x, lambda _, g: (g,))(W, a=1),
    "a traced static argument": lambda d: jax.jit(
        ruled(d, lambda a, x: a * x, lambda a, _, g: (g,), nondiff_argnums=(0,))
    )(2.0, W),
}


@pytest.mark.parametrize("mistake", MISTAKES.values(), ids=MISTAKES)
def test_a_mistake_raises_jaxs_error(mistake):
    def error(decorator):
        with pytest.raises(Exception, match=r"\w") as raised:
            mistake(decorator)
        return raised.type, str(raised.value)[:40]

    ours, jaxs = on_both(error)
    assert ours == jaxs


def test_eager_calls_compile_once(caplog):
    op = marked(jaxops.custom_vjp)

    def calls(x):
        return (
            op(x, W),
            jax.grad(loss_of(op))(x, W),
            jax.vmap(op, (0, None))(x, W),
            jax.jvp(op, (x, W), (x, W)),
        )

    calls(X)
    with jax.log_compiles():
        calls(2 * X)
    assert "Compiling" not in caplog.text


def test_the_rule_holds_under_plain():
    rounded = straight_through(jaxops.custom_vjp)
    with jaxops.plain():
        assert jax.grad(rounded)(1.7) == 1
        assert "jaxops" not in str(jax.make_jaxpr(rounded)(1.7))


def test_it_keeps_the_name_and_the_docstring():
    op = jaxops.custom_vjp(marked)
    assert (op.__name__, op.__doc__) == ("marked", marked.__doc__)
    with pytest.raises(ValueError, match="`nondiff_argnames` has 'n'"):
        jaxops.custom_vjp(marked, nondiff_argnames=["n"])


@pytest.mark.skipif(jax.__version_info__ < (0, 12), reason="the flag is unfinished before 0.12")
def test_with_jaxs_coming_implementation():
    before = jax.config.jax_custom_vjp3
    jax.config.update("jax_custom_vjp3", True)
    try:
        for f in (marked(jaxops.custom_vjp), jax.jit(marked(jaxops.custom_vjp))):
            for derivative in (jax.jacrev, jax.jacfwd):
                assert_close(derivative(lambda x, f=f: f(x, W).sum())(X), 3 * np.cos(X) * W)
        for name in ("softplus", "leaky_relu", "hard_sigmoid", "dropout", "nll_loss"):
            run, check = results_of(BY_NAME[name])
            check(jax.jit(run)(BY_NAME[name].arguments))
    finally:
        jax.config.update("jax_custom_vjp3", before)
