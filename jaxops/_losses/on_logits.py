"""Runs an objective on logits that exist whole."""

import dataclasses
import functools
import operator

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._base.arrays import cast
from jaxops._base.autodiff import apply_rule
from jaxops._base.opaque import computed_once
from jaxops._base.settings import is_plain
from jaxops._base.trees import any_leaf
from jaxops._base.types import Tree
from jaxops._heads.objective import Given
from jaxops._losses.samples import Samples
from jaxops._losses.shell import Loss, RowLoss
from jaxops._losses.targets import Targets


@dataclasses.dataclass(frozen=True)
class OnLogits(Loss):
    """A loss whose operands are a tuple of logits."""

    objective: RowLoss

    def evaluate(self, operands: Tree, targets: Targets, samples: Samples) -> tuple[Array, None]:
        objective, classes = self.objective, self.classes
        if samples.factor.dtype == np.float64:
            operands = tuple(cast(z, np.float64) for z in operands)
        given = objective.inputs(samples, classes, self.shape(operands))
        masked = computed_once(given.masked)

        def forward(wanted: Tree, raws: Tree, given: Given, masked: Array) -> tuple[Tree, Tree]:
            wanted[1].check_wanted()
            # Only a backward pass needs the masked rows to be free of NaN.
            to_clear = masked if any_leaf(wanted) or is_plain() else None
            summary = objective.summarize(objective.read(raws, given, classes, to_clear), given)
            return summary.terms, (raws, given, masked, summary.saved)

        def backward(_: Tree, kept: Tree, d_terms: Tree) -> tuple[Tree, Given, None]:
            raws, given, masked, saved = kept
            logits = objective.read(raws, given, classes, masked)
            return *objective.pull_raw(logits, given, saved, d_terms, None), None

        constants = lax.stop_gradient(given.weights)
        terms = apply_rule(forward, backward, operands, given._replace(weights=constants), masked)

        # A masked row that holds a NaN has no loss that could be its weight's gradient.
        found = (jnp.isnan(z.unscaled) for z in objective.read(operands, given, classes))
        lost = masked & classes.any(functools.reduce(operator.or_, found))
        weights = jax.tree.map(functools.partial(jnp.where, lost), constants, given.weights)
        return Given(weights).weigh(terms), None
