"""Checks the value and the derivatives. Each check raises a `Mismatch`, or returns a remark."""

import contextlib
import functools

import jax
import numpy as np

from jaxops._testing.comparing import Mismatch
from jaxops._testing.compiling import quick_jit
from jaxops._testing.differences import GradientTest, random_signed
from jaxops._testing.flattening import Arrays, FlatFunction, floats_of, with_floats_as
from jaxops._testing.subject import (
    Passes,
    Subject,
    both_passes,
    compiled_passes,
    cotangents_for,
    on_device,
    scanned,
)


def _rounded_like(arrays: Arrays, models: Arrays) -> Arrays:
    """A true value overflows or underflows as the computed one must."""
    return arrays | {
        k: np.asarray(x).astype(models[k].dtype) for k, x in arrays.items() if k in models
    }


def value(subject: Subject) -> str:
    found = both_passes(subject.f, on_device(subject.point), subject.cotangents).results
    wording = "{entry} is {found} under differentiation, but {expected} otherwise"
    subject.compare(found, lambda point: subject.f(on_device(point)), wording)
    if (reference := subject.reference) is None:
        return "no reference was given"

    def exact(point: Arrays) -> Arrays:
        if not subject.draws_at_random:
            with jax.enable_x64(True), contextlib.suppress(TypeError):  # It may refuse float64.
                return reference(on_device(with_floats_as(np.float64, point)))
        return reference(on_device(point))

    wording = "{entry} is {found}, but the reference gives {expected}"
    floats = floats_of(subject.results)
    subject.compare(subject.results, lambda point: _rounded_like(exact(point), floats), wording)
    return ""


def _gradient_test(subject: Subject, f: FlatFunction, point: Arrays) -> GradientTest:
    compiled = quick_jit(f)
    results = floats_of(jax.device_get(compiled(point)))
    cotangents = {
        name: (c / np.fmax(np.abs(results[name]), 1)).astype(results[name].dtype)
        for name, c in cotangents_for(results, seed=2).items()
    }
    passes = subject.passes if f is subject.f else compiled_passes(f)
    gradients = passes(point, cotangents).gradients
    tolerance = subject.tolerance_at(point)
    return GradientTest(compiled, point, results, cotangents, gradients, tolerance)


def gradient(subject: Subject) -> str:
    with subject.in_float64(subject.point) as point:
        undecided = _gradient_test(subject, subject.f, point).against_differences(
            "under a random cotangent, the gradient of {entry} is {found}, but finite differences "
            "give {expected}"
        )
    if not subject.draws_at_random:
        _compare_with_float64(subject)
    _compare_each_gradient_alone(subject)
    return f"entries at a kink, or too flat to judge: {undecided}" if undecided else ""


def _compare_with_float64(subject: Subject) -> None:
    results, gradients = subject.passes(subject.point)
    overflows = not all(np.isfinite(y).all() for y in floats_of(results).values())

    def exact(point: Arrays) -> Arrays:
        with subject.in_float64(point) as widened:
            true = _rounded_like(subject.passes(widened).gradients, gradients)
        # A result that overflowed excuses a gradient that did.
        return {k: np.where(overflows & ~np.isfinite(g), g, true[k]) for k, g in gradients.items()}

    wording = "the gradient of {entry} is {found}, but {expected} in float64"
    subject.compare(gradients, exact, wording)


def _compare_each_gradient_alone(subject: Subject) -> None:
    """A rule may take a short cut when it is asked for fewer gradients."""
    groups = [
        names for names in subject.members.values() if floats_of(subject.point).keys() & names
    ]

    @quick_jit
    def each_alone(point: Arrays, cotangents: Arrays) -> Arrays:
        found = (both_passes(subject.f, point, cotangents, names).gradients for names in groups)
        return {name: g for gradients in found for name, g in gradients.items()}

    if len(groups) > 1:
        found = subject.passes(subject.point).results, each_alone(subject.point, subject.cotangents)
        subject.compare_passes(Passes(*found), subject.passes, "when no other is asked for")


def linearity(subject: Subject) -> str:
    with subject.in_float64(subject.point) as point:
        tolerance, others = subject.tolerance_at(point), subject.other_cotangents

        def pulled(a: float, b: float = 0) -> Arrays:
            combined = {name: a * c + b * others[name] for name, c in subject.cotangents.items()}
            return subject.passes(point, combined).gradients

        first, second = pulled(1), pulled(0, 1)
        large = 2.0**20 if tolerance.epsilon < 1e-4 else 4.0  # Half precision would overflow.
        for factor in (-large, 1 / large):
            scaled = {name: factor * g for name, g in first.items()}
            wording = f"with the cotangent times {factor:g}, the gradient of "
            tolerance.compare(
                pulled(factor), scaled, wording + "{entry} is {found}, not {expected}"
            )
        sums = {name: g + second[name] for name, g in first.items()}
        # Where the two cancel, the error is still relative to each.
        rounded = {name: g + tolerance.relative * first[name] for name, g in sums.items()}
        wording = "for a sum of two cotangents, the gradient of {entry} is {found}, not {expected}"
        tolerance.compare(pulled(1, 1), sums, wording, lambda: [rounded])
    return ""


def _in_scan(subject: Subject) -> FlatFunction:
    def once(arrays: Arrays) -> Arrays:
        items = {name: arrays[name][None] for name in subject.first_argument}
        results = scanned(subject.f, subject.first_argument)(arrays | items)
        return {name: y[0] for name, y in results.items()}

    return once


def _compare_forward_mode(test: GradientTest, f: FlatFunction, wording: str) -> None:
    @quick_jit
    def push(point: Arrays, tangents: Arrays) -> Arrays:
        return jax.jvp(lambda xs: floats_of(f(point | xs)), (floats_of(point),), (tangents,))[1]

    wording += " in {entry} is {expected} in forward mode, but {found} in reverse mode"
    test.against_forward_mode(functools.partial(push, test.point), wording)


def forward(subject: Subject) -> str:
    with subject.in_float64(subject.point) as point:
        test = _gradient_test(subject, subject.f, point)
        _compare_forward_mode(test, subject.f, "a derivative")
        _compare_forward_mode(test, _in_scan(subject), "inside scan, a derivative")
    return ""


def second_order(subject: Subject) -> str:
    def check(f: FlatFunction, point: Arrays, wording: str) -> None:
        def gradients(arrays: Arrays) -> Arrays:
            return both_passes(f, arrays, subject.cotangents).gradients

        test = _gradient_test(subject, gradients, point)
        test.against_differences(
            wording + " in {entry} is {found}, but finite differences give {expected}"
        )
        _compare_forward_mode(test, gradients, wording)

    with subject.in_float64(subject.point) as point:
        check(subject.f, point, "a second derivative")
        try:
            check(_in_scan(subject), point, "inside scan, a second derivative")
        except Mismatch as mismatch:
            # There JAX forgets a custom_jvp, and meets the kinks of the formula under it.
            nudge = np.sqrt(subject.tolerance_at(point).epsilon)
            beside = {
                name: np.asarray(x + nudge * (1 + abs(x)) * abs(random_signed(x.shape, 3)), x.dtype)
                for name, x in floats_of(point).items()
            }
            check(_in_scan(subject), point | beside, "inside scan, a second derivative")
            return f"except at a kink of the formula: {mismatch}"
    return ""
