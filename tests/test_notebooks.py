"""The notebooks' first cell, which installs jaxops. CI executes the rest."""

import importlib.machinery
import json

import pytest

from tools.pages import ROOT


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.name)
@pytest.mark.parametrize("is_package", [False, True])
def test_it_installs_unless_it_finds_the_package(path, is_package, tmp_path, monkeypatch):
    (tmp_path / "jaxops").mkdir()
    if is_package:
        (tmp_path / "jaxops" / "__init__.py").touch()
    find, commands = importlib.machinery.PathFinder.find_spec, []
    cells = json.loads(path.read_text())["cells"]
    source = next(cell["source"] for cell in cells if cell["cell_type"] == "code")
    with monkeypatch.context() as patch:
        patch.chdir(path.parent)
        patch.setattr("importlib.util.find_spec", lambda name: find(name, [str(tmp_path)]))
        patch.setattr("subprocess.run", lambda command, **_: commands.append(command))
        exec("".join(source), {})
    assert ["install" in command for command in commands] == [True] * (not is_package)
