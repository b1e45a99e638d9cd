"""Checks any differentiable JAX function, such as an operator with a hand-written gradient.

`import jaxops` does not import this module.
"""

import dataclasses
import math
from collections.abc import Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxops._base.checks import check_option, is_floating
from jaxops._base.types import Function, Tree
from jaxops._testing import derivatives, transformations
from jaxops._testing.comparing import Mismatch
from jaxops._testing.flattening import Arguments, floats_of
from jaxops._testing.residuals import saved_bytes
from jaxops._testing.subject import Subject

__all__ = ["check_operator", "hard_inputs"]

_CHECKS = {
    "value": derivatives.value,
    "gradient": derivatives.gradient,
    "linearity": derivatives.linearity,
    "forward": derivatives.forward,
    "second order": derivatives.second_order,
    "jit": transformations.jit,
    "vmap": transformations.vmap,
    "scan": transformations.scan,
    "checkpoint": transformations.checkpoint,
    "dtypes": transformations.dtypes,
}


@dataclasses.dataclass(frozen=True, repr=False)
class _Report:
    outcomes: Mapping[str, str]
    saved_bytes: int | None

    def __repr__(self) -> str:
        rows = [f"{check:<14}{outcome}" for check, outcome in self.outcomes.items()]
        kept = "unknown" if self.saved_bytes is None else f"{self.saved_bytes:,} bytes"
        return "\n".join([*rows, f"{'residuals':<14}{kept}"])


def check_operator(
    f: Function, *args: Tree, reference: Function | None = None, skip: Collection[str] = ()
) -> _Report:
    """Tests the value and the derivatives of `f(*args)`, also under JAX's transformations.

    | Check | It fails if |
    | --- | --- |
    | `"value"` | `f` differs from `reference`, or changes under differentiation. |
    | `"gradient"` | A gradient differs from finite differences in float64. A kink is no failure. |
    | `"linearity"` | The backward rule is not linear in the cotangent. |
    | `"forward"` | Forward mode raises or differs from reverse mode, alone or inside `scan`. |
    | `"second order"` | A second derivative raises or is wrong, alone or inside `scan`. |
    | `"jit"`, `"scan"`, `"checkpoint"` | The value or a gradient changes under it. |
    | `"vmap"` | Likewise. It maps each argument alone, and all together. |
    | `"dtypes"` | A half-precision gradient has the wrong dtype, or overflows without need. |

    Args:
        f: Any differentiable JAX function. It may return a pytree.
        args: Pytrees. Every float in them is differentiated, Python's too, so close over those
            that are settings. Python's integers, booleans and strings are passed as they are.
            If you train in mixed precision, pass them in those dtypes.
        reference: A plain formula for the value. It gets the arguments in float64.
        skip: The checks to leave out, such as `"gradient"` for a straight-through estimator.

    Returns:
        A report that prints as a table. Its `saved_bytes` is the size of the residuals, which the
        backward pass keeps.

    Raises:
        An `AssertionError` that names each failed check, the argument, the entry and both values.

    Example:
        >>> from jaxops.testing import check_operator
        >>> @jaxops.elementwise
        ... def square(x):
        ...     return x * x, 2.02 * x
        >>> check_operator(square, 3.0)  # doctest: +ELLIPSIS
        Traceback (most recent call last):
        AssertionError: 1 of 10 checks failed.
        gradient: under a random cotangent, the gradient of x = 3 is ...
    """
    skip = [skip] if isinstance(skip, str) else skip
    for check in skip:
        check_option("skip", check, tuple(_CHECKS))
    arguments = Arguments(f, args)
    outcomes, failures = dict.fromkeys(_CHECKS, "skipped"), dict[str, Exception]()
    # An accelerator's default float32 product is too coarse to compare.
    with jax.default_matmul_precision("highest"), np.errstate(all="ignore"):
        subject = Subject(f, arguments, reference)
        for check in (check for check in _CHECKS if check not in skip):
            try:
                remark = _CHECKS[check](subject)
                outcomes[check] = f"passed ({remark})" if remark else "passed"
            except Exception as error:
                failures[check] = error
    if failures:
        lines = [f"{check}: {_summary(error)}" for check, error in failures.items()]
        heading = f"{len(failures)} of {len(_CHECKS) - len(set(skip))} checks failed."
        raised = (error for error in failures.values() if not isinstance(error, Mismatch))
        raise AssertionError("\n".join([heading, *lines])) from next(raised, None)
    return _Report(outcomes, _residual_bytes(f, arguments))


def _summary(error: Exception) -> str:
    if isinstance(error, Mismatch):
        return str(error)
    first_line = str(error).strip().partition("\n")[0]
    return f"it raised {type(error).__name__}: {first_line}"


def _residual_bytes(f: Function, arguments: Arguments) -> int | None:
    flat, floats = arguments.flat(f), floats_of(arguments.arrays)
    others = {name: x for name, x in arguments.arrays.items() if name not in floats}
    try:
        return saved_bytes(lambda *parts: flat(parts[0] | parts[1]), floats, constants=[others])
    except jax.errors.JAXTypeError:  # It cannot be traced, and those checks were skipped.
        return None


def hard_inputs(dtype: DTypeLike = jnp.float32) -> Any:
    """Returns finite numbers on which elementwise formulas tend to fail, with both signs.

    They are 0, tiny and huge sizes, the usual kinks, and the neighbours of the points where `exp`
    or a square overflows, underflows or saturates, in `dtype` and in float32.

    Example:
        >>> from jaxops.testing import hard_inputs
        >>> naive = jnp.log(1 + jnp.exp(hard_inputs(jnp.float16)))
        >>> print(jnp.isinf(naive).any())
        True
    """
    if not is_floating(np.dtype(dtype)):
        raise TypeError(f"`dtype` must be a floating-point type, got {np.dtype(dtype)}.")
    sizes, own = [0, 1e-3, 0.5, 1, 3, 6, 20, 50, 100, 1e3, 1e4], jnp.finfo(dtype)
    for info in (own, jnp.finfo(jnp.float32)):
        tiny, epsilon, largest = float(info.tiny), float(info.eps), float(info.max)
        limits = [math.log(largest), math.log(largest) / 2, -math.log(tiny), -math.log(epsilon)]
        sizes += [limit + side for limit in limits for side in (-1, 1)]
        sizes += [tiny, math.sqrt(tiny) / 2, epsilon / 2, math.sqrt(epsilon), 2 / epsilon]
        sizes += [2 * largest ** (1 / 3), 2 * math.sqrt(largest), largest]
    held = [size for size in sizes if size == 0 or float(own.tiny) <= size <= float(own.max)]
    positive = np.unique(np.array(held).astype(dtype).astype(np.float64))
    signed = np.concatenate([-positive[::-1], positive]).astype(dtype)
    # Without 64-bit mode, JAX would round float64 to float32.
    return jnp.asarray(signed) if jax.dtypes.canonicalize_dtype(dtype) == signed.dtype else signed
