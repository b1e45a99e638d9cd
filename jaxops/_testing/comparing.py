"""Compares results within their rounding errors, and words the first difference."""

import dataclasses
from collections.abc import Callable, Iterable

import numpy as np

from jaxops._base.types import Shape
from jaxops._testing.flattening import Arrays


class Mismatch(Exception):
    """A check failed. The message says where."""


def entry_name(name: str, shape: Shape, flat_index: int) -> str:
    index = ", ".join(map(str, np.unravel_index(flat_index, shape)))
    return f"{name}[{index}]" if shape else name


def _typical_size(x: np.ndarray) -> float:
    """Takes the upper quartile, since half of a rectifier's entries lie in its tail."""
    sizes = np.abs(x[np.isfinite(x) & (x != 0)])
    return float(np.quantile(sizes, 0.75, method="lower")) if sizes.size else 0.0


def _as_float64(arrays: Arrays) -> Arrays:
    return {name: np.asarray(x).astype(np.float64) for name, x in arrays.items()}


@dataclasses.dataclass(frozen=True)
class Tolerance:
    """How far two computations may differ if they round to within `epsilon`."""

    epsilon: float

    @property
    def relative(self) -> float:
        """It allows for long sums, and for formulas that lose some digits."""
        return float(max(1e-6, self.epsilon**0.55))

    def absolute(self, arrays: Arrays) -> float:
        """An entry may be the small remainder of terms as large as the others."""
        size = max(map(_typical_size, _as_float64(arrays).values()), default=0)
        return float(np.clip(256 * self.epsilon, 1e-11, 0.5)) * size

    def compare(
        self,
        found: Arrays,
        expected: Arrays,
        wording: str,
        nearby: Callable[[], Iterable[Arrays]] = tuple,
    ) -> None:
        """Raises a `Mismatch`, with `entry`, `found` and `expected` filled into `wording`.

        `nearby` gives the expected results for arguments that differ by a rounding. Whatever that
        changes is forgiven, as at a kink.
        """
        shapes = [{name: np.shape(x) for name, x in each.items()} for each in (found, expected)]
        if shapes[0] != shapes[1]:
            raise Mismatch(wording.format(entry="shapes", found=shapes[0], expected=shapes[1]))
        floor = self.absolute(expected)
        for name, truth in _as_float64(expected).items():
            result = _as_float64({name: found[name]})[name]
            is_same = (result == truth) | (np.isnan(result) & np.isnan(truth))
            excess = np.abs(result - truth) - self.relative * np.abs(truth) - floor
            if (is_same | (excess <= 0)).all():
                continue
            changes = [np.abs(_as_float64(each)[name] - truth) for each in nearby()]
            change = np.fmax.reduce([np.zeros_like(truth), *changes])
            is_wrong = ~(is_same | (excess <= 2 * change + 16 * np.median(change)))
            if is_wrong.any():
                i = int(np.argmax(is_wrong))
                values = {"found": f"{result.flat[i]:.7g}", "expected": f"{truth.flat[i]:.7g}"}
                raise Mismatch(wording.format(entry=entry_name(name, truth.shape, i), **values))
