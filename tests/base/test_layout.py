"""The layers of the package, as docs/contributing.md describes them."""

import ast
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import jaxops

PACKAGE = Path(jaxops.__file__).parent
OPERATORS = {"_activations", "_dropout", "_stochastic", "_losses", "_norms", "_embedding"}
LAYERS = [
    {"__init__", "nnx", "linen", "demo", "testing"},
    {"_backends", "_testing"},
    {"_flax", "_advice"},
    {"nn"},
    {"_attention"},  # Its argument `implementation` names a platform's library.
    OPERATORS,
    {"_heads"},
    {"_math"},
    {"_base"},
]


def files(*parts):
    found = [(p.relative_to(PACKAGE).with_suffix("").parts[0], p) for p in PACKAGE.rglob("*.py")]
    return [(part, path) for part, path in found if not parts or part in parts]


def imported_modules(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def depth(part):
    return next((i for i, layer in enumerate(LAYERS) if part in layer), 0)


def test_imports_point_down():
    for part, path in files():
        assert any(part in layer for layer in LAYERS), path
        for name in imported_modules(path):
            assert "._src" not in name, path
            if name.startswith("jaxops."):
                target = name.split(".")[1]
                assert depth(target) >= depth(part), (path, name)
                assert target != "_backends" or part == "_backends", path


@pytest.mark.parametrize("part", sorted(OPERATORS))
def test_an_operator_names_no_platform(part):
    for _, path in files(part):
        assert not re.search(r"\b(cpu|gpu|tpu|cuda|xla)\b", path.read_text(), re.IGNORECASE), path


def test_the_package_is_right_without_its_back_ends(tmp_path):
    shutil.copytree(PACKAGE, tmp_path / "jaxops", ignore=shutil.ignore_patterns("_backends"))
    program = """
import jax, numpy as np, jaxops
def loss(x):
    return jaxops.linear_cross_entropy(jaxops.softplus(x), np.eye(2), np.array(0))
np.testing.assert_allclose(jax.jit(jax.grad(loss))(np.zeros(2)), [-0.25, 0.25], 1e-6)
"""
    environment = os.environ | {"JAXOPS_VARIANTS": "0"}
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, env=environment, check=True)


def test_no_test_module_imports_another():
    for path in Path(__file__).parents[1].rglob("*.py"):
        assert not any(re.match(r"tests\..*\btest_", name) for name in imported_modules(path)), path
