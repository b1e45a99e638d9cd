"""Where to find what earlier releases stored."""

from pathlib import Path

import flax.nnx
import pytest

STORED = Path(__file__).with_name("stored")


written_by_a_newer_flax = pytest.mark.skipif(
    not hasattr(flax.nnx.PReLU(), "promote_dtype"), reason="a newer Flax wrote them"
)
