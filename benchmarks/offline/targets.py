"""The two devices: how to reach each one's compiler, and a model of a program's time on it.

Memory, kernels and collectives are the compiler's own. The model leaves out collectives, and that
small products run below the peak rate. It is no evidence within a few percent.
"""

import contextlib
import functools
import importlib.util
import os
import unittest.mock
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from jax.experimental import topologies

from benchmarks.offline.hlo import Program, attention_flops, product
from jaxops._base.settings import assumed_platform

_TPU_ENVIRONMENT = {
    "TPU_SKIP_MDS_QUERY": "1",  # Or libtpu asks a cloud metadata server what machine this is.
    "TPU_ACCELERATOR_TYPE": "v5litepod-4",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_WORKER_ID": "0",
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
}
_TPU_CYCLES_PER_SECOND = 1.5e9

_H100_DEVICE = {
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "device_memory_size": 84942979072,
    "memory_bandwidth": 3352320000000,
    "l2_cache_size": 52428800,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "shared_memory_per_block": 49152,
    "shared_memory_per_block_optin": 232448,
    "shared_memory_per_core": 233472,
    "registers_per_block_limit": 65536,
    "registers_per_core_limit": 65536,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 65535,
    "block_dim_limit_z": 65535,
    "driver_version": '"13.0.0"',
    "runtime_version": '"13.0.0"',
    "compile_time_toolkit_version": '"13.0.0"',
    "dnn_version": '"9.12.0"',
    "cuda_compute_capability": "{ major: 9 feature_extension: ACCELERATED_FEATURES }",
}
_H100_BYTES_PER_SECOND, _H100_LAUNCH_SECONDS = 3.0e12, 2e-6
_H100_FLOPS = {"bf16": 8e14, "f16": 8e14, "f32": 4e14}  # float32 runs as TF32 by default.
_H100_ATTENTION_FLOPS = 3e14


@functools.cache
def _h100s():
    device = " ".join(f"{field}: {value}" for field, value in _H100_DEVICE.items())
    config = (
        f'gpu_device_info {{ {device} }} platform_name: "CUDA" '
        'dnn_version_info { major: 9 minor: 12 } device_description_str: "NVIDIA H100 80GB HBM3"'
    )
    return topologies.get_topology_desc("h100", "cuda", target_config=config, topology="1x1x4")


@contextlib.contextmanager
def _as_on_an_h100():
    """JAX asks the local device whether cuDNN takes heads of 256, and has no setting for that."""
    with (
        assumed_platform("gpu"),
        unittest.mock.patch(
            "jax._src.cudnn.fused_attention_stablehlo.check_compute_capability",
            lambda least: float(least) <= 9,
        ),
    ):
        yield


@functools.cache
def _tpus():
    os.environ.update(_TPU_ENVIRONMENT)
    return topologies.get_topology_desc("v5e:2x2", "tpu")


def h100_seconds(program, step, body):
    """A launch, and then the slower of a kernel's memory traffic and its products."""
    if step.is_fusion:
        products = [each for each, _ in program.products(program.called(step, "calls"))]
    else:
        products = filter(None, [product(step, body)])
    computing = sum(each.flops / _H100_FLOPS[each.dtypes[0]] for each in products)
    computing += attention_flops(step, body) / _H100_ATTENTION_FLOPS
    return _H100_LAUNCH_SECONDS + max(
        program.traffic(step, body) / _H100_BYTES_PER_SECOND, computing
    )


def tpu_seconds(program, step, body):
    """The compiler's own estimate."""
    return int(step.attribute(r'"estimated_cycles":"(\d+)"') or 0) / _TPU_CYCLES_PER_SECOND


class Target(NamedTuple):
    title: str
    extra: str
    plugin: str
    topology: Callable
    seconds: Callable
    as_if_present: Callable
    options: dict | None = None

    @property
    def is_installed(self):
        return importlib.util.find_spec(self.plugin) is not None

    def mesh(self, **sizes):
        """Over up to four devices, which can be compiled for and not run on."""
        jax.config.update("jax_platforms", "cpu")
        shape = tuple(sizes.values())
        devices = np.reshape(self.topology().devices[: np.prod(shape)], shape)
        return jax.sharding.Mesh(devices, tuple(sizes))

    def kernels(self, program):
        """Triples of modelled seconds in all, a count of runs, and the instruction."""
        steps = (triple for triple in program.executed() if not triple[0].is_collective)
        return [(n * self.seconds(program, step, body), n, step) for step, body, n in steps]

    def compile(self, function, *arguments, stated=None, **jit_options):
        """The program, and its figures per device. `arguments` are abstract, and on `mesh`."""
        with self.as_if_present():
            compiled = jax.jit(function, **jit_options).lower(*arguments).compile(self.options)
        program = Program(compiled.as_text(), stated)
        return program, {
            "modelled_seconds": sum(seconds for seconds, *_ in self.kernels(program)),
            "temporary_bytes": compiled.memory_analysis().temp_size_in_bytes,
            "collective_bytes": program.collective_bytes(),
            "products": len(program.products()),
        }


# Tuning needs a device, and untuned Triton products are not what a user gets. cuBLAS stands in.
_UNTUNED = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}
TARGETS = {
    "h100": Target(
        "H100", "offline-gpu", "jax_cuda13_plugin", _h100s, h100_seconds, _as_on_an_h100, _UNTUNED
    ),
    "tpu": Target(
        "TPU v5e", "offline-tpu", "libtpu", _tpus, tpu_seconds, lambda: assumed_platform("tpu")
    ),
}
