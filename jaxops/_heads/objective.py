"""What a loss on rows of logits must provide, to run on whole logits or inside a fused head."""

from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array

from jaxops._core.autodiff import apply_rule
from jaxops._math.classes import Classes


class Given(NamedTuple):
    """An objective's other inputs, as three pytrees.

    `tokens` and `shares` hold arrays of the logits' rank, with size 1 along the classes. `columns`
    holds scalars, and arrays of that rank that broadcast to the logits.
    """

    tokens: Any  # Labels and flags. They have no gradient.
    columns: Any  # `pull` gives their gradients.
    shares: Any  # Only `finish` sees these, so JAX finds their gradients.


def check_differentiable(wanted: Given) -> None:
    """Raises if a gradient is asked for that no part of an objective gives."""
    if any(jax.tree.leaves(wanted.tokens)):
        raise TypeError(
            "A float in `given.tokens` is being differentiated, but has no gradient there. Move "
            "it to `given.columns` or `given.shares`."
        )


class Summary(NamedTuple):
    """Pytrees of arrays with one number per token."""

    terms: Any  # The loss is made of these.
    statistics: Any  # These go to the caller.
    saved: Any  # `pull` needs these.


class Objective(Protocol):
    """A hashable object with three methods. `logits` is a tuple, with an array for each head."""

    def summarize(
        self, logits: tuple[Array, ...], given: Given, classes: Classes, differentiated: bool
    ) -> Summary:
        """Reduces whole rows."""

    def pull(
        self, logits: tuple[Array, ...], given: Given, saved: Any, d_terms: Any, d_statistics: Any
    ) -> tuple[tuple[Array, ...], Any]:
        """The cotangents of the logits and of `given.columns`. None is zero, also in arguments.

        It works entry by entry, since it may see only some of the classes.
        """

    def finish(self, terms: Any, shares: Any) -> Array:
        """Each token's loss. JAX differentiates this part by itself."""


class Both(NamedTuple):
    """Adds an objective on the first head to one on all. The fields of `given` are pairs."""

    on_all: Objective
    on_first: Objective

    def summarize(
        self, logits: tuple[Array, ...], given: Given, classes: Classes, differentiated: bool
    ) -> Summary:
        parts = zip(self, (logits, logits[:1]), _unpaired(given), strict=True)
        a, b = (each.summarize(z, its, classes, differentiated) for each, z, its in parts)
        return Summary((a.terms, b.terms), None, (a.saved, b.saved))

    def pull(
        self, logits: tuple[Array, ...], given: Given, saved: Any, d_terms: Any, d_statistics: Any
    ) -> tuple[tuple[Array, ...], Any]:
        parts = zip(self, (logits, logits[:1]), _unpaired(given), saved, d_terms, strict=True)
        (d_all, a), ((d_first,), b) = (
            each.pull(z, its, kept, d, None) for each, z, its, kept, d in parts
        )
        return (d_all[0] + d_first, *d_all[1:]), (a, b)

    def finish(self, terms: Any, shares: Any) -> Array:
        return self.on_all.finish(terms[0], shares[0]) + self.on_first.finish(terms[1], shares[1])


def _unpaired(given: Given) -> list[Given]:
    return [Given(*pair, None) for pair in zip(given.tokens, given.columns, strict=True)]


def on_logits(objective: Objective, logits: tuple[Array, ...], given: Given, axis: int) -> Array:
    """Each sample's loss, for logits that exist whole."""

    def forward(wanted: Any, logits: tuple[Array, ...], given: Given) -> tuple[Any, Any]:
        check_differentiable(wanted[1])
        differentiated = any(jax.tree.leaves(wanted))
        summary = objective.summarize(logits, given, Classes((axis,)), differentiated)
        return summary.terms, (logits, given, summary.saved)

    def backward(_: Any, saved: Any, d_terms: Any) -> tuple[Any, Given]:
        logits, given, saved = saved
        d_logits, d_columns = objective.pull(logits, given, saved, d_terms, None)
        return d_logits, Given(None, d_columns, None)

    terms = apply_rule(forward, backward, logits, given._replace(shares=None))
    return jnp.squeeze(objective.finish(terms, given.shares), axis)
