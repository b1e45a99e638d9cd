"""What the engine does for an objective that it has never met."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxops._heads.objective import Objective, Summary
from jaxops._losses.evaluation import loss_on_logits
from jaxops._losses.on_heads import head_loss
from jaxops._losses.targets import as_targets

X, KERNEL = np.float32([[1, 2], [3, 4], [5, 6]]), np.float32([[1, 0, 2], [0, 1, 3]])
FACTORS = np.float32([1, 2, 3])


@dataclasses.dataclass(frozen=True)
class ScaledSum(Objective):
    """Each row's sum, times its weight, which it finds in this `field` of `inputs`."""

    field: str

    def prepare(self, *arguments):
        inputs = super().prepare(*arguments)
        return inputs._replace(
            weights=jnp.ones_like(inputs.weights), **{self.field: inputs.weights}
        )

    def summarize(self, logits, inputs):
        return Summary(logits[0].classes.sum(logits[0].values * getattr(inputs, self.field)))

    def vjp(self, logits, inputs, residuals, d_terms, d_statistics):
        d_values = d_terms * getattr(inputs, self.field) * jnp.ones_like(logits[0].values)
        return [d_values], None if inputs.parameters is None else d_terms * logits[0].values


def in_a_head(objective, factors):
    options = {"reduction": "sum", "sample_weights": factors, "chunk_size": 2}
    return head_loss("sum", objective, X, KERNEL, np.zeros(3, int), **options)


def on_whole_logits(objective, factors):
    targets = as_targets(sample_weights=factors)
    return loss_on_logits("sum", objective, (X @ KERNEL,), targets, 1, "sum")


@pytest.mark.parametrize("run", [in_a_head, on_whole_logits])
def test_a_float_per_token_gets_its_gradient_or_an_error(run):
    gradient = jax.grad(lambda f: run(ScaledSum("parameters"), f))(FACTORS)
    assert_allclose(gradient, (X @ KERNEL).sum(1))
    with pytest.raises(TypeError, match=r"inputs\.labels"):
        jax.grad(lambda f: run(ScaledSum("labels"), f))(FACTORS)
