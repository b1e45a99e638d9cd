"""What the engine does for an objective that it has never met."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxops._heads.engine import fused
from jaxops._heads.linear import Head
from jaxops._heads.objective import Given, Summary, on_logits
from jaxops._heads.options import check_options

X, KERNEL = np.float32([[1, 2], [3, 4], [5, 6]]), np.float32([[1, 0, 2], [0, 1, 3]])
FACTORS = np.float32([[1], [2], [3]])


@dataclasses.dataclass(frozen=True)
class ScaledSum:
    """Each row's sum, times a factor per token that it finds in this `field` of `given`."""

    field: str

    def summarize(self, logits, given, classes, differentiated):
        return Summary(classes.sum(logits[0] * getattr(given, self.field)), None, None)

    def pull(self, logits, given, saved, d_terms, d_statistics):
        d_logits = d_terms * getattr(given, self.field) * jnp.ones_like(logits[0])
        return (d_logits,), None if given.columns is None else d_terms * logits[0]

    def finish(self, terms, shares):
        return terms


def in_a_head(objective, given):
    options = check_options([False], None, None, None, 2)
    return fused(objective, (Head(X, KERNEL, None),), given, options, True)[0]


def on_whole_logits(objective, given):
    return on_logits(objective, (X @ KERNEL,), given, 1).sum()


@pytest.mark.parametrize("run", [in_a_head, on_whole_logits])
def test_a_float_per_token_gets_its_gradient_or_an_error(run):
    gradient = jax.grad(lambda f: run(ScaledSum("columns"), Given(None, f, None)))(FACTORS)
    assert_allclose(gradient, (X @ KERNEL).sum(1, keepdims=True))
    with pytest.raises(TypeError, match=r"given\.tokens"):
        jax.grad(lambda f: run(ScaledSum("tokens"), Given(f, None, None)))(FACTORS)
