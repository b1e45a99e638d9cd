"""Everything that differs between the supported versions of Flax."""

from typing import Any

from jax import Array


def promote_for_prelu(module: Any, x: Any, slope: Array) -> tuple[Any, Array]:
    """Applies the `dtype` that only newer versions of `flax.nnx.PReLU` take."""
    if getattr(module, "dtype", None) is None:
        return x, slope
    return module.promote_dtype((x, slope), dtype=module.dtype)


def promote_for_norm(module: Any, default: Any, operands: tuple[Any, ...]) -> tuple[Any, ...]:
    """Applies the `promote_dtype` of newer NNX norms, unless it would only widen the operands."""
    promote = getattr(module, "promote_dtype", None)
    if promote is None or (promote is default and module.dtype is None):
        return operands
    return promote(operands, dtype=module.dtype)
