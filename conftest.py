import gc
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import settings

import jaxops
from tests.platforms import PLATFORMS, TooFewDevices, running_like

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Workers share one GPU.
gc.set_threshold(100_000)  # Tracing makes many objects, and JAX's caches keep them.
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--variants", choices=PLATFORMS, help="run this platform's variants on the CPU"
    )


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    return 0 if jax.default_backend() == "tpu" else None  # A TPU serves one process.


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    try:
        return (yield)
    except TooFewDevices:
        if not item.get_closest_marker("mesh"):
            pytest.fail("Mark this test `mesh`, or CI would never give it four devices.")
        pytest.skip("needs JAX_NUM_CPU_DEVICES=4")


def pytest_terminal_summary(terminalreporter, config):
    terminalreporter.write_line(
        f"Selected {config.option.markexpr or 'all'!r}. docs/contributing.md lists the other tests."
    )


@pytest.fixture(autouse=True, scope="session")
def _chosen_variants(pytestconfig):
    # An accelerator's float32 products would otherwise be too coarse for the tests' tolerances.
    if jax.default_backend() != "cpu":
        jax.config.update("jax_default_matmul_precision", "highest")
    with running_like(pytestconfig.getoption("--variants") or "cpu"):
        yield


@pytest.fixture(autouse=True)
def _doctest_setup(request, doctest_namespace):
    if not isinstance(request.node, pytest.DoctestItem):
        yield
        return
    doctest_namespace.update(jax=jax, jnp=jnp, jaxops=jaxops)
    with np.printoptions(precision=4, suppress=True):
        yield
