"""Writes the manual's speed tables and plots from the benchmarks' data files."""

import json
import statistics

from matplotlib.figure import Figure

from benchmarks import core_operators, device, first_step, speed
from benchmarks.offline.targets import TARGETS
from benchmarks.tables import (
    comparison,
    mebibytes,
    milliseconds,
    named,
    on_device,
    speedup,
    times,
    title,
)
from catalog.operators import races
from tools import pages


def _read_all(folder):
    return {path.stem: json.loads(path.read_text()) for path in sorted(folder.glob("*.json"))}


DATA = {name: json.loads(path.read_text()) for name, (_, path) in speed.SUITES.items()}
FOUND = {name: found for data in DATA.values() for name, found in data["results"].items()}
MAIN = "2^20 float32 gradient"
LABELS = [row.label for rows in races("elementwise", "rows").values() for row in rows]
MODELLED = {
    TARGETS[stem].title: data["results"] for stem, data in _read_all(device.MODELLED.parent).items()
}
LARGE_HEAD = "8192x4096x128256 bfloat16"


def machine():
    # The table of sizes names its own machine.
    about, *others = (data["machine"] for name, data in DATA.items() if name != "sizes")
    if any(other != about for other in others):
        raise SystemExit("The data files are from different machines. Run every suite on one.")
    versions = ", ".join(f"{name} {version}" for name, version in about["versions"].items())
    controls = (speedup(found, ours="control") for found in FOUND.values())
    low, *_, high = statistics.quantiles(filter(None, controls), n=20)
    return (
        f"Measured on {about['cores']} cores of an {about['processor']}, with {versions}. Timed "
        f"against itself, stock scored {times(low)} to {times(high)} in nine workloads of ten; "
        "ratios in that range are ties."
    )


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


def modelled_steps():
    patterns = (
        "^step llama, own (?!.*devices)|^switch (Embed|GroupNorm|ResNet blocks)",
        rf"^linear_cross_entropy(\(memory\))? {LARGE_HEAD}",
        r"^linear_cross_entropy (6000x.*|.* float(16|32))$",
        r"^linear_distillation_loss\(speed|^tuning(?!.*(split|accuracy|top))",
    )
    return _modelled("One {}", "|".join(patterns))


def modelled_meshes():
    def exchanged(side):
        return lambda found: mebibytes("collective_bytes")(found[side])

    pattern = r"^linear_cross_entropy .*(batch|hidden axis) split|^tuning.*split"
    pattern += r"|own.*checkpointed.*devices"
    traffic = {"MiB exchanged": exchanged("jaxops"), "MiB exchanged, tuned": exchanged("tuned")}
    return _modelled("Four {}s", pattern, **traffic)


def modelled_attention():
    return _modelled("One {}", "^attention (?!.*(split|padded|8x1000|64x256|577|x36|2047|lengths))")


def _beside_torch():
    processor = DATA["attention"]["machine"]["processor"]
    return {f"PyTorch on an {processor}: ms": lambda found: milliseconds(found.get("torch"))}


def attention():
    pattern = r"^attention \d+x(?!1499)"
    return comparison("CPU", pattern, FOUND, **_beside_torch()).replace(" float32", "")


def models():
    pattern = r"^example|^switch (attention module$|relu|\w+, batch (8192|32|128|512))"
    return comparison("Step", pattern, FOUND)


def losses():
    pattern = r"^(cross_entropy|binary\w+|distillation_loss) 512x32768 float32$"
    pattern += r"|^linear_cross_entropy 4096x256x32768 \w+$"
    return comparison("Work", pattern, FOUND, **_beside_torch())


def skipping():
    def line(head):
        rows = (FOUND[name] for name in named(f"^skipping, {head}", FOUND))
        return [head.capitalize(), *(times(speedup(found)) for found in rows)]

    header = ["Speed-up over no `ignore_index`", "All tokens count", "Half count", "15% count"]
    return pages.table(header, map(line, ("mean", "log-probabilities")))


def _memory_share(found):
    return found["jaxops"]["temporary_bytes"] / found["stock"]["temporary_bytes"]


def _in_context(operator, context):
    return MODELLED["H100"][f"core {operator} in {context}"]


def contexts():
    def line(context):
        results = (_in_context(operator, context) for operator in core_operators.OPERATORS)
        return [context, *(f"{times(speedup(r))} ({_memory_share(r):.2f})" for r in results)]

    names = (name.replace("(keep=output)", ' keep="output"') for name in core_operators.OPERATORS)
    header = ["One H100, modelled", *(f"`{name}`" for name in names)]
    return pages.table(header, map(line, core_operators.CONTEXTS))


def sizes():
    about, run = DATA["sizes"]["machine"], DATA["sizes"]["results"]

    def line(name):
        def at(dtype):
            found = {n.split()[2]: run[n] for n in named(f"^{name} .* {dtype}$", run)}
            return ", ".join(f"{times(speedup(r))} at {title(size)}" for size, r in found.items())

        return [f"`{name}`", *map(at, speed.DTYPES)]

    header = [f"{about['cores']} cores of an {about['processor']}", *speed.DTYPES]
    return pages.table(header, map(line, speed.CORE))


def first_steps():
    runs = {name: json.loads(path.read_text()) for name, path in first_step.RESULTS.items()}

    def cells(found):
        if found is None:
            return ["", ""]
        phases = [f"{phase}_seconds" for phase in first_step.PHASES]
        shown = phases if phases[0] in found["stock"] else ["seconds"]
        both = (" + ".join(f"{facts[part]:.2f}" for part in shown) for facts in found.values())
        return [f"{1 / speedup(found):.2f}", ", against ".join(both)]

    def line(name):
        return [name, *(cell for run in runs.values() for cell in cells(run["results"].get(name)))]

    header = ["Work", "CPU: our time over stock's", "CPU: seconds"]
    header += ["H100: our time over stock's", "H100: seconds"]
    on_cpu, for_h100 = (
        f"{about['cores']} cores of an {about['processor']} with JAX {about['versions']['jax']}"
        for about in (run["machine"] for run in runs.values())
    )
    table = pages.table(header, map(line, runs["cpu"]["results"]))
    return f"{table}\n\nThe CPU's compiler ran on {on_cpu}, and the H100's on {for_h100}."


def core():
    def line(name, in_float32, in_bfloat16):
        both = FOUND[f"{name} {in_float32}"], FOUND[f"{name} {in_bfloat16}"]
        saved = (mebibytes("saved_bytes")(both[0][side]) for side in ("jaxops", "stock"))
        in_mlp = _in_context(name, "an MLP")
        memory = f"{_memory_share(in_mlp):.2f}"
        if name == "softplus":
            share = _memory_share(_in_context("softplus(keep=output)", "an MLP"))
            memory += f', or {share:.2f} with `keep="output"`'
        on_cpu = *(times(speedup(found)) for found in both), " / ".join(saved)
        return [f"`{name}`", *on_cpu, times(speedup(in_mlp)), memory]

    names = ("softplus", "leaky_relu", "hard_sigmoid", "dropout")
    rows = [line(name, MAIN, "2^20 bfloat16 gradient") for name in names]
    rows.append(line("nll_loss", "512x32768 float32", "512x32768 bfloat16"))
    header = [
        "CPU: speed-up in float32",
        "CPU: speed-up in bfloat16",
        "CPU: MiB of residuals, ours / stock's",
    ]
    return pages.table(
        ["Operator", *header, "H100: speed-up, modelled", "H100: our memory over stock's"], rows
    )


def _ports(run):
    """Each real model's speed and share of the memory, with one import and ported."""

    def figures(found):
        return [speedup(found), _memory_share(found)]

    imports = {title(n).removesuffix(", one import"): run[n] for n in named("one import$", run)}
    return {
        name: figures(found) + figures(run.get(f"model {name}, ported", found))
        for name, found in imports.items()
    }


def _port_table(heading, ports):
    def line(name, figures):
        return [name, *(f"{n:.2f}" if i % 2 else times(n) for i, n in enumerate(figures))]

    columns = ["Import: speed-up", "Import: memory ratio", "Port: speed-up", "Port: memory ratio"]
    return pages.table([heading, *columns], map(line, ports, ports.values()))


def real_models():
    runs = {"H100, modelled": MODELLED["H100"], "CPU, measured": FOUND}
    ports = {f"{n}, {where}": x for where, run in runs.items() for n, x in _ports(run).items()}
    return _port_table("Training step", ports)


def headlines():
    means = map(statistics.geometric_mean, zip(*_ports(FOUND).values(), strict=True))
    on_cpu = {"All five, smaller, measured on a CPU: geometric mean": means}
    return _port_table("Training step on an H100, modelled", _ports(MODELLED["H100"]) | on_cpu)


def plot():
    ratios = {
        name: speedup(FOUND[f"{name} {MAIN}"]) for name in LABELS if f"{name} {MAIN}" in FOUND
    }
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
    on_accelerators = devices, contexts, modelled_steps, modelled_meshes, modelled_attention
    on_cpus = real_models, machine, first_steps, sizes, models, losses, skipping, attention
    for section in (*on_accelerators, *on_cpus):
        pages.fill(pages.DOCS / "performance.md", section.__name__, section())
    for section in (core, headlines):
        pages.fill(pages.ROOT / "README.md", section.__name__, section())
    plot()
