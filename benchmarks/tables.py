"""Turns a run's results, a dict from each workload's name to its sides' facts, into Markdown."""

import re

from benchmarks.command import seconds
from benchmarks.device import failures
from tools import pages

BASELINE_TITLES = {"stock": "usual", "tuned": "tuned", "bytes": "with bytes"}


def named(pattern, run):
    return [name for name in run if re.search(pattern, name)]


def speedup(found, *peers, ours="jaxops"):
    """Against the fastest of the peers that ran; by default, stock JAX as written."""
    theirs = [seconds(found[peer]) for peer in peers or ["stock"] if peer in found]
    return min(theirs) / seconds(found[ours]) if all([*theirs, seconds(found[ours])]) else None


def times(ratio):
    return "" if ratio is None else f"{ratio:.2f}x"


def milliseconds(facts):
    if not facts or not seconds(facts):
        return ""
    value = 1e3 * seconds(facts)
    return f"{value:.3g}" if value < 100 else f"{value:,.0f}"


def mebibytes(kind="temporary_bytes"):
    return lambda facts: f"{facts[kind] / 2**20:,.0f}" if kind in facts else facts["failure"]


def title(name):
    """The operator in code type, and the sizes readable."""
    name = re.sub(r"^(step|model|switch|attention|call|example|core|tuning,) ", "", name)
    name = re.sub(
        r"^(\w+_\w+|softmax)(?:\((\w+)\))?", lambda m: f"`{m[1]}`{f', {m[2]},' * bool(m[2])}", name
    )
    return re.sub(r"(?<=\d)x(?=\d)", " x ", name).replace("llama", "Llama")


def comparison(heading, pattern, run, unit="ms", **more):
    """Our time, the speed against each baseline, and the memory. `more` maps headings to cells."""
    names = named(pattern, run)
    sides = {s: name for s, name in BASELINE_TITLES.items() if any(s in run[n] for n in names)}

    def line(name):
        found = run[name]
        speeds = (times(speedup(found, side)) if side in found else "" for side in sides)
        sizes = (mebibytes()(found[side]) if side in found else "" for side in ("jaxops", *sides))
        others = (show(found) for show in more.values())
        return [title(name), milliseconds(found["jaxops"]), *speeds, *sizes, *others]

    speeds = (f"Speed-up over {name}" for name in sides.values())
    sizes = (f"MiB, {name}" for name in sides.values())
    return pages.table(
        [heading, f"Our {unit}", *speeds, "MiB, ours", *sizes, *more], map(line, names)
    )


def on_device(data):
    """For a file that `benchmarks.device` wrote."""

    def modelled(found):
        return milliseconds({"seconds": found["jaxops"].get("modelled_seconds")})

    def took_cudnn(found):
        return "yes" * found["jaxops"].get("cudnn_attention", False)

    about, total, failed = data["machine"], len(data["checks"]), failures(data["checks"])
    summary = (
        f"Measured on `{about['device']}` with JAX {about['versions']['jax']}, where "
        f"{total - len(failed)} of {total} checks passed."
    )
    summary += "".join(f" `{name}` failed." for name in failed)
    beside = {"jaxops on an H100: modelled ms": modelled, "cuDNN's attention": took_cudnn}
    return f"{summary}\n\n{comparison('Work', '', data['results'], **beside)}"
