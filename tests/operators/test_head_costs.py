"""What a head multiplies and holds, read from programs that are compiled and never run."""

import functools
import re

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import jaxops
from tests.platforms import cpu_only

pytestmark = cpu_only
MIB = 2**20
PLANS = {
    "accumulate": {"optimize": "speed", "chunk_size": 128},
    "store": {},
    "recompute": {"optimize": "memory"},
}


def array(*shape, dtype="float32"):
    return jax.ShapeDtypeStruct(shape, dtype)


def head_arrays(tokens, hidden, words, dtype="float32"):
    x, kernel = array(tokens, hidden, dtype=dtype), array(hidden, words, dtype=dtype)
    return x, kernel, array(tokens, dtype="int32")


def training_step(loss=jaxops.linear_cross_entropy, **options):
    return jax.value_and_grad(functools.partial(loss, **options), (0, 1))


def products(f, *arrays):
    """The operands' dtypes and the precision of each product that a GPU is given."""
    text = jax.jit(f).trace(*arrays).lower(lowering_platforms=("cuda",)).as_text()
    pattern = r"dot_general.*precision = \[(\w+).*: \(tensor<\w*x(\w+)>, tensor<\w*x(\w+)>\)"
    return sorted((left, right, precision) for precision, left, right in re.findall(pattern, text))


@pytest.mark.parametrize("plan", PLANS)
@pytest.mark.parametrize(
    ("precision", "lowered"),
    [(None, "DEFAULT"), ("tensorfloat32", "HIGH"), (lax.Precision.HIGH, "HIGH")],
)
def test_a_precision_for_float32_leaves_bfloat16_products_alone(plan, precision, lowered):
    arrays = head_arrays(256, 64, 4096, "bfloat16")
    expected = [("bf16", "bf16", lowered)] * (4 if plan == "recompute" else 3)
    assert products(training_step(precision=precision, **PLANS[plan]), *arrays) == expected
    if isinstance(precision, str):
        with jax.default_matmul_precision(precision):
            assert products(training_step(**PLANS[plan]), *arrays) == expected


@pytest.mark.parametrize("plan", PLANS)
@pytest.mark.parametrize(
    ("dtype", "words", "precision"),
    [("bfloat16", 4096, "highest"), ("bfloat16", 4088, None), ("float16", 4096, None)],
)
def test_the_backward_products_that_must_be_float32(plan, dtype, words, precision):
    step = training_step(precision=precision, **PLANS[plan])
    found = products(step, *head_arrays(256, 64, words, dtype))
    assert sum(left == right == "f32" for left, right, _ in found) == 2
    assert {lowered for *_, lowered in found} == {(precision or "default").upper()}
