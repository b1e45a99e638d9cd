"""Races contenders against each other and reads what their compiled programs need."""

import dataclasses
import random
import time
from collections.abc import Callable

import jax
import numpy as np

from catalog import samples
from jaxops._testing.residuals import saved_bytes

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
    if jax.default_backend() == "gpu":
        facts["cudnn_attention"] = "__cudnn$fmha" in program.as_text()
    if any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in jax.tree.leaves(arguments)):
        return Contender(None, facts)
    return Contender(lambda: jax.block_until_ready(program(*arguments)), facts)


def in_jax(work, function, run=True):
    """The value, and if asked the inputs' gradients under a random cotangent, in one `jit`."""
    arguments = (samples.drawn if run else samples.abstract)(work.arguments())
    contender = compiled(work.program(function), *arguments)
    if work.gradient:
        contender.facts["saved_bytes"] = saved_bytes(
            function, *arguments[0], constants=arguments[1]
        )
    return contender


def as_tensor(array):
    if jax.numpy.issubdtype(array.dtype, np.floating):
        return torch.tensor(np.float32(array)).to(getattr(torch, array.dtype.name))
    return torch.tensor(np.int64(array))


def in_torch(work):
    """The same work in eager PyTorch, on the CPU."""
    function, gradient = work.torch(torch.nn.functional), work.gradient
    inputs, constants, cotangent = jax.tree.map(as_tensor, samples.drawn(work.arguments()))
    inputs = [x.requires_grad_(gradient) for x in inputs]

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
    timings = {name: [] for name in running}
    for _ in range(rounds):
        for name in random.sample(list(running), len(running)):
            timings[name] += sample(running[name], calls[name])
    timed = {name: {"seconds": sorted(times)[len(times) // 10]} for name, times in timings.items()}
    return {name: contender.facts | timed.get(name, {}) for name, contender in contenders.items()}
