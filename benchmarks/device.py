"""Checks every operator on your device, then times the headline workloads there.

Each time is printed beside the one modelled for an H100. It downloads nothing.
"""

import argparse
import functools
import json
import re
import sys
import time
from pathlib import Path

import jax
from tqdm import tqdm

from benchmarks import (
    attention,
    command,
    core_operators,
    fine_tuning,
    heads,
    llama,
    real_models,
    speed,
)
from benchmarks.checks import checks, compute_capability
from benchmarks.measuring import Contender, compiled, race
from benchmarks.work import Work
from catalog import peers, samples
from catalog.operators import races
from jaxops._base.settings import assumed_platform

RESULTS = Path(__file__).with_name("devices")
MODELLED = Path(__file__).with_name("offline") / "h100.json"


def works(small, dtype):
    """The most telling first, since a slow device may not reach the last."""
    yield from core_operators.for_a_device(small, dtype)
    rows = races("loss")[peers.CROSS_ENTROPY]
    head_shape = (256, 64, 4096) if small else (8192, 4096, 128256)
    yield fine_tuning.masked_mean(head_shape, 0.5, dtype=dtype)
    head = heads.head(peers.HEAD, head_shape, dtype)
    yield head._replace(ours=dict(list(head.ours.items())[:2]))
    shape = (64, 512) if small else (4096, 32768)
    yield Work.of(peers.CROSS_ENTROPY, rows, f"{shape[0]}x{shape[1]}", shape, dtype)
    sizes = (2, 64, 4, 16) if small else (4, 2048, 32, 64)
    yield attention.on_accelerator(sizes, dtype, True, sizes[2] // 4)
    yield attention.on_cudnn((2, 17, 4, 16) if small else (128, 197, 12, 64), dtype=dtype)
    yield attention.like_flax(sizes if small else (16, 1024, 12, 64), dtype, "causal", 0.1)
    for kind in ("own", "cuDNN")[: 1 + (compute_capability() >= 8)]:
        sizes = llama.SMALL if small else llama.Sizes()
        yield llama.step(kind, "checkpointed", sizes=sizes, dtype=dtype)
    for model in real_models.MODELS:
        yield model.work(model.TINY if small else model.Sizes(), dtype)


def _first_line(error):
    return f"{type(error).__name__}: {error}".splitlines()[0][:200]


def run_checks(chosen, save):
    """Each check's error as a share of its bound, or why it could not run."""
    shares = {}
    for check in tqdm(chosen, unit="check", disable=None):
        try:
            shares[check.name] = float(f"{check.error() / check.bound:.3g}")
        except Exception as error:  # One operator's failure must not hide the others' results.
            shares[check.name] = _first_line(error)
        save(shares)
    return shares


def failures(shares):
    return {name: s for name, s in shares.items() if isinstance(s, str) or not s <= 1}


def failed_races(results):
    """Returns why jaxops did not run, unless the work is too large for every side."""
    return {
        name: sides["jaxops"]["failure"]
        for name, sides in results.items()
        if "failure" in sides["jaxops"]
        and not (
            "RESOURCE_EXHAUSTED" in sides["jaxops"]["failure"]
            and all("failure" in facts for facts in sides.values())
        )
    }


def measure(work, modelled, deadline, names):
    if time.monotonic() > deadline:
        tqdm.write(f"No time is left for {names[0]}; raise --minutes.")
        return {}
    arguments = functools.cache(lambda: samples.drawn(work.arguments()))

    def contender(side, function):
        try:
            with assumed_platform("cpu" if side == "bytes" else None):  # A CPU packs no bits.
                found = compiled(work.program(function), *arguments())
            found.run()
        except Exception as error:  # A baseline may not fit, or may need cuDNN.
            return Contender(None, {"failure": _first_line(error)})
        return found

    def beside_model(name, side, facts):
        seconds = modelled.get(name, {}).get(side, {}).get("modelled_seconds")
        return facts | ({"modelled_seconds": seconds} if seconds and "seconds" in facts else {})

    sides = {name: work.ours[name] for name in names} | work.baselines
    found = race({side: contender(side, function) for side, function in sides.items()}, rounds=5)
    return {
        name: {
            side: beside_model(name, side, found[name if side == "jaxops" else side])
            for side in ("jaxops", *work.baselines)
        }
        for name in names
    }


def main(argv=None):
    parser = argparse.ArgumentParser(prog="python -m benchmarks.device", description=__doc__)
    parser.add_argument("filter", nargs="?", default="", help="a regular expression for the names")
    parser.add_argument("--output", type=Path, help="default: a file in benchmarks/devices")
    parser.add_argument("--small", action="store_true", help="use sizes that suit a CPU")
    parser.add_argument(
        "--minutes", type=float, default=8, help="start no workload after so many; default: 8"
    )
    parser.add_argument(
        "--dtype", choices=("bfloat16", "float16"), help="default: bfloat16, if the device has it"
    )
    args = parser.parse_args(argv)
    dtype = args.dtype or ("float16" if 0 < compute_capability() < 8 else "bfloat16")
    deadline, machine = time.monotonic() + 60 * args.minutes, speed.machine()
    if jax.default_backend() == "cpu" and not args.small:
        parser.error("JAX sees no GPU or TPU. Install its CUDA extra, or pass --small")
    name = re.sub(r"\W+", "_", machine["device"]).lower() + "_small" * args.small
    args.output = args.output or RESULTS / f"{name}.json"
    args.output.parent.mkdir(parents=True, exist_ok=True)

    is_modelled = dtype == "bfloat16" and not args.small
    modelled = json.loads(MODELLED.read_text())["results"] if is_modelled else {}
    workloads = [
        (work.ours, functools.partial(measure, work, modelled, deadline))
        for work in works(args.small, dtype)
    ]
    workloads = command.matching(workloads, args.filter)
    chosen = [c for c in checks(args.small, dtype) if re.search(args.filter, c.name)]
    if not (chosen or workloads):
        parser.error(f"no check or workload matches {args.filter!r}")

    def save(shares, results):
        command.write(args.output, results, machine=machine, checks=shares)

    shares = run_checks(chosen, lambda shares: save(shares, {}))
    for name, share in failures(shares).items():
        print(f"FAILED {name}: {share}" + " times its bound" * (not isinstance(share, str)))
    print(f"{len(shares) - len(failures(shares))} of {len(shares)} checks passed.")

    results = command.measure_all(workloads, functools.partial(save, shares))
    for name, reason in failed_races(results).items():
        print(f"FAILED {name}: {reason}")
    print(f"Wrote {args.output}.")
    return int(bool(failures(shares) or failed_races(results)))


if __name__ == "__main__":
    sys.exit(main())
