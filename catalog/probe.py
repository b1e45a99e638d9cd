"""Checks derivatives of any order along random directions, against finite differences."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from catalog.definitions import is_float, widen

S, T = 0, 1
ORIGIN = (np.float32(0), np.float32(0))


class Probe:
    """A scalar function of `s`, which moves the first argument, and `t`, which moves all floats.

    The sine makes the higher derivatives of even a linear operator worth checking.
    """

    def __init__(self, function, reference, arguments, step=2e-4):
        rng = np.random.default_rng(1)
        self.function, self.reference, self.arguments = function, reference, arguments
        floats = [name for name, value in arguments.items() if is_float(value)]

        def direction(name):
            return np.asarray(rng.uniform(-0.5, 0.5, np.shape(arguments[name])), np.float32)

        self.directions = [
            {name: direction(name) for name in some} for some in (floats[:1], floats)
        ]
        shape = np.shape(reference(widen(arguments)))
        self.weights = np.asarray(rng.uniform(0.5, 1, shape), np.float32)
        self.step = step

    def moved(self, arguments, *distances):
        for distance, direction in zip(distances, self.directions, strict=True):
            arguments = arguments | {k: arguments[k] + distance * d for k, d in direction.items()}
        return arguments

    def score(self, arguments):
        y = self.function(arguments)
        return jnp.sum(self.weights.astype(y.dtype) * jnp.sin(y))

    def __call__(self, s, t):
        return self.score(self.moved(self.arguments, s, t))

    def expected(self, *variables, at=(0.0, 0.0)):
        """The derivative in each of `variables` in turn, from the reference."""
        if not variables:
            y = self.reference(self.moved(widen(self.arguments), *map(np.float64, at)))
            return np.sum(self.weights * np.sin(y))
        shift = self.step * np.eye(2)[variables[0]]
        ahead, behind = (self.expected(*variables[1:], at=at + side) for side in (shift, -shift))
        return (ahead - behind) / (2 * self.step)

    def slopes_from(self, gradients):
        """The derivatives in `s` and `t`, given the gradient of `score` for each float argument."""
        return [
            sum(np.sum(np.float64(gradients[name]) * d) for name, d in direction.items())
            for direction in self.directions
        ]

    def gradients(self, arguments):
        floats = {name: arguments[name] for name in self.directions[T]}
        return jax.grad(lambda floats: self.score(arguments | floats))(floats)


def _jvp(f, t):
    return jax.jvp(f, (t,), (jnp.ones_like(t),), has_aux=True)[1:]


def _linearize(f, t):
    _, linear, lower = jax.linearize(f, t, has_aux=True)
    return linear(jnp.ones_like(t)), lower


MODES = {"jvp": _jvp, "linearize": _linearize} | {
    transform.__name__: functools.partial(lambda d, f, t: d(f, has_aux=True)(t), transform)
    for transform in (jax.grad, jax.jacfwd, jax.jacrev)
}


def differentiate(f, mode, variable):
    """`f` returns a tuple of derivatives. The result appends the derivative of the last one."""

    def extended(*point):
        def along(value):
            lower = f(*point[:variable], value, *point[variable + 1 :])
            return lower[-1], lower

        derivative, lower = MODES[mode](along, point[variable])
        return (*lower, derivative)

    return extended
