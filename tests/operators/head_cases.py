"""Calls of each head with every option, and the arguments that force each plan."""

import numpy as np

from catalog import definitions
from catalog.operators import Operator

TOKENS, HIDDEN, WORDS = (4, 9), 8, 28


# With the sizes above, and no gradient for a cap or class weights, each leads to its plan.
PLANS = {
    "accumulate": {"chunk_size": 8},
    "store": {"optimize": "speed", "reduction": "none"},
    "recompute": {"optimize": "memory", "chunk_size": 8},
}


HEADS = ["linear_cross_entropy", "linear_log_probs", "linear_distillation_loss"]


def with_every_option(name, plan, rng):
    """A catalog row in which the student, the sample weights and the label weight vary."""

    def normal(*shape):
        return np.float32(rng.normal(size=shape))

    where = np.arange(WORDS) % 9 != 4
    labels = np.where(rng.random(TOKENS) < 0.2, -100, rng.choice(np.flatnonzero(where), TOKENS))
    transposed = bool(rng.integers(2))
    kernel = normal(HIDDEN, WORDS) / 2
    arguments = {"x": normal(*TOKENS, HIDDEN), "kernel": kernel.T if transposed else kernel}
    arguments |= {"bias": normal(WORDS), "labels": np.int32(labels)}
    options = {"where": where, "softcap": 4.0, "ignore_index": -100, "transposed": transposed}
    options |= PLANS[plan]
    weights = {"sample_weights": 1 + abs(normal(TOKENS[0], 1))}
    if name == "linear_cross_entropy":
        options |= {"class_weights": 1 + abs(normal(WORDS)), "label_smoothing": 0.1, "z_loss": 0.1}
    elif name == "linear_log_probs":
        options.pop("reduction", None)
        options, weights = options | {"temperature": 0.7}, {}
    else:
        options |= {"teacher_x": normal(*TOKENS, 5), "teacher_kernel": normal(WORDS, 5)}
        options |= {"teacher_transposed": True, "teacher_bias": normal(WORDS), "temperature": 2.0}
        options |= {"teacher_softcap": 6.0, "label_weight": 0.5, "beta": rng.choice([0, 0.3, 1])}
    return Operator(name, "head", getattr(definitions, name), arguments | weights, options)
