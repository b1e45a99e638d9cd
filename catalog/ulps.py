"""Measures an activation's error in units in the last place (ulps)."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import mpmath
import numpy as np

from catalog.activations import MPMATH, NUMPY

# Where dense searches found the largest float32 errors of the two GELUs and Mish.
_HARD = [1.3097811937332153, 0.0019072758732363582, 0.0017838981, 2.0615971088409424]


class Exact(NamedTuple):
    """True results as the sum `head + tail` of two float64, and max(1, condition number)."""

    head: np.ndarray
    tail: np.ndarray | float = 0.0
    condition: np.ndarray | float = 1.0


def allowed_ulps(dtype):
    """For a value and a slope. An accelerator's own `exp`, `log` and division get 8 more."""
    if np.dtype(dtype).itemsize == 2:
        return 1, 1
    extra = 0 if jax.default_backend() == "cpu" else 8
    return 4 + extra, 12 + extra


def every_number(dtype):
    """All 65,536 inputs of a 16-bit type."""
    return np.arange(2**16, dtype=np.uint16).view(dtype)


def sweep(row, dtype, count):
    """The whole range, more densely where activations bend, and the neighbours of each kink."""
    info = np.finfo(dtype)
    sizes = [np.geomspace(info.tiny, info.max / 2, count // 8), np.geomspace(1e-4, 1e3, count // 8)]
    sizes += [np.random.default_rng(0).uniform(0, 8, count // 4), [0, info.max, np.inf], _HARD]
    x = np.concatenate(sizes).astype(dtype)
    kinks = np.array(row.kinks, dtype)
    sides = [np.nextafter(kinks, dtype(side)) for side in (-np.inf, np.inf)]
    return np.concatenate([x, -x, kinks, *sides])


def value_and_slope(function, x):
    def both(x):
        y, pull = jax.vjp(function, x)
        return y, pull(jnp.ones_like(y))[0]

    with jax.enable_x64(x.dtype == np.float64):
        return jax.device_get(jax.jit(both)(x))


def exact(row, x, **parameters):
    """The value and the slope: from mpmath for float64, else from float64."""
    parameters = row.parameters | parameters
    if x.dtype == np.float64:
        return _exact_in_mpmath(row, x, parameters)
    half = x.dtype.itemsize == 2
    with np.errstate(all="ignore"):
        x = np.clip(x.astype(np.float64), -NUMPY.huge, NUMPY.huge)
        results = []
        for formula in (row.value, row.slope):
            at, *near = (formula(NUMPY, x * (1 + h), **parameters) for h in (0, -1e-9, 1e-9))
            condition = np.fmin(*(abs(side - at) for side in near)) / (1e-9 * abs(at))
            results.append(Exact(at + 0.0, 0.0, 1.0 if half else np.fmax(1, condition)))
    return results


@mpmath.workdps(50)
def _exact_in_mpmath(row, x, parameters):
    parameters = {name: MPMATH.number(value) for name, value in parameters.items()}
    step = mpmath.mpf(10) ** -25

    def evaluate(formula, x):
        x = mpmath.mpf(x) if np.isfinite(x) else MPMATH.huge * np.sign(x)
        at, *near = (formula(MPMATH, x * (1 + h), **parameters) for h in (0, -step, step))
        # The lesser side, so that a kink is not excused as ill-conditioned.
        condition = min(abs(side - at) for side in near) / (step * abs(at)) if at else 1
        head = float(at)
        return head, float(at - head) if np.isfinite(head) else 0.0, max(1.0, float(condition))

    columns = ([evaluate(formula, each) for each in x] for formula in (row.value, row.slope))
    return [Exact(*np.transpose(column)) for column in columns]


def ulps(result, truth):
    """The error of each result, over the condition number. Below the flush level it is 0."""
    info = jnp.finfo(result.dtype)
    with np.errstate(all="ignore"):
        wide = result.astype(np.float64)
        exponent = np.frexp(np.fmax(abs(truth.head), float(info.tiny)))[1] - 1
        error = abs(wide - truth.head - truth.tail)
        free = error < (1e-300 if result.dtype == np.float64 else 1e-34)
        free |= np.isinf(wide) & (wide == truth.head.astype(result.dtype).astype(np.float64))
        error = error / np.ldexp(float(info.eps), exponent) / truth.condition
    return np.where(free, 0, np.where(np.isnan(error), np.inf, error))
