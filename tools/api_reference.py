"""Writes docs/api.md from the docstrings, and a plot of each activation."""

import argparse
import inspect
import re
import textwrap

import numpy as np

import jaxops
import jaxops.linen
import jaxops.nnx
from catalog.activations import ACTIVATIONS
from catalog.ulps import value_and_slope
from jaxops import testing
from jaxops._flax.nnx import __all__ as CLASSES
from tools import pages

PAGE = pages.DOCS / "api.md"
AS_IN_FLAX = ("Embed", "MultiHeadAttention")
CORE = ("softplus", "leaky_relu", "hard_sigmoid", "dropout", "nll_loss")
SECTIONS = {
    "smooth": "Smooth activations",
    "scales": "Softplus as a scale",
    "rectifiers": "Rectifiers",
    "piecewise": "Piecewise activations",
    "gated": "Gated units",
    "softmax": "Along an axis",
    "_stochastic": "Random operators",
    "_norms": "Normalisation",
    "_losses": "Losses",
    "_embedding": "Embedding",
    "_attention": "Attention",
    "custom_vjp": "Your own gradient rule",
    "elementwise": "Your own elementwise operator",
    "declarations": "A slope that takes two values",
    "_advice": "Advice",
    "settings": "Other tools",
}
INTRODUCTION = """# API reference

<!-- Generated from the docstrings by `python -m tools.api_reference`. -->

The [rules for every operator](numerics.md#rules-for-every-operator) cover dtypes, parameters and
bad input. In the plots, the solid line is the value and the dashed one the slope.
"""


def signature(name, function):
    def bare(parameter):
        return parameter.replace(annotation=parameter.empty)

    parameters = inspect.signature(function).parameters.values()
    shown = [bare(p) for p in parameters if p.name not in ("self", "parent", "name")]
    text = re.sub(r"<class '[\w.]*?(\w+)'>", r"\1", f"{name}{inspect.Signature(shown)}")
    text = text.replace("mappingproxy({})", "{}")
    text = re.sub(r"<function (\w+) at \w+>", r"\1", text)
    text = textwrap.fill(text, 88, subsequent_indent="    ")
    return f"```py\n{text}\n```"


def markdown(docstring):
    def arguments(found):
        return re.sub(r"^(\w+): ", r"- `\1`: ", textwrap.dedent(found[1]), flags=re.MULTILINE)

    def paragraph(found):
        return f"**{found[1]}:** {textwrap.dedent(found[2])}"

    def example(found):
        return f"```pycon\n{textwrap.dedent(found[1])}```\n"

    text = re.sub(r"Args:\n((?: {4}.*\n)+)", arguments, docstring + "\n")
    text = re.sub(r"(Returns|Raises|References):\n((?: {4}.*\n)+)", paragraph, text)
    return re.sub(r"Example:\n((?: {4}.*\n)+)", example, text).strip()


def entry(function, home="jaxops"):
    name = function.__name__
    parts = [f"### {name}", signature(f"{home}.{name}", function)]
    parts.append(markdown(inspect.getdoc(function)))
    if function is jaxops.custom_vjp:
        parts += [signature("defvjp", function.defvjp), markdown(inspect.getdoc(function.defvjp))]
    if name in {row.name for row in ACTIVATIONS}:
        parts.append(f"![The value and slope of {name}](images/{name}.png)")
    return "\n\n".join(parts)


def page():
    exports = {getattr(jaxops, name) for name in jaxops.__all__ if name not in (*CORE, "nn")}
    parts = [INTRODUCTION.strip(), "## The five core operators"]
    parts += [entry(getattr(jaxops, name)) for name in CORE]
    for module, title in SECTIONS.items():
        its = {function for function in exports if module in function.__module__.split(".")}
        parts += [f"## {title}", *map(entry, sorted(its, key=lambda function: function.__name__))]
        exports -= its
    if exports:
        raise ValueError(f"Add a section for {exports} to SECTIONS.")
    parts += ["## jaxops.testing", inspect.getdoc(testing)]
    parts += [entry(getattr(testing, name), "jaxops.testing") for name in testing.__all__]
    parts += ["## jaxops.nn", inspect.getdoc(jaxops.nn), "## Flax modules"]
    parts.append(inspect.getdoc(jaxops.nnx) + " `jaxops.linen` does the same for `flax.linen`.")
    for name in filter(lambda name: name[0].isupper(), CLASSES):
        parts.append(f"### {name}")
        for flavor in (jaxops.nnx, jaxops.linen):
            module = getattr(flavor, name)
            # Otherwise the constructor is Flax's, which differs between versions.
            if module.__init__.__module__.startswith("jaxops") and name not in AS_IN_FLAX:
                parts.append(signature(f"{flavor.__name__}.{name}", module.__init__))
            parts.append(inspect.getdoc(module))
    return "\n\n".join(parts) + "\n"


def plot_activations():
    from matplotlib.figure import Figure

    for row in ACTIVATIONS:
        if row.options:
            continue
        reach = max([4, *(abs(kink) + 1 for kink in row.kinks if abs(kink) < 10)])
        x = np.linspace(-reach, reach, 801, dtype=np.float32)
        figure = Figure((3.6, 2.2), layout="constrained")
        panel = figure.subplots()
        for curve, style in zip(value_and_slope(row.function, x), ("-", "--"), strict=True):
            panel.plot(x, curve, style)
        panel.grid(alpha=0.3)
        panel.set_xlabel("x")
        pages.save(figure, row.name)


def main():
    parser = argparse.ArgumentParser(prog="python -m tools.api_reference", description=__doc__)
    parser.add_argument("--check", action="store_true", help="only fail if the page is out of date")
    if not parser.parse_args().check:
        PAGE.write_text(page())
        plot_activations()
    elif PAGE.read_text() != page():
        raise SystemExit("docs/api.md is out of date. Run: python -m tools.api_reference")


if __name__ == "__main__":
    main()
