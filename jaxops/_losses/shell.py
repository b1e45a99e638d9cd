"""What every loss does around its mathematics: compile, shard, weigh and reduce."""

import abc
import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._base.arrays import working_dtype
from jaxops._base.compiling import always_jit, operator_scope
from jaxops._base.opaque import computed_once
from jaxops._base.sharding import with_auto_axes
from jaxops._base.types import Shape, Tree
from jaxops._heads.objective import Given, Objective
from jaxops._losses.samples import Samples, weigh_rows
from jaxops._losses.scalars import for_counted_samples, in_dtype
from jaxops._losses.targets import Reduction, Targets
from jaxops._math.classes import Classes
from jaxops._math.logits import Adjustment


@dataclasses.dataclass(frozen=True)
class Loss(abc.ABC):
    """A loss with its static options. Call it on a pytree of operands and checked targets."""

    name: str
    reduction: Reduction
    classes: Classes  # Without axes, each element is a sample.

    def __call__(self, operands: Tree, targets: Targets) -> Tree:
        """Returns the reduced loss, or a pair of it and the statistics if there are any."""
        loss, statistics = _jaxops_loss(operands, targets, loss=self)
        return loss if statistics is None else (loss, statistics)

    def shape(self, operands: Tree) -> Shape:
        """Returns the shape of the logits."""
        return jax.tree.leaves(operands)[0].shape

    def weigh(self, targets: Targets, shape: Shape, dtype: np.dtype) -> Samples:
        return weigh_rows(targets, self.classes, shape, self.reduction, dtype)

    @abc.abstractmethod
    def evaluate(self, operands: Tree, targets: Targets, samples: Samples) -> tuple[Array, Tree]:
        """Returns each sample's weighted loss, and its statistics or None."""


@always_jit("loss")
def _jaxops_loss(operands: Tree, targets: Targets, *, loss: Loss) -> tuple[Array, Tree]:
    shape = loss.shape(operands)
    class_axes = tuple(axis % len(shape) for axis in loss.classes.axes)

    def run(operands: Tree, targets: Targets) -> tuple[Array, Tree]:
        dtype = working_dtype(*(leaf.dtype for leaf in jax.tree.leaves(operands)))
        scalars, _ = in_dtype(targets.scalars or {}, dtype)
        samples = loss.weigh(targets._replace(scalars=scalars), shape, dtype)
        scalars, validity = in_dtype(for_counted_samples(scalars, samples.factor == 0), dtype)
        samples = samples._replace(factor=samples.factor * validity, scalars=scalars)
        losses, statistics = loss.evaluate(operands, targets, samples)
        statistics = jax.tree.map(lambda each: jnp.squeeze(each, class_axes), statistics)
        if loss.reduction == "none":
            return jnp.squeeze(losses, class_axes), statistics
        total = jnp.sum(losses)
        return total if samples.divisor is None else total / samples.divisor, statistics

    sample_axes = [axis for axis in range(len(shape)) if axis not in class_axes]
    result_axes = [sample_axes if loss.reduction == "none" else (), sample_axes]
    with operator_scope(loss.name):
        return with_auto_axes(run, operands, targets, result_axes=result_axes)


class RowLoss(Objective):
    """An objective that finds its inputs among the samples. By default it has one term."""

    def inputs(self, samples: Samples, classes: Classes, shape: Shape) -> Given:
        """Returns the inputs for logits of `shape`. The labels become `given.tokens`."""
        softcap, temperature = map(samples.scalars.get, ("softcap", "temperature"))
        adjustments = (Adjustment(samples.where, softcap, temperature),)
        weights, labels = (
            samples.factor * samples.class_weight,
            jax.tree.map(computed_once, samples.labels),
        )
        return Given(weights, labels, None, adjustments, classes.indices(shape))
