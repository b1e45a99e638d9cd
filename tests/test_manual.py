import re

import pytest

from tests.platforms import four_devices
from tools.pages import DOCS, ROOT

EXAMPLE = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
PAGES = [ROOT / "README.md", *sorted(DOCS.glob("*.md"))]
MARKS = {"README": (), "index": (), "sharding": pytest.mark.mesh}


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=MARKS.get(page.stem, pytest.mark.slow))
        for page in PAGES
        if EXAMPLE.search(page.read_text())
    ],
)
def test_the_examples_run_and_their_assertions_hold(page):
    if page.stem == "sharding":
        four_devices()
    program = "\n".join(EXAMPLE.findall(page.read_text()))
    exec(compile(program, page, "exec"), {"__name__": page.stem})
