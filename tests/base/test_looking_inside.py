"""What a user sees of an operator in a profile, and what the package has without its back ends."""

import os
import subprocess
import sys

import jax
import pytest

from catalog.operators import BY_NAME

ONE_OF_EACH = {op.name: op for op in BY_NAME.values()}


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_a_program_shows_the_operator_under_its_name(name):
    op = ONE_OF_EACH[name]
    program = jax.jit(lambda arguments: op(arguments)).lower(op.arguments).as_text(debug_info=True)
    assert f"jaxops.{name}/" in program


def test_the_environment_turns_the_variants_off():
    program = "import sys, jaxops; assert 'jaxops._backends' not in sys.modules"
    environment = os.environ | {"JAXOPS_VARIANTS": "0"}
    subprocess.run([sys.executable, "-c", program], env=environment, check=True)
