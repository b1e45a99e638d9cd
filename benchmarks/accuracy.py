"""Prints each curved activation's worst error in ulps, for jaxops, jax.nn and PyTorch."""

import argparse

import jax.numpy as jnp
import numpy as np

from benchmarks.measuring import as_tensor, torch
from catalog.activations import CURVED
from catalog.ulps import every_number, exact, sweep, ulps, value_and_slope
from tools import pages

LIBRARIES = {"jaxops": "jaxops", "stock": "jax.nn"} | ({"torch": "PyTorch"} if torch else {})
PLOTTED = ("softplus", "sigmoid", "tanh", "gelu(approximate=False)")


def _in_torch(row, x):
    tensor = as_tensor(x).requires_grad_()
    y = row.torch(torch.nn.functional)(tensor)
    (slope,) = torch.autograd.grad(y, tensor, torch.ones_like(y))
    return [result.detach().float().numpy().astype(x.dtype) for result in (y, slope)]


def errors(row, x):
    """For each library, the errors of the value and of the slope."""
    results = {"jaxops": value_and_slope(row.function, x), "stock": value_and_slope(row.stock, x)}
    if torch:
        results["torch"] = _in_torch(row, x)
    truths = exact(row, x)
    return {who: list(map(ulps, found, truths)) for who, found in results.items()}


def worst_errors(dtype):
    def cell(error):
        worst = error.max()
        return f"{worst:.1f}" if worst < 100 else f"{worst:.0e}" if np.isfinite(worst) else "NaN"

    def line(row):
        x = sweep(row, dtype, 10**6) if dtype == np.float32 else every_number(dtype)
        with np.errstate(invalid="ignore"):
            x = x[(abs(x) <= 1e4) & ((abs(x) >= 1e-30) | (x == 0))]
        found = errors(row, x)
        return [f"`{row.label}`", *(cell(error) for who in LIBRARIES for error in found[who])]

    columns = (f"{name}: {part}" for name in LIBRARIES.values() for part in ("value", "slope"))
    return pages.table([np.dtype(dtype).name, *columns], map(line, CURVED))


def plot():
    from matplotlib.figure import Figure

    figure = Figure((10, 4.8), layout="constrained")
    panels = figure.subplots(2, len(PLOTTED), sharex=True, sharey=True)
    x = np.linspace(-19, 19, 200 * 500, dtype=np.float32)
    for column, row in zip(panels.T, (row for row in CURVED if row.label in PLOTTED), strict=True):
        for who, found in reversed(errors(row, x).items()):
            for panel, error in zip(column, found, strict=True):
                worst = np.maximum(error.reshape(200, -1).max(1), 0.1)
                panel.semilogy(x[250::500], worst, color=pages.COLORS[who], label=LIBRARIES[who])
        column[0].set_title(row.label, fontsize=10)
        column[1].set_xlabel("x")
    panels[0, 0].set_ylabel("value's error, ulps")
    panels[1, 0].set_ylabel("slope's error, ulps")
    panels[0, 0].legend()
    pages.save(figure, "accuracy")


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.accuracy", description=__doc__)
    parser.add_argument("--manual", action="store_true", help="also update the manual")
    args = parser.parse_args()
    tables = "\n\n".join(map(worst_errors, (np.float32, jnp.bfloat16, np.float16)))
    print(tables)
    if args.manual:
        pages.fill(pages.DOCS / "numerics.md", "errors", tables)
        plot()


if __name__ == "__main__":
    main()
