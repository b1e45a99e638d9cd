"""Compares attention and its gradients with the definition in float64."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from numpy.testing import assert_array_equal

from catalog import attention as definition
from jaxops._testing.compiling import quick_jit

FLOATS = ("query", "key", "value", "bias", "scale", "softcap", "sinks")


def normal(rng, *shape):
    return rng.standard_normal(shape, np.float32)


def with_gradients(f, arrays):
    """The results, and the gradients of a randomly weighted sum of their finite entries."""

    def loss(floats):
        results = f(**arrays | floats)
        weighted = (
            jnp.where(y == -np.inf, 0, y)
            * np.random.default_rng(1).uniform(-1, 1, y.shape).astype(y.dtype)
            for y in jax.tree.leaves(results)
        )
        return sum(each.sum() for each in weighted), results

    return jax.grad(loss, has_aux=True)({name: arrays[name] for name in FLOATS if name in arrays})


def in_float64(arrays, static):
    if "dropout_key" in arrays:
        *batch, queries, heads, _ = arrays["query"].shape
        shape = (*batch, heads, queries, arrays["key"].shape[-3])
        drawn = arrays["dropout_key"], static["dropout_rate"], shape, static["broadcast_dropout"]
        static = static | {"kept": definition.dropout_mask(*drawn)}
    wide = {name: np.float64(arrays[name]) for name in FLOATS if name in arrays}
    f = functools.partial(definition.dot_product_attention, **static, xp=jnp)
    with jax.enable_x64():
        return jax.device_get(quick_jit(lambda wide: with_gradients(f, arrays | wide))(wide))


def errors(found, expected):
    """Relative to each array's largest entry. A scalar is a sum of many terms that cancel."""
    for a, b in zip(*map(jax.tree.leaves, (jax.device_get(found), expected)), strict=True):
        assert_array_equal(a == -np.inf, b == -np.inf)
        a, b = (np.where(b == -np.inf, 0, np.float64(x)) for x in (a, b))
        yield np.abs(a - b).max() / max(np.abs(b).max(), 1 if b.size > 6 else 30)
