"""Times jaxops beside its peers, on whatever backend JAX has, and writes one data file.

With a filter, it replaces only those workloads in a file from the same machine.
"""

import argparse
import functools
import importlib.metadata
import itertools
import json
import os
import platform
import re
from pathlib import Path

import jax
from tqdm import tqdm

from benchmarks import head, operators, steps
from benchmarks.attention import attention
from benchmarks.measuring import race, torch

RESULTS = Path(__file__).with_name("results.json")
SIZES = {"2^14": 2**14, "2^20": 2**20, "10x2^20": 10 * 2**20}
MODES = {"gradient": True, "forward": False}
DTYPES = ("float32", "bfloat16")
SETTINGS = ("XLA_FLAGS", "GLIBC_TUNABLES")


def workloads():
    """Triples of a name, a function that builds the contenders, and the number of rounds."""
    later = functools.partial
    for name in operators.ENTRIES:
        for size, dtype, mode in itertools.product(SIZES, DTYPES, MODES):
            shape = (SIZES[size] // operators.WIDTH, operators.WIDTH)
            build = later(operators.operator, name, shape, dtype, MODES[mode])
            rounds = 3 if size != "2^20" else 25 if (dtype, mode) == ("float32", "gradient") else 9
            yield f"{name} {size} {dtype} {mode}", build, rounds
        yield f"{name} eager", later(operators.eager, name), 15
    for name in ("nll_loss", "cross_entropy"):
        build = later(operators.operator, name, (512, 32768), "float32", True)
        yield f"{name} 512x32768 float32 gradient", build, 15
    shape = (4096, 256, 32768)
    for dtype, mode in itertools.product(DTYPES, MODES):
        name = f"linear_cross_entropy 4096x256x32768 {dtype} {mode}"
        yield name, later(head.head, shape, dtype, MODES[mode]), 3
    yield "linear_cross_entropy more tokens", later(head.more_tokens, *shape), 2
    for dtype in DTYPES:
        name = f"linear_cross_entropy 8192x4096x128256 {dtype} memory"
        yield name, later(head.memory_only, 8192, 4096, 128256, dtype), 0
    for mask, dtype, mode in itertools.product(("full", "causal"), DTYPES, MODES):
        build = later(attention, mask == "causal", dtype, MODES[mode])
        yield f"attention {mask} {dtype} {mode}", build, 9
    for activation in ("softplus", "tanh", "gelu"):
        yield f"step mlp {activation}", later(steps.mlp, activation), 15
    for activation in ("tanh", "gelu", "softmax"):
        yield f"step mlp {activation}, no dropout", later(steps.mlp, activation, False), 15
    for activation in ("gelu", "swiglu"):
        yield f"step transformer {activation}", later(steps.transformer, activation), 7


def machine():
    cpuinfo = Path("/proc/cpuinfo")
    model = cpuinfo.exists() and re.search(r"model name\s*: (.*)", cpuinfo.read_text())
    packages = ["jax", "jaxlib", "flax", "optax", *(["torch"] if torch else [])]
    return {
        "processor": model[1] if model else platform.processor(),
        "cores": os.cpu_count(),
        "device": jax.devices()[0].device_kind,
        "versions": {name: importlib.metadata.version(name) for name in packages},
        "settings": {name: os.environ[name] for name in SETTINGS if name in os.environ},
    }


def describe(name, results):
    def figures(facts):
        time = f"{1e3 * facts['seconds']:.3g} ms" if "seconds" in facts else ""
        memory = facts.get("temporary_bytes", 0) / 2**20
        return f"{time} ({memory:.0f} MiB)" if memory >= 1 else time

    ours, stock = (results.get(side, {}).get("seconds") for side in ("jaxops", "stock"))
    ratio = f"{stock / ours:5.2f}x" if ours and stock else "      "
    return f"{ratio} {name}: " + ", ".join(f"{who} {figures(f)}" for who, f in results.items())


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed", description=__doc__)
    parser.add_argument("filter", nargs="?", default="", help="a regular expression for the names")
    parser.add_argument("--output", type=Path, help=f"default without a filter: {RESULTS.name}")
    parser.add_argument("--list", action="store_true", help="only print the names")
    args = parser.parse_args()
    chosen = [workload for workload in workloads() if re.search(args.filter, workload[0])]
    if not chosen:
        parser.error(f"no workload matches {args.filter!r}; see --list")
    if args.list:
        print("\n".join(name for name, *_ in chosen))
        return

    output, results = args.output or (None if args.filter else RESULTS), {}
    if args.filter and output and output.exists():
        stored = json.loads(output.read_text())
        if stored["machine"] != machine():
            parser.error(f"{output} is from another machine or settings; name another --output")
        results = stored["results"]
    for name, build, rounds in tqdm(chosen, unit="workload", disable=None):
        results[name] = race(build(), rounds)
        tqdm.write(describe(name, results[name]))
    if output:
        # One line per workload and four digits keep the file small and its diffs readable.
        rounded = json.loads(json.dumps(results), parse_float=lambda s: float(f"{float(s):.4g}"))
        lines = ",\n".join(f"{json.dumps(name)}: {json.dumps(r)}" for name, r in rounded.items())
        output.write_text(f'{{"machine": {json.dumps(machine())}, "results": {{\n{lines}\n}}}}\n')


if __name__ == "__main__":
    main()
