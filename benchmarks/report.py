"""Writes the manual's speed tables and plots from the benchmark's data files."""

import json
import statistics

from matplotlib.figure import Figure

from benchmarks.head import SMALL_CHUNK
from benchmarks.operators import ENTRIES
from benchmarks.speed import RESULTS, SIZES
from catalog.activations import SMOOTH
from tools import pages

DATA = json.loads(RESULTS.read_text())
FOUND = DATA["results"]
MAIN = "2^20 float32 gradient"
HEAD = "linear_cross_entropy 4096x256x32768"
PEERS = ("stock", "torch")
STEPS = sorted(name for name in FOUND if name.startswith("step "))
# The main run, then the shorter ones on other processors or with other settings.
RUNS = {"Main run": FOUND} | {
    path.stem.replace("_", " ").capitalize(): json.loads(path.read_text())["results"]
    for path in sorted(RESULTS.with_name("elsewhere").glob("*.json"))
}


def speedup(workload, *peers, ours="jaxops", run=FOUND):
    """Against the fastest of the peers that ran; by default, stock JAX."""
    found = run[workload]
    best = min(found[peer]["seconds"] for peer in peers or ["stock"] if peer in found)
    return best / found[ours]["seconds"]


def smooth_mean(run):
    return statistics.geometric_mean(speedup(f"{r.label} {MAIN}", *PEERS, run=run) for r in SMOOTH)


def times(ratio):
    return f"{ratio:.2f}x"


def milliseconds(facts):
    if facts is None or "seconds" not in facts:
        return ""
    value = 1e3 * facts["seconds"]
    return f"{value:.3g}" if value < 100 else f"{value:,.0f}"


def mebibytes(facts, kind="temporary_bytes"):
    return f"{facts[kind] / 2**20:,.0f}" if kind in facts else ""


def pair(workload, show):
    return " / ".join(show(FOUND[workload][side]) for side in ("jaxops", "stock"))


def time_speed_and_memory(workload):
    return [pair(workload, milliseconds), times(speedup(workload)), pair(workload, mebibytes)]


def machine():
    about = DATA["machine"]
    versions = ", ".join(f"{name} {version}" for name, version in about["versions"].items())
    controls = [speedup(f"{name} {MAIN}", ours="control") for name in ENTRIES]
    return (
        f"Measured on `{about['device']}`: {about['cores']} cores of an {about['processor']}, with "
        f"{versions}. Raced against itself in the operators' main setting, stock JAX scored "
        f"{times(min(controls))} to {times(max(controls))}; ratios in that range are ties."
    )


def operators():
    def line(name):
        workload = f"{name} {MAIN}"
        found = FOUND[workload]
        return [
            f"`{name}`",
            *(milliseconds(found.get(who)) for who in ("jaxops", "stock", "torch", "floor")),
            times(speedup(workload, *PEERS)),
            pair(workload, lambda facts: mebibytes(facts, "saved_bytes")),
        ]

    header = ["Operator", "jaxops", "Stock", "PyTorch", "Floor", "Against the faster peer"]
    return pages.table([*header, "Saved MiB, jaxops / stock"], map(line, ENTRIES))


def settings():
    columns = {"Forward": "2^20 float32 forward", "bfloat16": "2^20 bfloat16 gradient"}
    columns |= {"bfloat16, forward": "2^20 bfloat16 forward"}
    columns |= {size: f"{size} float32 gradient" for size in SIZES if size != "2^20"}

    def line(name):
        eager = pair(f"{name} eager", lambda facts: f"{1e6 * facts['seconds']:.0f}")
        return [f"`{name}`", *(times(speedup(f"{name} {c}")) for c in columns.values()), eager]

    return pages.table(["Operator", *columns, "Eager µs, jaxops / stock"], map(line, ENTRIES))


def step_title(name):
    return name.removeprefix("step ").replace(" ", " with ", 1)


def steps():
    def line(name):
        compiling = pair(name, lambda facts: f"{facts['compile_seconds']:.1f}")
        return [step_title(name), *time_speed_and_memory(name), compiling]

    header = ["Step", "ms", "Speed", "Temporary MiB", "Compile s"]
    return pages.table(header, map(line, STEPS))


def attention():
    def line(name):
        work = name.removeprefix("attention ").replace(" ", ", ")
        return [work, *time_speed_and_memory(name)]

    names = [name for name in FOUND if name.startswith("attention ")]
    return pages.table(["Attention", "ms", "Speed", "Temporary MiB"], map(line, names))


def machines():
    def line(title, workload, *peers):
        return [title, *(times(speedup(workload, *peers, run=run)) for run in RUNS.values())]

    names = ("softplus", "sigmoid", "tanh", "silu", "gelu(approximate=False)", "softmax", "dropout")
    rows = [
        ["Smooth family, geometric mean", *(times(smooth_mean(run)) for run in RUNS.values())],
        *(line(f"`{name}`", f"{name} {MAIN}", *PEERS) for name in names),
        line("Fast dropout, against the floor", f"dropout(generator=fast) {MAIN}", "floor"),
        *(line(step_title(name), name) for name in STEPS),
        line("Fused head", f"{HEAD} float32 gradient"),
    ]
    return pages.table(["Work", *RUNS], rows)


def losses():
    def lines(name):
        for i, (who, facts) in enumerate(FOUND[name].items()):
            if who not in ("floor", "control"):
                who = who.replace("small chunks", f"`chunk_size={SMALL_CHUNK}`")
                yield ["" if i else name, who, milliseconds(facts), mebibytes(facts)]

    names = [name for name in FOUND if "512x" in name or name.startswith("linear_")]
    rows = [row for name in names for row in lines(name)]
    return pages.table(["Work", "Contender", "ms", "Temporary MiB"], rows)


def headlines():
    work = {
        "Softplus, value and gradient": f"softplus {MAIN}",
        "Dropout with Flax's masks, value and gradient": f"dropout {MAIN}",
        "MLP training step": "step mlp softplus",
        "Transformer training step": "step transformer gelu",
        "Language-model head, 4,096 tokens by 32,768 words": f"{HEAD} float32 gradient",
    }

    def span(name):
        ratios = [speedup(name, run=run) for run in RUNS.values()]
        return f"{min(ratios):.1f}x to {max(ratios):.1f}x"

    rows = [[title, span(name), pair(name, mebibytes)] for title, name in work.items()]
    return pages.table(["Work", "Speed against stock JAX", "Temporary MiB, jaxops / stock"], rows)


def plot():
    names = sorted(ENTRIES, key=lambda name: -speedup(f"{name} {MAIN}"))
    figure = Figure((10, 4.4), layout="constrained")
    panel = figure.subplots()
    labels = [
        name.replace("binary_cross_entropy_with_logits", "binary_cross_entropy") for name in names
    ]
    bars = panel.bar(labels, [speedup(f"{n} {MAIN}") for n in names], color=pages.COLORS["jaxops"])
    panel.bar_label(bars, fmt="%.1f", fontsize=8, padding=2, bbox={"fc": "w", "lw": 0, "pad": 0})
    panel.axhline(1, color=pages.COLORS["stock"], label="jax.nn, Flax and Optax")
    panel.set_xticks(range(len(names)), labels, rotation=50, ha="right", rotation_mode="anchor")
    panel.set(ylabel="times as fast", title="Value and gradient, $2^{20}$ float32 elements, CPU")
    panel.margins(x=0.01, y=0.08)
    panel.legend()
    pages.save(figure, "speed")


if __name__ == "__main__":
    for section in (machine, operators, settings, steps, attention, machines, losses):
        pages.fill(pages.DOCS / "performance.md", section.__name__, section())
    pages.fill(pages.ROOT / "README.md", "headlines", headlines())
    plot()
