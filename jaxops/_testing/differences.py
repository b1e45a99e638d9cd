"""Tests a gradient against finite differences and against forward mode, entry by entry."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from jaxops._testing.comparing import Mismatch, Tolerance, entry_name
from jaxops._testing.flattening import Arrays, FlatFunction

_MOST_GROUPS, _FEWEST_GROUPS = 256, 8
_WORK = 2**22  # The number of groups times the entries of the arguments and results.
_STEPS = (1, 0.1, 10)  # In units of the cube root of epsilon, the best for a central difference.

# Takes a direction and the claimed slope. Returns the true slope, or NaN if that cannot be found.
Estimator = Callable[[np.ndarray, float], float]


def random_signed(shape: Sequence[int], *seed: int) -> np.ndarray:
    """Returns numbers of a size from 1/2 to 1, which every half-precision type holds exactly."""
    generator = np.random.default_rng(seed)
    return np.asarray(generator.integers(64, 128, shape) / 128 * generator.choice([-1, 1], shape))


class _Slopes(NamedTuple):
    claimed: float
    true: float  # NaN if it is unknown.
    allowance: float

    @property
    def differ(self) -> bool:
        return not (abs(self.claimed - self.true) <= self.allowance or np.isnan(self.true))


def _groups(entries: np.ndarray, most: int) -> list[np.ndarray]:
    """Covers the entries. As one kink hides its whole group, some entries also come alone."""
    if entries.size <= most:
        return list(entries[:, None])
    alone = np.random.default_rng(0).choice(entries, (_FEWEST_GROUPS, 1))
    return [*np.array_split(entries, most), *alone]


def _narrowed(group: np.ndarray, fails: Callable[[np.ndarray], bool]) -> np.ndarray:
    """Halves a group for as long as one half still fails."""
    for half in np.array_split(group, 2) if group.size > 1 else ():
        if fails(half):
            return _narrowed(half, fails)
    return group


@dataclasses.dataclass(frozen=True)
class GradientTest:
    """`gradients` are claimed to be those of the sum of `f(point)` times `cotangents`.

    The cotangents are 0 where `results` are not finite, and no product is much larger than 1.
    """

    f: FlatFunction
    point: Arrays
    results: Arrays
    cotangents: Arrays
    gradients: Arrays
    tolerance: Tolerance

    def against_differences(self, wording: str) -> int:
        """Raises a `Mismatch`, or returns the number of entries that differences cannot judge."""
        size = sum(np.size(x) for x in (*self.point.values(), *self.results.values()))
        most = int(np.clip(_WORK // size, _FEWEST_GROUPS, _MOST_GROUPS))
        return sum(
            self._test(name, functools.partial(self._difference, name), most, wording)
            for name in self.gradients
        )

    def against_forward_mode(self, push: FlatFunction, wording: str) -> None:
        """`push` takes a tangent for each float argument, and returns those of the results."""
        zeros = {name: np.zeros_like(self.point[name]) for name in self.gradients}

        def pushed(name: str, direction: np.ndarray, _: float) -> float:
            slope = self._weighted(push(zeros | {name: direction.astype(zeros[name].dtype)}))
            is_expected = not np.isfinite(slope) and not self._all_finite(self.gradients)
            return np.nan if is_expected else np.inf if np.isnan(slope) else slope

        for name in self.gradients:
            self._test(name, functools.partial(pushed, name), _FEWEST_GROUPS, wording)

    @staticmethod
    def _all_finite(arrays: Arrays) -> bool:
        return all(np.isfinite(x).all() for x in arrays.values())

    def _weighted(self, arrays: Arrays) -> float:
        pairs = ((c, np.asarray(arrays[name])) for name, c in self.cotangents.items())
        return float(sum(np.sum(np.float64(c) * y, where=c != 0) for c, y in pairs))

    @functools.cached_property
    def _floor(self) -> float:
        return self.tolerance.absolute(self.gradients)

    def _allowance(self, name: str, direction: np.ndarray) -> float:
        terms = np.asarray(self.gradients[name] * direction)
        size, floor = np.linalg.norm(terms[np.isfinite(terms)]), self._floor
        return float(8 * self.tolerance.relative * size + floor * np.linalg.norm(direction))

    def _test(self, name: str, estimate: Estimator, most_groups: int, wording: str) -> int:
        """Moves each group of an argument's entries at once, in a random direction."""
        x, gradient = self.point[name], np.asarray(self.gradients[name], np.float64)
        steps = (random_signed(x.shape, 4) * np.maximum(np.abs(x), 1)).ravel()
        # A result that overflowed excuses a gradient that did.
        is_open = np.isfinite(x) & (np.isfinite(gradient) | self._all_finite(self.results))

        def slopes(group: np.ndarray) -> _Slopes:
            direction = np.zeros(x.shape)
            direction.flat[group] = steps[group]
            claimed = float(gradient.ravel()[group] @ steps[group])
            return _Slopes(claimed, estimate(direction, claimed), self._allowance(name, direction))

        undecided = ~is_open.ravel()
        for group in _groups(np.flatnonzero(is_open), most_groups):
            found = slopes(group)
            undecided[group] = np.isnan(found.true)
            if found.differ:
                group = _narrowed(group, lambda part: slopes(part).differ)
                entry = entry_name(name, x.shape, group[0])
                entry += f" = {x.flat[group[0]]:.7g}" if group.size == 1 else " and those after it"
                claimed, true = (f"{s / steps[group[0]] + 0:.7g}" for s in slopes(group)[:2])
                raise Mismatch(wording.format(entry=entry, found=claimed, expected=true))
        return int(undecided.sum())

    def _difference(self, name: str, direction: np.ndarray, claimed: float) -> float:
        """Returns a difference quotient that confirms the claim, or else one that refutes it."""
        x, epsilon = self.point[name], self.tolerance.epsilon
        allowance, refuting = self._allowance(name, direction), np.nan

        def slope_to(step: float) -> tuple[float, int]:
            moved = self.f(self.point | {name: np.asarray(x + step * direction, x.dtype)})
            changes = {k: np.asarray(moved[k]) - self.results[k] for k in self.cotangents}
            return self._weighted(changes) / step, sum(map(np.count_nonzero, changes.values()))

        for step in np.multiply(_STEPS, epsilon ** (1 / 3)):
            (left, _), (right, changed) = slope_to(-step), slope_to(step)
            if abs((left + right) / 2 - claimed) <= allowance:
                return (left + right) / 2
            (far_left, _), (far_right, _) = slope_to(-2 * step), slope_to(2 * step)
            rounding = 8 * epsilon * np.sqrt(changed + 1) / step
            truncation = 2 * abs(left + right - far_left - far_right)
            # Where `f` is smooth, the gap between the two sides grows in proportion to the step.
            kink = 8 * abs(right - left - (far_right - far_left) / 2)
            doubt = rounding + truncation + kink
            if np.isnan(claimed) and kink <= rounding + self.tolerance.relative * abs(left + right):
                return (left + right) / 2
            if np.isnan(refuting) and abs((left + right) / 2 - claimed) > allowance + doubt:
                refuting = (left + right) / 2
        return refuting
