"""The command line and the data file of a benchmark."""

import argparse
import importlib.metadata
import json
import re
from pathlib import Path

from tqdm import tqdm


def versions(*packages):
    return {name: importlib.metadata.version(name) for name in ("jax", "flax", "optax", *packages)}


def parser_for(name, description):
    parser = argparse.ArgumentParser(prog=f"python -m benchmarks.{name}", description=description)
    parser.add_argument("filter", nargs="?", default="", help="a regular expression for the names")
    parser.add_argument("--output", type=Path, help="default without a filter: the manual's file")
    parser.add_argument("--list", action="store_true", help="only print the names")
    return parser


def seconds(facts):
    """The measured time if there is one, else the modelled one."""
    return facts.get("seconds", facts.get("modelled_seconds"))


def _describe(name, results):
    def figures(facts):
        kinds = {"seconds": "ms", "modelled_seconds": "ms modelled"}
        parts = [f"{1e3 * facts[kind]:.3g} {unit}" for kind, unit in kinds.items() if kind in facts]
        for kind, unit in (("temporary_bytes", "MiB"), ("collective_bytes", "MiB in collectives")):
            if facts.get(kind, 0) >= 2**20:
                parts.append(f"{facts[kind] / 2**20:.0f} {unit}")
        return ", ".join(parts) or facts.get("failure", "")

    ours, stock = (seconds(results[side]) for side in ("jaxops", "stock"))
    ratio = f"{stock / ours:5.2f}x" if ours and stock else "      "
    return f"{ratio} {name}: " + "; ".join(f"{who} {figures(f)}" for who, f in results.items())


def matching(workloads, pattern):
    """`workloads` are pairs of names and a function from some of them to their results."""
    chosen = [([n for n in names if re.search(pattern, n)], f) for names, f in workloads]
    return [(names, measure) for names, measure in chosen if names]


def measure_all(workloads, save=lambda results: None):
    """Their results by name. Each is printed as it arrives, and all so far go to `save`."""
    results = {}
    for names, measure in tqdm(workloads, unit="workload", disable=None):
        for name, found in measure(names).items():
            results[name] = found
            tqdm.write(_describe(name, found))
        save(results)
    return results


def write(path, results, **about):
    """One line per workload and four digits keep the file small and its diffs readable."""
    rounded = json.loads(json.dumps(results), parse_float=lambda s: float(f"{float(s):.4g}"))
    lines = ",\n".join(f"{json.dumps(name)}: {json.dumps(r)}" for name, r in rounded.items())
    path.write_text(f'{json.dumps(about)[:-1]}, "results": {{\n{lines}\n}}}}\n')


def run(parser, args, workloads, machine, default_output):
    """With a filter, it replaces only those results in a file from the same machine."""
    chosen = matching(workloads, args.filter)
    if not chosen:
        parser.error(f"no workload matches {args.filter!r}; see --list")
    if args.list:
        print("\n".join(name for names, _ in chosen for name in names))
        return

    output, results = args.output or (None if args.filter else default_output), {}
    if args.filter and output and output.exists():
        stored = json.loads(output.read_text())
        if stored["machine"] != machine:
            parser.error(f"{output} is from another machine or settings; name another --output")
        results = stored["results"]
    results |= measure_all(chosen)
    if output:
        write(output, results, machine=machine)
