"""`jaxops.elementwise` and `jaxops.Step`, as a user calls them."""

import contextlib
import inspect
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from numpy.testing import assert_allclose, assert_array_equal

import jaxops
from jaxops._testing.residuals import saved_bytes
from tests.contract.meshes import mesh_of
from tests.platforms import one_device, variants_of

X = np.linspace(-3, 3, 32, dtype=np.float32).reshape(8, 4)
B = np.float32([1, 2, 3, 4])
ROOT = np.sqrt(np.float64(X) ** 2 + B)
both_ways = pytest.mark.parametrize("context", [contextlib.nullcontext, jaxops.plain])


@jaxops.elementwise(b=("above 0", lambda b: b > 0))
def squareplus(x, b=4.0):
    """A smooth rectifier."""
    root = jnp.sqrt(x * x + b)
    return (x + root) / 2, ((1 + x / root) / 2, 1 / (4 * root))


@jaxops.elementwise
def rounded(x):
    return jnp.round(x), 1.0


@jaxops.elementwise
def binarize(x, slope=0.5):
    return jnp.sign(x), (jaxops.Step(jnp.abs(x) <= 1, slope), None)


def square(x):
    return x * x, 2 * x


def gradients(f, *args):
    return jax.grad(lambda *args: f(*args).sum(), range(len(args)))(*args)


@both_ways
def test_value_and_gradients_with_a_broadcast_parameter(context):
    with context():
        y, (dx, db) = squareplus(X, B), gradients(squareplus, X, B)
        pushed = jax.jvp(squareplus, (X, B), (0 * X, np.ones_like(B)))[1]
    assert_allclose(y, (X + ROOT) / 2, 1e-5)
    assert_allclose(dx, (1 + X / ROOT) / 2, 1e-5)
    assert_allclose(db, (0.25 / ROOT).sum(0), 1e-5)
    assert_allclose(pushed, 0.25 / ROOT, 1e-5)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_half_precision_is_computed_in_float32(dtype):
    x = np.array([1000, -3], dtype)  # The square of 1000 overflows float16.
    y, (dx, db) = squareplus(x, B[:2]), gradients(squareplus, x, B[:2])
    assert (y.dtype, dx.dtype, db.dtype) == (dtype, dtype, np.float32)
    assert_array_equal(y, np.array([1000, (np.sqrt(11) - 3) / 2], dtype))


def test_it_keeps_the_functions_name_docstring_and_signature():
    assert (squareplus.__name__, squareplus.__doc__) == ("squareplus", "A smooth rectifier.")
    assert str(inspect.signature(squareplus)) == "(x, b=4.0)"
    assert (squareplus(0.0), squareplus(0, b=16), squareplus(b=36, x=0.0)) == (1, 2, 3)
    with pytest.raises(TypeError, match="unexpected keyword argument 'c'"):
        squareplus(0.0, c=1)
    scaled = jaxops.elementwise(lambda x, *, by=2.0: (x * by, (by, x)))
    assert jax.grad(lambda by: scaled(3.0, by=by))(1.0) == 3


def test_it_pickles():
    assert pickle.loads(pickle.dumps(squareplus)) is squareplus
    assert jax.grad(pickle.loads(pickle.dumps(jaxops.elementwise(square))))(3.0) == 6


def test_an_invalid_parameter_raises_or_gives_nan():
    with pytest.raises(ValueError, match=r"`b` must be above 0, got -1"):
        squareplus(X, -1.0)
    with pytest.raises(ValueError, match=r"`b` must be above 0, got 0"):
        jax.jit(lambda x: squareplus(x, B - 1))(X)
    y, (dx, _) = jax.jit(lambda b: (squareplus(X, b), gradients(squareplus, X, b)))(B - 1)
    assert_array_equal(np.isnan([y, dx]), np.broadcast_to(B == 1, (2, 8, 4)))
    bare = jaxops.elementwise(a=lambda a: jnp.abs(a) < 1)(lambda x, a: (a * x, (a, x)))
    assert jax.jit(lambda x: bare(x, 0.5))(2.0) == 1
    with pytest.raises(ValueError, match="`a` must be valid"):
        bare(1.0, 2.0)


@both_ways
def test_the_declared_slope_holds_at_every_order(context):
    def f(x):
        return rounded(x) ** 2

    def in_scan(x):
        return lax.scan(lambda x, _: (f(x), None), x, length=1)[0]

    # Under `plain()` the rule is a `jax.custom_jvp`, which a differentiated `scan` forgets.
    forms = [f, jax.jit(f), jax.checkpoint(f)] + [in_scan] * (context is not jaxops.plain)
    with context():
        for g in forms:
            assert jax.grad(g)(1.7) == jax.jacfwd(g)(1.7) == 4
            assert jax.grad(lambda x, g=g: jax.value_and_grad(g)(x)[0])(1.7) == 4
            assert jax.grad(lambda x, g=g: jax.jvp(g, (x,), (1.0,))[0])(1.7) == 4
            assert jax.grad(jax.grad(g))(1.7) == jax.hessian(g)(1.7) == 2


def test_our_own_slope_at_a_kink_holds_for_a_value_that_came_out_of_a_gradient():
    for f in (jaxops.relu, jaxops.leaky_relu, jaxops.hard_tanh, jaxops.hard_swish):
        for x in (0.0, 1.0, 3.0):
            assert jax.grad(lambda x, f=f: jax.value_and_grad(f)(x)[0])(x) == jax.grad(f)(x)


def test_a_step_keeps_a_byte_on_a_cpu_and_a_bit_on_a_gpu():
    x = np.linspace(-2, 2, 2**16, dtype=np.float32).reshape(256, 256)
    with variants_of("cpu"):
        assert x.size <= saved_bytes(binarize, x) <= x.size + 64
    with variants_of("gpu"), one_device():
        assert saved_bytes(binarize, x) <= x.size // 8 + 64
        assert_array_equal(gradients(binarize, x)[0], 0.5 * (abs(x) <= 1))


def test_none_is_a_gradient_of_zero():
    assert gradients(binarize, X, 0.5)[1] == 0
    assert not jax.jacfwd(binarize, 1)(X, 0.5).any()


def test_a_declaration_may_call_our_operators():
    @jaxops.elementwise
    def serf(x):
        inner = jaxops.softplus(x)
        return jaxops.tanh(inner), (1 - jaxops.tanh(inner) ** 2) * jaxops.sigmoid(x)

    def stock(x):
        return jnp.tanh(jax.nn.softplus(x))

    for derivative in (jax.grad, jax.hessian):
        assert_allclose(jax.jit(derivative(serf))(0.3), derivative(stock)(0.3), 1e-5)


def test_a_declaration_may_close_over_arrays_and_traced_values():
    def f(a, x):
        return jaxops.elementwise(lambda x: (jnp.round(a * x), a))(x).sum()

    for run in (jax.grad(f, 1), jax.jit(jax.grad(f, 1))):
        assert_array_equal(run(jnp.asarray(B), X), np.broadcast_to(B, X.shape))
    assert_array_equal(jax.vmap(jax.grad(f, 1), (0, None))(B, 1.0), B)
    with pytest.raises(Exception, match=r"closed-over|Tracer|tracer"):  # It has no partial for `a`.
        jax.grad(f)(2.0, X)


@pytest.mark.mesh
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_on_a_mesh(axis_type):
    def step(x, b):
        return gradients(squareplus, x, b)

    with jax.set_mesh(mesh_of(axis_type)):
        x, b = jax.device_put((X, B), (P("batch", "model"), P("model")))
        by_shard = jax.shard_map(
            step, in_specs=(x.sharding.spec, P("model")), out_specs=(x.sharding.spec, P("model"))
        )
        for dx, db in (jax.jit(step)(x, b), jax.jit(by_shard)(x, b)):
            assert dx.sharding.is_equivalent_to(x.sharding, 2)
            assert_allclose(db, (0.25 / ROOT).sum(0), 1e-5)


def test_eager_calls_compile_once(caplog):
    jax.grad(squareplus)(1.0, 2.0), squareplus(1.0, 2.0)
    with jax.log_compiles():
        jax.grad(squareplus)(2.0, 3.0), squareplus(2.0, 3.0)
    assert "Compiling" not in caplog.text


@pytest.mark.parametrize(
    ("declaration", "message"),
    [
        (lambda x: x * x, "must return `value, d_x`"),
        (lambda x: (x, x, x), "must return `value, d_x`"),
        (lambda x: (x, "one"), "must return `value, d_x`"),
        (lambda x, a=1.0: (a * x, a), r"must return `value, \(d_x, d_a\)`"),
        (lambda x, a=1.0: (a * x, (a,)), r"must return `value, \(d_x, d_a\)`"),
        (lambda x: (x, jaxops.Step(x > 0, 2 * x)), "slopes of a Step .* depend on the input"),
        (lambda x: (x, jaxops.Step(x > 0, 1, jnp.exp(x))), "depend on the input"),
        (lambda x: (x, jaxops.Step(x, 1.0)), "must be boolean"),
        (lambda x: (x.sum(), 1.0), "one value for each entry"),
        (lambda x: (x, jnp.ones((2, 8, 4))), "one value for each entry"),
    ],
)
def test_a_wrong_declaration_is_an_error(declaration, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jaxops.elementwise(declaration)(X)


def test_a_wrong_decorator_is_an_error():
    with pytest.raises(TypeError, match=r"condition for `alhpa`.*\['alpha'\]"):
        jaxops.elementwise(alhpa=lambda a: a > 0)(lambda x, alpha: None)
    with pytest.raises(TypeError, match="condition for `alpha` must be a function"):
        jaxops.elementwise(alpha=(0, 1))(lambda x, alpha: None)
    with pytest.raises(TypeError, match="names each argument"):
        jaxops.elementwise(lambda *xs: None)
