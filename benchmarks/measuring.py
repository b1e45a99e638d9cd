"""Races contenders against each other and reads what their compiled programs need."""

import dataclasses
import functools
import random
import time
from collections.abc import Callable

import jax
import numpy as np

from catalog.residuals import saved_bytes

try:
    import torch
except ImportError:
    torch = None

SAMPLE_SECONDS = 0.02
SETTLE_SECONDS = 0.03  # PyTorch's threads spin after a call, and would slow the next contender.


@dataclasses.dataclass
class Contender:
    """`run` does the work and waits for it; None means that it was only compiled."""

    run: Callable | None
    facts: dict = dataclasses.field(default_factory=dict)
    spins: bool = False


def compiled(function, *arguments):
    start = time.perf_counter()
    program = jax.jit(lambda *arguments: function(*arguments)).lower(*arguments).compile()
    facts = {
        "compile_seconds": time.perf_counter() - start,
        "temporary_bytes": program.memory_analysis().temp_size_in_bytes,
    }
    if any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in jax.tree.leaves(arguments)):
        return Contender(None, facts)
    return Contender(lambda: jax.block_until_ready(program(*arguments)), facts)


@functools.cache
def _cotangent(shape, dtype):
    """One buffer for all contenders, since its alignment affects the time."""
    return jax.device_put(np.asarray(np.random.default_rng(1).uniform(0.5, 1, shape)).astype(dtype))


def in_jax(function, inputs, constants, gradient):
    """The value, and if asked the inputs' gradients under a random cotangent, in one `jit`."""
    if not gradient:
        return compiled(function, *inputs, *constants)

    def both(inputs, constants, cotangent):
        y, pull = jax.vjp(lambda *inputs: function(*inputs, *constants), *inputs)
        return y, pull(cotangent if y.ndim else jax.numpy.ones_like(y))

    y = jax.eval_shape(function, *inputs, *constants)
    contender = compiled(both, inputs, constants, _cotangent(y.shape, y.dtype))
    contender.facts["saved_bytes"] = saved_bytes(function, *inputs, constants=constants)
    return contender


def as_tensor(array):
    if jax.numpy.issubdtype(array.dtype, np.floating):
        return torch.tensor(np.float32(array)).to(getattr(torch, array.dtype.name))
    return torch.tensor(np.int64(array))


def in_torch(function, inputs, constants, gradient):
    """The same work in eager PyTorch, on the CPU."""
    inputs = [as_tensor(x).requires_grad_(gradient) for x in inputs]
    constants = [as_tensor(x) for x in constants]
    y = function(*inputs, *constants)
    cotangent = as_tensor(_cotangent(y.shape, np.float32)).to(y.dtype) if y.ndim else None

    def run():
        y = function(*inputs, *constants)
        return torch.autograd.grad(y, inputs, cotangent) if gradient else y

    return Contender(run, spins=True)


def _seconds(run):
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def race(contenders, rounds):
    """Each contender's facts, and the seconds that the fastest tenth of its calls stay under.

    Other work on the machine only ever adds time. Every round takes a new random order.
    """

    def sample(contender, calls):
        seconds = [_seconds(contender.run) for _ in range(calls)]
        if contender.spins:
            time.sleep(SETTLE_SECONDS)
        return seconds

    running = {name: contender for name, contender in contenders.items() if contender.run}
    calls = {}
    for name, contender in running.items():
        (first,) = sample(contender, 1)
        calls[name] = 1 if first > 0.5 else int(SAMPLE_SECONDS / min(sample(contender, 2))) + 1
    samples = {name: [] for name in running}
    for _ in range(rounds):
        for name in random.sample(list(running), len(running)):
            samples[name] += sample(running[name], calls[name])
    timed = {name: {"seconds": sorted(times)[len(times) // 10]} for name, times in samples.items()}
    return {name: contender.facts | timed.get(name, {}) for name, contender in contenders.items()}
