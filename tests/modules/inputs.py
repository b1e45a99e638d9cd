"""The inputs that the tests give to modules."""

import numpy as np

X = np.linspace(-3, 3, 24, dtype="f").reshape(6, 4)


LABELS = np.array([0, 1, 2, 3, -100, 1])
