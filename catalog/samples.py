"""Describes the arrays of a benchmark, so that it can be run or only compiled."""

import functools
from typing import NamedTuple

import jax
import numpy as np


class Sample(NamedTuple):
    """Normal floats times `scale`, or integers below it. `axes` names the mesh axes, if any."""

    shape: tuple
    dtype: object = "float32"
    scale: float = 2.0
    seed: int = 0
    axes: tuple = ()


def bits(shape, dtype):
    """Zeros and ones."""
    return Sample(shape, dtype, scale=None, seed=1)


def mask(length, share, axes=()):
    """Booleans, of which exactly this share is True, at random places."""
    return Sample((length,), "bool", share, axes=axes)


def labels(shape, classes, axes=()):
    return Sample(shape, "int32", classes, axes=axes)


def kernel(shape, dtype="float32", seed=1, axes=(), hidden_axis=-2):
    return Sample(shape, dtype, shape[hidden_axis] ** -0.5, seed, axes)


KEY = Sample((2,), "uint32", 2**32)


def map_samples(f, tree):
    return jax.tree.map(f, tree, is_leaf=lambda node: isinstance(node, Sample))


@functools.lru_cache(8)
def _draw(sample):
    rng = np.random.default_rng(sample.seed)
    if sample.dtype == "bool":
        values = rng.permutation(*sample.shape) < round(sample.scale * sample.shape[0])
    elif sample.scale is None or np.issubdtype(jax.numpy.dtype(sample.dtype), np.integer):
        values = rng.integers(0, sample.scale or 2, sample.shape)
    else:
        values = rng.standard_normal(sample.shape, np.float32) * sample.scale
    return jax.device_put(np.asarray(values).astype(sample.dtype))


def drawn(tree):
    return map_samples(_draw, tree)


def abstract(tree, sharding=lambda axes: None):
    return map_samples(
        lambda s: jax.ShapeDtypeStruct(s.shape, s.dtype, sharding=sharding(s.axes)), tree
    )
