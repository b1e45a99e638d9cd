"""The interface of a loss on rows of logits, which runs on whole logits or in a fused head."""

import abc
from collections.abc import Callable, Sequence
from typing import ClassVar, NamedTuple

import jax
import numpy as np
from jax import Array

from jaxops._base.opaque import computed_once
from jaxops._base.trees import all_present, any_leaf, sum_of_present
from jaxops._base.types import Shape, Tree
from jaxops._heads.linear import Head, LogitGradient
from jaxops._math.denominators import Classes
from jaxops._math.logits import Adjustment, Logits
from jaxops._math.special import zero_absorbs_nan


class Targets(NamedTuple):
    """A loss's checked arguments that say what each sample should be, and how much it counts."""

    labels: Array | None
    ignore_index: Array | None
    class_weights: Array | None
    sample_weights: Array | None
    where: Array | None
    scalars: dict[str, Array]  # The options that are on, by name.


class LossInputs(NamedTuple):
    """An objective's inputs besides the logits. Each field is a pytree.

    The first two hold arrays of the logits' rank, with size 1 along the classes. The others hold
    scalars, and arrays of that rank that broadcast to the logits.
    """

    weights: Tree = None  # One for each term. A token's loss is the weighted sum of its terms.
    labels: Tree = None  # They have no gradient.
    parameters: Tree = None  # `vjp` gives their gradients.
    adjustments: Tree = None  # One for each entry of `Objective.reads`.
    indices: Array | None = None  # Each class's number.

    @property
    def per_token(self) -> tuple[Tree, ...]:
        return self[:2]

    @property
    def broadcast(self) -> tuple[Tree, ...]:
        return self[2:]

    @property
    def masked(self) -> Array:
        """The tokens whose weights are all 0."""
        return all_present(*(weight == 0 for weight in jax.tree.leaves(self.weights)))

    def weigh(self, terms: Tree) -> Array:
        """Returns each token's loss."""
        return sum_of_present(*jax.tree.leaves(jax.tree.map(zero_absorbs_nan, self.weights, terms)))

    def check_wanted(self) -> None:
        """Raises if these flags ask for a gradient that no objective gives."""
        if any_leaf(self.labels):
            raise TypeError(
                "A float in `inputs.labels` is being differentiated, but has no gradient there. "
                "Move it to `inputs.parameters` or `inputs.weights`."
            )


class Operands(NamedTuple):
    """All arrays of a fused loss but the kernels: those with a row per token, and the others."""

    per_token: Tree
    broadcast: Tree

    @classmethod
    def of(cls, heads: Sequence[Head], inputs: LossInputs) -> "Operands":
        xs, _, biases = zip(*heads, strict=True)
        return cls((xs, inputs.per_token), (biases, inputs.broadcast))

    def with_kernels_of(self, heads: Sequence[Head]) -> tuple[tuple[Head, ...], LossInputs]:
        (xs, per_token), (biases, broadcast) = self
        kernels = (head.kernel for head in heads)
        return tuple(map(Head, xs, kernels, biases)), LossInputs(*per_token, *broadcast)


def is_per_token(leaf: Array) -> bool:
    """Whether a leaf of `LossInputs.broadcast` differs between tokens, but not between classes."""
    return leaf.shape[-1:] == (1,) and leaf.size != 1


class Summary(NamedTuple):
    """An objective's results for each row of logits: pytrees with one number per token."""

    terms: Tree  # In the structure of `LossInputs.weights`.
    residuals: Tree = None  # `vjp` needs these.
    statistics: Tree = None  # These go to the caller.


# Returns the adjusted logits. Given an array, it recomputes them after that, and shares no work.
Read = Callable[[Array | None], Sequence[Logits]]


class Objective(abc.ABC):
    """A loss on rows of logits, and its gradient. It must be hashable.

    Its methods get a `Logits` for each entry of `reads`, which says what head they come from.
    """

    reads: ClassVar[Shape] = (0,)
    has_fused_gradient: ClassVar[bool] = False

    def prepare(
        self, weights: Array, targets: Targets, classes: Classes, shape: Shape
    ) -> LossInputs:
        """Builds the inputs from the results of `weigh_rows`. By default the loss has one term."""
        softcap, temperature = map(targets.scalars.get, ("softcap", "temperature"))
        labels = jax.tree.map(computed_once, targets.labels)
        adjustment = Adjustment(targets.where, softcap, temperature)
        return LossInputs(weights, labels, None, (adjustment,), classes.indices(shape))

    @abc.abstractmethod
    def summarize(self, logits: Sequence[Logits], inputs: LossInputs) -> Summary:
        """Computes the forward pass on whole rows of logits."""

    @abc.abstractmethod
    def vjp(
        self,
        logits: Sequence[Logits],
        inputs: LossInputs,
        residuals: Tree,
        d_terms: Tree,
        d_statistics: Tree,
    ) -> tuple[Sequence[Array], Tree]:
        """Returns the cotangents of the logits' values, and of `inputs.parameters`.

        It works entry by entry, since it may see only some of the classes. None is zero, also in
        the arguments.
        """

    def label_terms(self, logits: Sequence[Logits], inputs: LossInputs) -> Tree:
        """Returns the terms that read `inputs.labels`, for JAX to differentiate, or None.

        With these, many sets of labels can share whole logits and their gradient. `summarize` must
        then give the other terms when there are no tokens.
        """
        return None

    def fused_value_and_grad(
        self, read: Read, inputs: LossInputs, dtype: np.dtype | None, width: int, needs_masked: bool
    ) -> tuple[Summary, LogitGradient]:
        """Returns what `summarize` and `vjp_to_logits` would under the weights, in fewer passes.

        It is never differentiated. With a `dtype`, it may factor the gradient: the body then has
        that dtype and this `width`, and `rank_one` is left out.
        """
        raise NotImplementedError

    def rank_one(self, inputs: LossInputs) -> tuple[Array, Array] | None:
        """Returns two vectors whose outer product is a part of the logits' gradient, or None."""
        return None

    def read(
        self,
        raws: Sequence[Array],
        inputs: LossInputs,
        classes: Classes,
        masked: Array | None = None,
    ) -> list[Logits]:
        """Applies mask, cap and temperature. In the `masked` rows, a NaN counts as `-inf`."""
        pairs = zip(self.reads, inputs.adjustments, strict=True)
        return [Logits(raws[head], each, classes, inputs.indices, masked) for head, each in pairs]

    def vjp_to_logits(
        self,
        logits: Sequence[Logits],
        inputs: LossInputs,
        residuals: Tree,
        d_terms: Tree,
        d_statistics: Tree,
    ) -> tuple[tuple[Array, ...], LossInputs]:
        """Continues `vjp` through the adjustments, to the logits of each head."""
        d_values, d_parameters = self.vjp(logits, inputs, residuals, d_terms, d_statistics)
        d_raws, d_adjustments = zip(*map(Logits.vjp, logits, d_values), strict=True)
        d_heads = tuple(
            sum_of_present(*(d for d, its in zip(d_raws, self.reads, strict=True) if its == head))
            for head in range(max(self.reads) + 1)
        )
        return d_heads, LossInputs(parameters=d_parameters, adjustments=d_adjustments)
