"""Times jaxops beside its peers, on whatever backend JAX has, and writes the data files.

With a filter, it replaces only those workloads in a file from the same machine.
"""

import functools
import itertools
import os
import platform
import re
from pathlib import Path

import jax

from benchmarks import (
    attention,
    command,
    fine_tuning,
    heads,
    linen_models,
    real_models,
    smollm,
    steps,
)
from benchmarks.measuring import Contender, compiled, in_jax, in_torch, race, torch
from benchmarks.work import Work
from catalog import models, peers, samples
from catalog.operators import BY_NAME, races

RESULTS = Path(__file__).with_name("results.json")
LOSS_RESULTS = RESULTS.with_name("losses.json")
SIZES = {"2^14": (16, 1024), "2^20": (1024, 1024), "10x2^20": (10240, 1024)}
CORE = ("softplus", "leaky_relu", "hard_sigmoid", "dropout", "nll_loss")
ACTIVATION_SHAPES = (32, 128), (128, 1024), (1000, 1001), (4096, 1024)
LOSS_SHAPES = (128, 10), (8192, 10), (65536, 10), (256, 1000), (8192, 100)
MODES = {"gradient": True, "forward": False}
DTYPES = ("float32", "bfloat16")
SETTINGS = ("XLA_FLAGS", "GLIBC_TUNABLES")
BATCHES = {
    "mlp": (64, 8192),
    "transformer": (2, 32),
    "convolutional": (4, 128),
    "recurrent": (8, 512),
}


def _race(ours, others, rounds):
    """Each of `ours` gets the same timing of the others. The control is stock again."""
    found = race(ours | others | {"control": others["stock"]}, rounds)
    return {
        name: {"jaxops": found[name]} | {who: found[who] for who in found if who not in ours}
        for name in ours
    }


def timed(work, rounds, floor=False):
    """With no rounds, it only compiles. The floor is the same work on `2 * x`."""

    def measure(names):
        ours = {name: in_jax(work, work.ours[name], rounds > 0) for name in names}
        others = {name: in_jax(work, f, rounds > 0) for name, f in work.baselines.items()}
        on_cpu = jax.default_backend() == "cpu"
        if rounds and torch and work.torch and on_cpu and work.inputs[0].dtype == "float32":
            others["torch"] = in_torch(work)
        if floor:
            doubling = Work({}, {"stock": lambda x: 2 * x}, work.inputs[:1], [], work.gradient)
            others["floor"] = in_jax(doubling, doubling.stock)
        return _race(ours, others, rounds)

    return work.ours, measure


def eager(work):
    """The overhead of a call outside `jit`, on so few elements that the work is nothing."""

    def contender(function):
        arguments = samples.drawn([*work.inputs, *work.constants])
        return Contender(lambda: function(*arguments).block_until_ready())

    def measure(names):
        return _race(
            {n: contender(work.ours[n]) for n in names}, {"stock": contender(work.stock)}, 9
        )

    return work.ours, measure


def switched(name, model, batch, **options):
    """A Flax model's training step under both imports."""

    def contender(side):
        init, step, data = models.training(model, side, batch, **options)
        return compiled(step, init(), *samples.drawn(data))

    return [name], lambda _: _race({name: contender("jaxops")}, {"stock": contender("stock")}, 15)


def operators():
    for its_peers, rows in races("elementwise", "rows").items():
        work = functools.partial(Work.of, its_peers, rows)
        for size, dtype, mode in itertools.product(SIZES, DTYPES, MODES):
            is_main = (dtype, mode) == ("float32", "gradient")
            if size == "2^20" or is_main:
                rounds = 3 if size != "2^20" else 25 if is_main else 9
                yield timed(
                    work(f"{size} {dtype} {mode}", SIZES[size], dtype, MODES[mode]), rounds, is_main
                )
        yield eager(work("eager", (4, 128), "float32"))
        if its_peers in (peers.RMS_NORM, peers.LAYER_NORM):
            yield timed(work("2048x1024 float32 gradient", (2048, 1024), "float32"), 25)
    for setting in itertools.product(("full", "causal"), DTYPES, MODES):
        yield timed(steps.attention(*setting), 9)
    yield from (timed(steps.mlp(name), 15) for name in ("softplus", "tanh", "gelu"))
    yield from (timed(steps.mlp(name, False), 15) for name in ("tanh", "gelu", "softmax"))
    for model in models.MODELS:
        for batch in BATCHES[model.__name__]:
            yield switched(f"switch {model.__name__}, batch {batch}", model, batch)
    yield switched(
        "switch relu MLP, batch 128", models.mlp, 128, activation="relu", regularized=False
    )
    yield from (timed(work, 3) for work in linen_models.for_cpus())
    for name in models.ACTIVATIONS:
        yield switched(
            f"switch activation {name}", models.mlp, 8192, activation=name, regularized=False
        )


def losses():
    for its_peers, rows in races("loss").items():
        for shape, dtype in [((1024, 1024), "float32"), *(((512, 32768), d) for d in DTYPES)]:
            setting = f"{shape[0]}x{shape[1]} {dtype}"
            yield timed(Work.of(its_peers, rows, setting, shape, dtype), 9)
    yield timed(
        Work.of(
            peers.CROSS_ENTROPY,
            races("loss")[peers.CROSS_ENTROPY],
            "512x32768 float32 forward",
            (512, 32768),
            "float32",
            False,
        ),
        9,
    )
    for dtype, gradient in itertools.product(DTYPES, MODES.values()):
        yield timed(heads.head(peers.HEAD, (4096, 256, 32768), dtype, gradient), 3)
    yield from (
        timed(work, 9) for work in fine_tuning.against_no_skipping((4096, 256, 32768), "float32")
    )
    for its_peers in (peers.LOG_PROBS, peers.DISTILLING_HEAD):
        yield timed(heads.head(its_peers, (4096, 512, 32768), "float32"), 3)
        yield timed(heads.head(its_peers, (4096, 896, 151936), "float32"), 0)
    for dtype in DTYPES:
        yield timed(heads.head(peers.HEAD, (8192, 4096, 128256), dtype), 0)
    yield from (timed(work, 0) for work in heads.ways_to_call())
    yield timed(linen_models.resnet50(32), 0)


def attentions():
    yield from (timed(work, 5) for work in attention.for_cpus())
    yield from (timed(work, 3) for work in real_models.for_cpus())
    yield timed(smollm.step(), 3)


def core_sizes():
    """The five core operators alone, from a small batch to a large one."""
    for name, dtype in itertools.product(CORE, DTYPES):
        op = BY_NAME[name]
        for rows, columns in LOSS_SHAPES if name == "nll_loss" else ACTIVATION_SHAPES:
            setting = f"alone, {rows}x{columns} {dtype}"
            yield timed(Work.of(op.peers, [op], setting, (rows, columns), dtype), 25)


SUITES = {
    "operators": (operators, RESULTS),
    "losses": (losses, LOSS_RESULTS),
    "attention": (attentions, RESULTS.with_name("attention.json")),
    "sizes": (core_sizes, RESULTS.with_name("sizes.json")),
}


def machine():
    cpuinfo = Path("/proc/cpuinfo")
    model = cpuinfo.exists() and re.search(r"model name\s*: (.*)", cpuinfo.read_text())
    return {
        "processor": model[1] if model else platform.processor(),
        "cores": os.cpu_count(),
        "device": jax.devices()[0].device_kind,
        "versions": command.versions(*["torch"] * bool(torch)),
        "settings": {name: os.environ[name] for name in SETTINGS if name in os.environ},
    }


def main():
    parser = command.parser_for("speed", __doc__)
    parser.add_argument("--suite", choices=SUITES, help="default: all, each to its own file")
    args = parser.parse_args()
    suites = [suite for name, suite in SUITES.items() if args.suite in (None, name)]
    if args.filter or args.output:
        suites = [(lambda chosen=suites: [w for workloads, _ in chosen for w in workloads()], None)]
    for workloads, output in suites:
        command.run(parser, args, workloads(), machine(), output)


if __name__ == "__main__":
    main()
