import gc
import os
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import settings

import jaxops
from tests.platforms import PLATFORMS, running_like

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Workers share one GPU.
jax.config.update("jax_num_cpu_devices", 4)
gc.set_threshold(100_000)  # Tracing makes many objects, and JAX's caches keep them.
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    help = "also run the slow tests, and the contract with every row of the catalog"
    parser.addoption("--whole-contract", action="store_true", help=help)
    parser.addoption(
        "--variants", choices=PLATFORMS, help="run this platform's variants on the CPU"
    )
    parser.addoption("--share", default="1/1", help="K/N: only the Kth of every N slow tests")
    parser.addoption("--thinned", action="store_true", help="sweep a tenth of each range")
    parser.addoption("--programs", type=int, default=6, help="how many the differential test draws")


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    return 0 if jax.default_backend() == "tpu" else None  # A TPU serves one process.


def pytest_collection_modifyitems(config, items):
    slow = [item for item in items if item.get_closest_marker("whole_contract")]
    share, shares = map(int, config.getoption("--share").split("/"))
    if config.getoption("--whole-contract"):
        left_out = set(slow) - set(slow[share - 1 :: shares])
    else:
        left_out = {*slow, *(item for item in items if item.get_closest_marker("thorough"))}
    items[:] = [item for item in items if item not in left_out]
    config.hook.pytest_deselected(items=list(left_out))
    if hasattr(config, "workeroutput"):  # xdist does not pass this hook on from its workers.
        config.workeroutput["deselected"] = [item.nodeid for item in left_out]


@pytest.hookimpl(optionalhook=True)
def pytest_testnodedown(node):
    reporter = node.config.pluginmanager.get_plugin("terminalreporter")
    if left_out := getattr(node, "workeroutput", {}).get("deselected"):
        reporter.stats["deselected"] = [SimpleNamespace(nodeid=name) for name in left_out]


def pytest_terminal_summary(terminalreporter, config):
    if not config.getoption("--whole-contract"):
        from catalog.operators import OPERATORS
        from tests.contract.rows import ONE_PER_MECHANISM

        left_out = [op.label for op in OPERATORS if op.label not in ONE_PER_MECHANISM]
        terminalreporter.write_line(
            f"Most of the contract left out {len(left_out)} of the catalog's {len(OPERATORS)} "
            f"rows; --whole-contract adds them: {', '.join(left_out)}."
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
