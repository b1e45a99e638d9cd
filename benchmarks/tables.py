"""Turns a run's results, a dict from each workload's name to its sides' facts, into Markdown."""

import re

from benchmarks.command import seconds
from benchmarks.device import failures
from tools import pages

BASELINE_TITLES = {"stock": "As written", "tuned": "Tuned", "chunked": "Tuned, in chunks"}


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


def pair(found, show, baseline="stock"):
    both = [show(found[side]) for side in ("jaxops", baseline)]
    return " / ".join(both) if any(both) else ""


def title(name):
    """The operator in code type, and the sizes readable."""
    name = re.sub(r"^(step|switch|attention|call|example|tuning,) ", "", name)
    name = re.sub(
        r"^(\w+_\w+|softmax)(?:\((\w+)\))?", lambda m: f"`{m[1]}`{f', {m[2]},' * bool(m[2])}", name
    )
    return re.sub(r"(?<=\d)x(?=\d)", " x ", name).replace("llama", "Llama")


def comparison(heading, pattern, run, unit="ms", **more):
    """A column for jaxops and for each baseline. `more` maps headings to functions of a row."""
    names = named(pattern, run)
    baselines = [side for side in BASELINE_TITLES if any(side in run[name] for name in names)]

    def cell(found, side):
        if side not in found:
            return ""
        time = milliseconds(found[side]) if side == "jaxops" else times(speedup(found, side))
        return "; ".join(filter(None, [time, mebibytes()(found[side])]))

    def line(name):
        cells = (cell(run[name], side) for side in ("jaxops", *baselines))
        return [title(name), *cells, *(show(run[name]) for show in more.values())]

    is_timed = any(seconds(run[name]["jaxops"]) for name in names)
    titles = [f"{BASELINE_TITLES[side]}: {'speed; ' * is_timed}MiB" for side in baselines]
    ours = f"jaxops: {f'{unit}; ' * is_timed}MiB"
    return pages.table([heading, ours, *titles, *more], map(line, names))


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
