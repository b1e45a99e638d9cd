"""What happens to logits before their softmax: a mask, a cap and a temperature."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.arrays import cast, widened, working_dtype
from jaxops._core.types import Function
from jaxops._math import hyperbolic
from jaxops._math.classes import Classes
from jaxops._math.hints import stored


def capped(z: Array, softcap: Any) -> Array:
    """`softcap * tanh(z / softcap)`, except that `-inf` stays."""
    infinite = jnp.isinf(z)
    unit = jnp.where(infinite, 0, z) / softcap
    # Under a huge cap the quotient underflows. Well before that, the cap changes nothing.
    negligible = jnp.abs(unit) < math.sqrt(jnp.finfo(z.dtype).eps) / 2
    bounded = jnp.where(negligible, z, softcap * hyperbolic.tanh(unit))
    return jnp.where(infinite, jnp.where(z > 0, softcap, -jnp.inf), bounded)


class Adjustment(NamedTuple):
    """None is off.

    `masked` flags the rows that do not count. A NaN there becomes `-inf`, since a cotangent of 0
    would not hide it. It is None in a fused head, and without a backward pass.
    """

    softcap: Any
    temperature: Any
    where: Any

    def __call__(self, logits: Array, masked: Array | None) -> Array:
        z = self.existing(logits)
        z = z if masked is None else jnp.where(masked & jnp.isnan(z), -jnp.inf, z)
        z = z if self.softcap is None else capped(z, self.softcap)
        if self.temperature is None:
            return z
        finite = jnp.isfinite(z)  # So that 0 times inf does not reach the temperature's gradient.
        return jnp.where(finite, jnp.where(finite, z, 0) * (1 / self.temperature), z)

    def existing(self, logits: Array) -> Array:
        z = widened(logits)
        return z if self.where is None else jnp.where(self.where, z, -jnp.inf)

    def entries(
        self, logits: Array, labels: Array, masked: Array | None, classes: Classes
    ) -> Array:
        picked = classes.pick(logits if self.where is None else self.existing(logits), labels)
        return stored(self._replace(where=None)(picked, masked))

    def peak(self, logits: Array, masked: Array | None, classes: Classes) -> Array:
        """The largest adjusted logit. An adjustment keeps the order, so it can come last."""
        z = (
            cast(logits, working_dtype(logits.dtype))
            if self.where is None
            else self.existing(logits)
        )
        peak = cast(classes.peak(z), logits.dtype)
        if masked is not None:  # No entry may exceed the peak.
            peak = jnp.where(masked & jnp.isnan(peak), jnp.inf, peak)
        return lax.stop_gradient(self._replace(where=None)(peak, None))

    def with_pullback(self, logits: Array, masked: Array | None) -> tuple[Array, Function]:
        """The pullback returns the unrounded cotangent of the logits, and that of `self`."""

        def adjust(z: Array, softcap: Any, temperature: Any) -> Array:
            return Adjustment(softcap, temperature, self.where)(z, masked)

        z, pull = jax.vjp(adjust, widened(logits), self.softcap, self.temperature)

        def pullback(d_z: Array) -> tuple[Array, "Adjustment"]:
            d_logits, d_softcap, d_temperature = pull(d_z)
            return d_logits, Adjustment(d_softcap, d_temperature, None)

        return z, pullback


def spoilt(logits: Sequence[Array], masked: Array | None, classes: Classes) -> Array | None:
    """The masked rows that held a NaN. They have no loss to be their weight's gradient.

    The compiler drops this search unless that gradient is wanted.
    """
    if masked is None:
        return None
    return masked & classes.any(functools.reduce(jnp.logical_or, map(jnp.isnan, logits)))


def frozen_where(flags: Array | None, x: Array) -> Array:
    return x if flags is None else jnp.where(flags, lax.stop_gradient(x), x)
