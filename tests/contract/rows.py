"""Runs a test for rows of the catalog."""

import jax
import numpy as np
import pytest

from catalog.operators import OPERATORS

ONE_PER_MECHANISM = {
    "softplus",
    "leaky_relu",
    "dropout",
    "layer_norm",
    "nll_loss",
    "linear_cross_entropy",
}

NOT_OPERATORS = {"advise", "custom_vjp", "elementwise", "nn", "plain", "Step", "TokenStats"}
CHECKS = {"value", "gradient", "linearity", "forward", "second order"}
CHECKS |= {"jit", "vmap", "scan", "checkpoint", "dtypes"}


def all_checks_but(*kept):
    return CHECKS - set(kept)


def case(*values, always, id=None):
    """Unless `always`, it is marked `exhaustive`."""
    return pytest.param(*values, id=id, marks=() if always else pytest.mark.exhaustive)


def each(operators, always=None):
    """`always` holds labels. By default it holds all."""
    cases = [case(op, always=always is None or op.label in always, id=op.label) for op in operators]
    return pytest.mark.parametrize("op", cases)


every_operator_on_request = each(OPERATORS, always=ONE_PER_MECHANISM)


def assert_close(actual, expected, tolerance=1e-4):
    """Relative to each expected array's largest entry, or 1."""
    for result, truth in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert np.shape(result) == np.shape(truth)
        scale = np.max(np.abs(truth), initial=1)
        np.testing.assert_allclose(result, truth, rtol=0, atol=tolerance * scale, equal_nan=False)
