"""Compiles jaxops and stock JAX for one and four H100s or TPU v5e chips, in bfloat16.

Run it with JAXOPS_ATTENTION=cudnn, which stands for a GPU on which cuDNN passed its check.
It reports temporary memory and bytes in collectives, which are the compiler's, and modelled time.
"""

import functools
import os
from pathlib import Path

import jax
from jax.sharding import NamedSharding, PartitionSpec

from benchmarks import (
    attention,
    command,
    core_operators,
    fine_tuning,
    heads,
    linen_models,
    llama,
    real_models,
)
from benchmarks.offline.targets import TARGETS
from benchmarks.work import Work
from catalog import peers, samples
from catalog.operators import races

DTYPE = "bfloat16"
RESULTS = Path(__file__).parent


def works():
    for its_peers, rows in races("elementwise", "rows", "loss").items():
        yield Work.of(its_peers, rows, "16384x1024", (16384, 1024), DTYPE)
    for its_peers, rows in races("rows", "loss").items():
        yield Work.of(its_peers, rows, "8192x4096", (8192, 4096), DTYPE)
        if its_peers in (peers.SOFTMAX, peers.LOG_SOFTMAX, peers.CROSS_ENTROPY):
            yield Work.of(its_peers, rows, "4096x32768", (4096, 32768), DTYPE)
    for shape in (
        (8192, 4096, 128256),
        (32768, 2304, 262144),
        (8192, 2048, 131072),
        (6000, 768, 50257),
    ):
        yield heads.head(peers.HEAD, shape, DTYPE)
    yield heads.head(peers.HEAD, (16384, 512, 32101), "float32")
    yield heads.head(peers.HEAD, (4096, 1024, 49152), "float16")
    yield heads.tied((4096, 2048, 128256), DTYPE)
    for its_peers in (peers.LOG_PROBS, peers.DISTILLING_HEAD):
        yield heads.head(its_peers, (8192, 2048, 131072), DTYPE)
    for layout in heads.LAYOUTS:
        yield heads.on_mesh(layout, (16384, 4096, 128256), DTYPE)
    yield from fine_tuning.for_accelerators()
    yield from attention.for_accelerators()
    yield from llama.steps()
    yield from real_models.for_accelerators()
    yield from linen_models.for_accelerators()
    yield from core_operators.for_accelerators()


def compile_for(target, work, function):
    """Each gradient is to be sharded like its input."""
    mesh = target.mesh(**work.mesh or {"d": 1})
    arguments = samples.abstract(
        work.arguments(), lambda axes: NamedSharding(mesh, PartitionSpec(*axes))
    )
    shardings = (None, jax.tree.map(lambda a: a.sharding, arguments[0]))
    shardings = shardings if work.gradient else None
    program = work.program(function)
    return target.compile(program, *arguments, stated=work.stated, out_shardings=shardings)


def measure(target, work, kernels, names):
    def facts(name, function):
        try:
            program, found = compile_for(target, work, function)
        except jax.errors.JaxRuntimeError as error:
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
            return {"failure": "does not fit"}
        for seconds, times, step in sorted(target.kernels(program), reverse=True)[:kernels]:
            results = " ".join(f"{r.dtype}{list(r.shape)}" for r in step.results)
            print(f"{name}: {1e3 * seconds:.3f} ms modelled in {times} x {step.name}, {results}")
        return found

    baselines = {name: facts(name, function) for name, function in work.baselines.items()}
    return {name: {"jaxops": facts("jaxops", work.ours[name])} | baselines for name in names}


def main():
    parser = command.parser_for("offline", __doc__)
    parser.add_argument(
        "--target", choices=TARGETS, help="default: each whose compiler is installed"
    )
    parser.add_argument(
        "--kernels", type=int, default=0, help="list so many of the slowest kernels"
    )
    args = parser.parse_args()
    chosen = [name for name, t in TARGETS.items() if t.is_installed and args.target in (None, name)]
    if not chosen:
        extras = " or ".join(f'pip install ".[{t.extra}]"' for t in TARGETS.values())
        parser.error(f"the compiler is missing. With Python 3.12 or later, run {extras}")
    if args.output and len(chosen) > 1:
        parser.error("--output holds one target's results; choose it with --target")
    if "h100" in chosen and "JAXOPS_ATTENTION" not in os.environ:
        parser.error(
            "no GPU is here to check cuDNN. Set JAXOPS_ATTENTION=cudnn, or xla to go without"
        )
    jax.config.update("jax_platforms", "cpu")
    for name in chosen:
        target = TARGETS[name]
        workloads = [(w.ours, functools.partial(measure, target, w, args.kernels)) for w in works()]
        machine = {"device": f"{target.title}, modelled", "versions": command.versions()}
        command.run(parser, args, workloads, machine, RESULTS / f"{name}.json")


if __name__ == "__main__":
    main()
