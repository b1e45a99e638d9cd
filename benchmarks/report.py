"""Writes the manual's speed tables and plots from the benchmarks' data files."""

import json
import statistics

from matplotlib.figure import Figure

from benchmarks import device, speed
from benchmarks.offline.targets import TARGETS
from benchmarks.tables import (
    BASELINE_TITLES,
    comparison,
    mebibytes,
    milliseconds,
    named,
    on_device,
    pair,
    speedup,
    times,
    title,
)
from catalog.activations import SMOOTH
from catalog.operators import races
from tools import pages


def _read_all(folder):
    return {path.stem: json.loads(path.read_text()) for path in sorted(folder.glob("*.json"))}


def _labels(*kinds):
    return [row.label for rows in races(*kinds).values() for row in rows]


DATA, LOSS_DATA = (json.loads(path.read_text()) for path in (speed.RESULTS, speed.LOSS_RESULTS))
FOUND, LOSSES = DATA["results"], LOSS_DATA["results"]
MAIN = "2^20 float32 gradient"
PEERS = ("stock", "torch")
LABELS = _labels("elementwise", "rows")
LOSS_ROW = rf"^({'|'.join(_labels('loss'))}) "
# The main run, then the shorter ones on other processors or with other settings.
RUNS = {"Main run": FOUND} | {
    stem.replace("_", " ").capitalize(): data["results"]
    for stem, data in _read_all(speed.RESULTS.with_name("elsewhere")).items()
}
MODELLED = {
    TARGETS[stem].title: data["results"] for stem, data in _read_all(device.MODELLED.parent).items()
}


def _hardware(about):
    versions = ", ".join(f"{name} {version}" for name, version in about["versions"].items())
    return f"Measured on {about['cores']} cores of an {about['processor']}, with {versions}."


def _ties(rows):
    controls = [speedup(found, ours="control") for found in rows if "seconds" in found["control"]]
    return (
        f"Raced against itself, stock JAX scored {times(min(controls))} to {times(max(controls))}; "
        "ratios in that range are ties."
    )


def machine():
    return f"{_hardware(DATA['machine'])} {_ties(FOUND[f'{name} {MAIN}'] for name in LABELS)}"


def devices():
    found = [
        data for stem, data in _read_all(device.RESULTS).items() if not stem.endswith("_small")
    ]
    return "\n\n".join(map(on_device, found)) or "No device has been measured yet."


def _modelled(heading, pattern, **more):
    tables = (
        comparison(heading.format(name), pattern, run, "modelled ms", **more)
        for name, run in MODELLED.items()
    )
    return "\n\n".join(tables).replace(" bfloat16", "")


def modelled_models():
    return _modelled("One {}", "^step (?!.*devices)|^switch ")


def modelled_heads():
    return _modelled("One {}", f"^linear_(?!.*split)|{LOSS_ROW}")


def modelled_meshes():
    def traffic(found):
        return pair(found, mebibytes("collective_bytes"), "tuned")

    return _modelled("Four {}s", "split|devices", **{"MiB in collectives, jaxops / tuned": traffic})


def modelled_operators():
    sizes = ("16384x1024", "8192x4096", "4096x32768")
    columns = [(name, size) for name in MODELLED for size in sizes]

    def line(label):
        cells = [MODELLED[name].get(f"{label} {size}") for name, size in columns]
        return [f"`{label}`", *(times(found and speedup(found)) for found in cells)]

    header = [f"{name}, {title(size)}" for name, size in columns]
    return pages.table(["Modelled speed", *header], map(line, LABELS))


def models():
    return comparison("Flax model", "^switch (?!activation)", FOUND)


def steps():
    def compiling(found):
        return pair(found, lambda facts: f"{facts['compile_seconds']:.1f}")

    return comparison("Step", "^step ", FOUND, **{"Compile s": compiling})


def attention():
    return comparison("Attention", "^attention ", FOUND)


def losses():
    in_torch = {"PyTorch ms": lambda found: milliseconds(found.get("torch"))}
    table = comparison("Work", "^(?!call )", LOSSES, **in_torch)
    return f"{_hardware(LOSS_DATA['machine'])} {_ties(LOSSES.values())}\n\n{table}"


def calls():
    return comparison("`linear_cross_entropy`, called", "^call ", LOSSES)


def operators():
    def line(name):
        found = FOUND[f"{name} {MAIN}"]
        return [
            f"`{name}`",
            *(milliseconds(found.get(who)) for who in ("jaxops", "stock", "torch", "floor")),
            times(speedup(found, *PEERS)),
            pair(found, mebibytes("saved_bytes")),
        ]

    header = ["Operator", "jaxops", "Stock", "PyTorch", "Floor", "Against the faster peer"]
    return pages.table([*header, "Saved MiB"], map(line, LABELS))


def settings():
    columns = {"Forward": "2^20 float32 forward", "bfloat16": "2^20 bfloat16 gradient"}
    columns |= {"bfloat16, forward": "2^20 bfloat16 forward"}
    columns |= {size: f"{size} float32 gradient" for size in speed.SIZES if size != "2^20"}

    def line(name):
        eager = pair(FOUND[f"{name} eager"], lambda facts: f"{1e6 * facts['seconds']:.0f}")
        ratios = (speedup(FOUND[f"{name} {column}"]) for column in columns.values())
        return [f"`{name}`", *map(times, ratios), eager]

    return pages.table(["Operator", *columns, "Eager µs"], map(line, LABELS))


def machines():
    def line(heading, workload, *peers):
        return [heading, *(times(speedup(run[workload], *peers)) for run in RUNS.values())]

    def smooth_mean(run):
        return statistics.geometric_mean(speedup(run[f"{r.label} {MAIN}"], *PEERS) for r in SMOOTH)

    names = ["softplus", "tanh", "silu", "gelu(approximate=False)"]
    names += ["softmax", "dropout", "layer_norm"]
    rows = [
        ["Smooth family, geometric mean", *(times(smooth_mean(run)) for run in RUNS.values())],
        *(line(f"`{name}`", f"{name} {MAIN}", *PEERS) for name in names),
        *(line(f"Flax {title(name)}", name) for name in named("^switch (?!activation)", FOUND)),
    ]
    return pages.table(["Work", *RUNS], rows)


def headlines():
    def line(work, where, found, baseline):
        figures = times(speedup(found, baseline)), pair(found, mebibytes(), baseline)
        return [work, where, BASELINE_TITLES[baseline], *figures]

    llama, head = "step llama, {} attention, checkpointed", "linear_cross_entropy{} {}"
    large = "8192x4096x128256 bfloat16"
    modelled = [
        (
            "Llama-3.2-1B step, checkpointed, JAX's default attention",
            llama.format("default"),
            "stock",
        ),
        ("The same with cuDNN's attention on both sides", llama.format("cuDNN"), "tuned"),
        ("Linen GPT step, one import changed", "switch GPT", "stock"),
        ("Head and loss, 8,192 tokens, 4,096 wide, 128,256 words", head.format("", large), "tuned"),
        ('The same with `optimize="memory"`', head.format("(memory)", large), "chunked"),
    ]
    small_head = LOSSES[head.format("", "4096x256x32768 float32")]
    measured = [
        (
            "Linen MLP step with dropout, one import changed",
            FOUND["switch mlp, batch 8192"],
            "stock",
        ),
        ("Head and loss, 4,096 tokens, 256 wide, 32,768 words", small_head, "tuned"),
    ]
    rows = [
        line(work, f"{name}, bfloat16, modelled", run[workload], baseline)
        for name, run in MODELLED.items()
        for work, workload, baseline in modelled
    ]
    rows += [line(work, "CPU, float32, measured", *rest) for work, *rest in measured]
    header = ["Work", "Device", "Baseline", "Speed", "Temporary MiB, jaxops / baseline"]
    return pages.table(header, rows)


def plot():
    ratios = {name: speedup(FOUND[f"{name} {MAIN}"]) for name in LABELS}
    names = sorted(ratios, key=ratios.get, reverse=True)
    figure = Figure((10, 4.4), layout="constrained")
    panel = figure.subplots()
    bars = panel.bar(names, [ratios[name] for name in names], color=pages.COLORS["jaxops"])
    panel.bar_label(bars, fmt="%.1f", fontsize=8, padding=2, bbox={"fc": "w", "lw": 0, "pad": 0})
    panel.axhline(1, color=pages.COLORS["stock"], label="jax.nn and Flax")
    panel.set_xticks(range(len(names)), names, rotation=50, ha="right", rotation_mode="anchor")
    panel.set(ylabel="times as fast", title="Value and gradient, $2^{20}$ float32 elements, CPU")
    panel.margins(x=0.01, y=0.08)
    panel.legend()
    pages.save(figure, "speed")


if __name__ == "__main__":
    on_accelerators = (
        devices,
        modelled_models,
        modelled_heads,
        modelled_meshes,
        modelled_operators,
    )
    on_cpu = (machine, models, steps, losses, calls, operators, settings, attention, machines)
    for section in (*on_accelerators, *on_cpu):
        pages.fill(pages.DOCS / "performance.md", section.__name__, section())
    pages.fill(pages.ROOT / "README.md", "headlines", headlines())
    plot()
