"""Logits under a mask of classes, a cap and a temperature."""

import dataclasses
import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._base.arrays import cast, widened, working_dtype
from jaxops._math import hyperbolic
from jaxops._math.classes import Classes
from jaxops._math.hints import stored
from jaxops._math.products import cleared
from jaxops._math.softmax import existing


def capped(z: Array, softcap: Array) -> Array:
    """Returns `softcap * tanh(z / softcap)`, except that `-inf` stays."""
    infinite = jnp.isinf(z)
    unit = jnp.where(infinite, 0, z) / softcap
    # Under a huge cap the quotient underflows. Well before that, the cap changes nothing.
    negligible = jnp.abs(unit) < math.sqrt(jnp.finfo(z.dtype).eps) / 2
    bounded = jnp.where(negligible, z, softcap * hyperbolic.tanh(unit))
    return jnp.where(infinite, jnp.where(z > 0, softcap, -jnp.inf), bounded)


class Adjustment(NamedTuple):
    """What happens to logits before a loss reads them, in this order. None is off."""

    where: Array | None = None
    softcap: Array | None = None
    temperature: Array | None = None

    def __call__(self, raw: Array, masked: Array | None) -> Array:
        z = existing(raw, self.where)
        z = z if masked is None else cleared(z, masked, jnp.isnan(z), -jnp.inf)
        z = z if self.softcap is None else capped(z, self.softcap)
        if self.temperature is None:
            return z
        finite = jnp.isfinite(z)  # So that 0 times inf does not reach the temperature's gradient.
        return jnp.where(finite, jnp.where(finite, z, 0) * (1 / self.temperature), z)


@dataclasses.dataclass(frozen=True)
class Logits:
    """Rows of logits, as a loss reads them: adjusted, and in the working dtype."""

    raw: Array
    adjustment: Adjustment
    classes: Classes
    indices: Array  # The number of each class that is present. It broadcasts to the rows.
    masked: Array | None = None  # Rows in which a NaN counts as `-inf`.

    @functools.cached_property
    def values(self) -> Array:
        return self.adjustment(self.raw, self.masked)

    @property
    def unscaled(self) -> Array:
        """The logits before cap and temperature, which are in the same order as `values`."""
        return existing(self.raw, self.adjustment.where)

    def at(self, labels: Array) -> Array:
        """Returns each row's labelled entry."""
        picked = self.classes.pick(
            self.raw if self.adjustment.where is None else self.unscaled, labels
        )
        return stored(self.adjustment._replace(where=None)(picked, self.masked))

    def peak(self) -> Array:
        """Returns each row's largest entry, as a constant."""
        wide = cast(self.raw, working_dtype(self.raw.dtype))
        z = wide if self.adjustment.where is None else self.unscaled
        peak = cast(self.classes.peak(z), self.raw.dtype)
        if self.masked is not None:  # No entry may exceed the peak.
            peak = cleared(peak, self.masked, jnp.isnan(peak), jnp.inf)
        return lax.stop_gradient(self.adjustment._replace(where=None)(peak, None))

    def pull(self, d_values: Array) -> tuple[Array, Adjustment]:
        """Returns the unrounded cotangent of `raw`, and that of the adjustment."""
        where, *scalars = self.adjustment

        def adjust(z: Array, *scalars: Array | None) -> Array:
            return Adjustment(where, *scalars)(z, self.masked)

        d_raw, *d_scalars = jax.vjp(adjust, widened(self.raw), *scalars)[1](d_values)
        return d_raw, Adjustment(None, *d_scalars)
