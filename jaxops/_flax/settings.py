"""Checks a module's settings when it is built, as its function would at the first call."""

import functools
from typing import Any

from jaxops._activations.piecewise import hard_sigmoid
from jaxops._activations.rectifiers import _leaky_relu
from jaxops._activations.smooth import softplus_keeping
from jaxops._base.checks import (
    FINITE,
    UNIT_INTERVAL,
    as_bool,
    as_dtype,
    as_int,
    as_parameter,
    as_scalar,
    check_option,
)
from jaxops._base.elementwise import Keep
from jaxops._base.types import Function, Input, Real
from jaxops._flax.shared import without_none
from jaxops._heads.options import check_memory_options
from jaxops._losses.targets import REDUCTIONS, SCALAR_OPTIONS, as_targets, check_scalars
from jaxops._math.random import GENERATORS

# Each takes the parameters of its operator, in order.
check_leaky_relu = functools.partial(_leaky_relu.check, 0.0)
check_hard_sigmoid = functools.partial(hard_sigmoid.check, 0.0)

_OF_LOSSES: dict[str, Function] = {
    "axis": as_int,
    "dtype": as_dtype,
    "log_probs": as_bool,
    "pos_weight": functools.partial(as_parameter, domain=FINITE),
    "transposed": as_bool,
}


def check_softplus(beta: Input, threshold: Input, keep: Keep) -> list[Real]:
    return softplus_keeping(keep).check(0.0, beta, threshold)[1:]


def check_dropout(module: Any) -> None:
    """A rate of None is allowed, since the module may be idle or get one in each call."""
    if module.rate is not None:
        as_scalar("rate", module.rate, UNIT_INTERVAL)
    check_option("generator", module.generator, GENERATORS)


def check_loss(module: Any) -> None:
    """Checks those options of any loss or head that this module has."""
    given = without_none(**vars(module))
    check_option("reduction", module.reduction, REDUCTIONS)
    as_targets(None, module.ignore_index, given.get("class_weights"), where=given.get("where"))
    check_scalars(**{name: given[name] for name in SCALAR_OPTIONS if name in given})
    check_memory_options(given.get("optimize"), given.get("chunk_size"))
    for name in _OF_LOSSES.keys() & given:
        _OF_LOSSES[name](name, given[name])
