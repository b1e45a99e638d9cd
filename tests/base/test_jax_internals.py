"""What jaxops assumes about JAX beyond its documentation. A release of JAX may break these."""

import inspect

import jax
import jax.numpy as jnp
import pytest
from jax.extend.core import Primitive, primitives
from numpy.testing import assert_array_equal

from jaxops._advice import names
from jaxops._base.opaque import Dispatched


def test_jax_asks_a_primitive_whether_it_is_high_level():
    assert inspect.isfunction(Primitive.is_high)


def test_an_opaque_function_may_hold_a_high_level_primitive():
    place = Dispatched(lambda x, y: jnp.searchsorted(x, y))
    assert_array_equal(jax.jit(place)(jnp.arange(4), jnp.array([2, 9])), [2, 4])


def test_advise_knows_each_primitive_by_its_name():
    with jax.set_mesh(jax.make_mesh((1,), ("d",), (jax.sharding.AxisType.Explicit,))):
        (reshard,) = jax.make_jaxpr(lambda x: jax.reshard(x, jax.P("d")))(jnp.ones(2)).eqns
    public = (*vars(primitives).values(), *vars(jax.lax).values(), reshard.primitive)
    assert not names.PRIMITIVES - {each.name for each in public if isinstance(each, Primitive)}


@pytest.mark.parametrize(("name", "operator"), names.STOCK_CALLS.items())
def test_advise_knows_a_stock_function_by_the_name_of_its_jit(name, operator):
    def call(x, key):
        return jax.random.bernoulli(key) if operator == "dropout" else getattr(jax.nn, operator)(x)

    assert f"name={name}" in str(jax.make_jaxpr(call)(1.0, jax.random.key(0)))
