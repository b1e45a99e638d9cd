"""Runs on the CPU what another platform would be given."""

import contextlib
import sys

import jax
import jax.numpy as jnp
import pytest
from jax import export

from jaxops._base import opaque, settings
from jaxops._base.arrays import widened
from jaxops._base.opaque import Dispatched
from jaxops._base.settings import assumed_platform

PLATFORMS = ("cpu", "gpu", "tpu", "reference")
cpu_only = pytest.mark.skipif(
    '__import__("jax").default_backend() != "cpu"', reason="about the CPU's compiler"
)
every_platform = pytest.mark.parametrize("platform", ["cpu", "cuda", "tpu"])


def lowered_for(platform, f):
    """`f` as it is lowered for `platform`, run on the default device."""

    def run(*arguments):
        anywhere = [export.DisabledSafetyCheck.platform()]
        exported = export.export(jax.jit(f), platforms=[platform], disabled_checks=anywhere)(
            *arguments
        )
        return exported.call(*arguments)

    return run


def _dispatched_functions():
    modules = [module for name, module in sys.modules.items() if name.startswith("jaxops._")]
    return {f for module in modules for f in vars(module).values() if isinstance(f, Dispatched)}


FUNCTIONS = {f.reference.__name__: f for f in _dispatched_functions()}
VARIANTS = {
    (name, platform): variant
    for name in sorted(FUNCTIONS)
    for platform, variant in FUNCTIONS[name].variants.items()
}


@contextlib.contextmanager
def cpu_variants(variants):
    """The CPU gets these variants, by name, and no others. Compiled programs keep theirs."""
    with pytest.MonkeyPatch.context() as patch:
        for name, function in FUNCTIONS.items():
            patch.setitem(function.variants, "cpu", variants.get(name))
        yield


@contextlib.contextmanager
def variants_of(platform):
    """The CPU gets this platform's variants, and the choices that are made for it in tracing."""
    variants = {name: f for (name, its), f in VARIANTS.items() if its == platform}
    assumed = assumed_platform(platform if platform in ("gpu", "tpu") else None)
    with cpu_variants(variants), assumed:
        yield


@contextlib.contextmanager
def running_like(platform):
    """As `variants_of`, but bfloat16 is widened for a product, since a CPU cannot run them all."""

    def widening(multiply):
        def run(*operands, **options):
            narrow = (getattr(x, "dtype", None) == jnp.bfloat16 for x in operands)
            pairs = zip(operands, narrow, strict=True)
            return multiply(*(widened(x) if flag else x for x, flag in pairs), **options)

        return run

    with variants_of(platform), pytest.MonkeyPatch.context() as patch:
        if platform != "cpu":
            patch.setattr(jnp, "einsum", widening(jnp.einsum))
            patch.setattr(jax.lax, "dot_general", widening(jax.lax.dot_general))
            for module in (settings, opaque):  # This patch is no quantiser's.
                patch.setattr(module, "is_dot_general_patched", lambda: False)
        yield


def one_device():
    """Sets a mesh which tells the operators that the process's other devices are not in use."""
    return jax.set_mesh(jax.sharding.Mesh(jax.devices()[:1], "only"))


class TooFewDevices(Exception):
    """conftest.py turns it into a skip."""


def four_devices():
    """Returns four CPU devices. A test that asks for them must be marked `mesh`."""
    if len(jax.devices("cpu")) < 4:
        raise TooFewDevices
    return jax.devices("cpu")[:4]


def idle_devices():
    """The opposite of `one_device`: the process has four, and no mesh says which are in use."""
    four_devices()
    return contextlib.nullcontext()
