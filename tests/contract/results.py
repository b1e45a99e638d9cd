"""An operator's results and gradients, on arguments that a test may vary."""

import numpy as np

from catalog.definitions import is_float
from catalog.probe import Probe, S, T
from tests.contract.rows import assert_close


def results_of(op):
    """A function from arguments to the result and the gradients, and a check of what it returns."""
    probe = Probe(op, op.reference, op.arguments)

    def check(results, arguments=op.arguments, tolerance=1e-4):
        y, gradients = results
        there = Probe(op, op.reference, arguments)
        assert_close(y, op.reference(arguments), tolerance)
        assert_close(
            there.slopes_from(gradients), [there.expected(S), there.expected(T)], tolerance
        )

    return lambda arguments: (op(arguments), probe.gradients(arguments)), check


def varied(value, amount):
    """Another valid value of the same type."""
    if is_float(value):
        return value * np.float32(1 - 0.004 * amount)
    if value.dtype == bool:
        return value
    return np.roll(value, amount) if value.dtype == np.int32 else value + np.uint32(amount)
