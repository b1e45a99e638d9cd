import re

import pytest

from tests.contract.rows import case
from tools.pages import DOCS, ROOT

EXAMPLE = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
PAGES = [ROOT / "README.md", *sorted(DOCS.glob("*.md"))]


@pytest.mark.parametrize(
    "page",
    [
        case(page, always=page.stem in ("README", "index"), id=page.name)
        for page in PAGES
        if EXAMPLE.search(page.read_text())
    ],
)
def test_the_examples_run_and_their_assertions_hold(page):
    program = "\n".join(EXAMPLE.findall(page.read_text()))
    exec(compile(program, page, "exec"), {"__name__": page.stem})
