"""Describes a piece of work, for the benchmark that runs it and the one that only compiles it."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax

from catalog import samples
from catalog.samples import Sample


class Work(NamedTuple):
    """`ours` and `baselines` map names to functions, which take the inputs, then the constants.

    With `gradient`, each also finds its inputs' gradients. `mesh` gives the sizes of the axes that
    the samples name. `stated` settles traced loops and branches, as in `offline.hlo.Program`.
    """

    ours: dict
    baselines: dict
    inputs: list
    constants: list
    gradient: bool = True
    torch: Callable | None = None
    mesh: dict | None = None
    stated: dict | None = None

    @classmethod
    def of(cls, peers, rows, setting, shape, dtype, gradient=True):
        """Rows of the catalog against the peers that they share."""
        ours = {f"{row.label} {setting}": row.ours for row in rows}
        return cls(ours, peers.baselines, *peers.arguments(shape, dtype), gradient, peers.torch)

    @property
    def stock(self):
        return self.baselines["stock"]

    def arguments(self):
        """Those of `program`. The last is a random cotangent, unless the result is a scalar."""
        y = jax.eval_shape(self.stock, *samples.abstract([*self.inputs, *self.constants]))
        y = y[0] if isinstance(y, tuple) else y
        cotangent = Sample(y.shape, y.dtype, 1.0, 9) if self.gradient and y.ndim else None
        return self.inputs, self.constants, cotangent

    def program(self, function):
        """`function` may return a pair, whose second item is only logged."""
        return functools.partial(_with_gradients if self.gradient else _forward, function)


def _forward(function, inputs, constants, _):
    return function(*inputs, *constants)


def _with_gradients(function, inputs, constants, cotangent):
    def paired(*inputs):
        result = function(*inputs, *constants)
        return result if isinstance(result, tuple) else (result, None)

    y, pull, logged = jax.vjp(paired, *inputs, has_aux=True)
    gradients = pull(jax.numpy.ones_like(y) if cotangent is None else cotangent)
    return (y, logged), list(gradients)
