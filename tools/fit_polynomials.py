"""Prints the coefficients of the special functions, highest power first."""

import mpmath
import numpy as np
from scipy.optimize import least_squares
from scipy.special import erfcx, factorial


def nodes(low, high):
    return low + (high - low) * (1 - np.cos(np.pi * (np.arange(4000) + 0.5) / 4000)) / 2


def minimax(columns, target, weight):
    """Lawson's iteration: least squares, reweighted until the error is level."""
    emphasis = np.ones_like(target)
    for _ in range(300):
        rows = np.sqrt(emphasis) * weight
        fit = np.linalg.lstsq(columns * rows[:, None], target * rows, rcond=None)[0]
        error = np.abs((columns @ fit - target) * weight)
        emphasis *= error / (emphasis @ error)
    return fit, error.max()


def report(name, fit, dtype=np.float32):
    print(f"{name} = ({', '.join(str(dtype(c)) for c in fit)})")


def fit_after_linear_term(name, f, x, degree):
    """f(x) = x + x**2 * q(x)"""
    fit, error = minimax(np.vander(x, degree + 1), (f(x) - x) / x**2, np.abs(x**2 / f(x)))
    report(name, fit)
    print(f"# relative error {error:.1e}")


def fit_ratio(name, x, target, at_zero, degrees, tolerance=1.0):
    """target = (at_zero + x * p(x)) / (1 + x * q(x))"""
    top, bottom = degrees
    scale = x.max()
    powers = [np.vander(x / scale, degree + 1)[:, :-1] for degree in degrees]
    columns = np.hstack([powers[0], -target[:, None] * powers[1]])
    denominator = np.ones_like(x)
    for _ in range(10):
        fit, error = minimax(columns, target - at_zero, 1 / (target * denominator * tolerance))
        denominator = 1 + powers[1] @ fit[top:]
    report(f"{name}_NUMERATOR", [*fit[:top] / scale ** np.arange(top, 0, -1), at_zero])
    report(f"{name}_DENOMINATOR", [*fit[top:] / scale ** np.arange(bottom, 0, -1), 1])
    print(f"# relative error {error:.1e}")


def fit_normal_tail():
    """Phi(-a) * exp(a**2 / 2)"""
    a = nodes(0, 14)
    fit_ratio("_TAIL", a, erfcx(a / np.sqrt(2)) / 2, 0.5, (4, 5))


def fit_power_of_two():
    """2**r = 1 + r * p(r)"""
    r = nodes(-0.5, 0.5)
    fit, error = minimax(np.vander(r, 5), np.expm1(r * np.log(2)) / r, np.abs(r) / 2**r)
    report("_EXP2M1", fit)
    print(f"# relative error {error:.1e}")


def fit_tanh():
    """tanh(a) = n / (n + d**2) with n = a + a**2 * p(a), from n = sinh(a) and d = exp(-a / 2)"""
    a = nodes(0, 9.1)

    def errors(fit, weight=1.0):
        n, d = a + a * a * np.polyval(fit[:4], a), np.polyval([*fit[4:], 1], a)
        return (n / (n + d * d) / np.tanh(a) - 1) * weight

    powers = np.arange(5, 0, -1)
    fit = [1 / 120, 0, 1 / 6, 0, *(-0.5) ** powers / factorial(powers)]
    emphasis = np.ones_like(a)
    for _ in range(25):
        weight = 1e7 * np.sqrt(emphasis)
        fit = least_squares(errors, fit, "cs", method="lm", x_scale="jac", args=(weight,)).x
        emphasis *= np.abs(errors(fit)) / (emphasis @ np.abs(errors(fit)))
    report("_TANH_RISING", fit[:4])
    report("_TANH_FALLING", [*fit[4:], 1])
    print(f"# relative error {np.abs(errors(fit)).max():.1e}")


def fit_tanh_shrink():
    """(a - tanh(a)) / a**3, in t = a**2"""
    a = nodes(0.02, 9)
    shrunk = a - np.tanh(a)
    condition = a * np.tanh(a) ** 2 / shrunk
    fit_ratio("_SHRINK", a * a, shrunk / a**3, 1 / 3, (3, 4), condition)


@mpmath.workdps(40)
def fit_log_softplus():
    """log(softplus(x)) = d * p(d) on [-1, 2], where d is the distance from the root"""
    root = mpmath.log(mpmath.e - 1)

    def ratio(d):
        return mpmath.log(mpmath.log1p(mpmath.exp(root + d))) / d

    for dtype, terms in ((np.float32, 10), (np.float64, 24)):
        fit, error = mpmath.chebyfit(ratio, [-1 - root, 2 - root], terms, error=True)
        report(f"_AROUND_ROOT_{np.finfo(dtype).bits}", fit, dtype)
        print(f"# absolute error {float(error):.1e}")


if __name__ == "__main__":
    fit_after_linear_term("_EXPM1", np.expm1, nodes(-0.3467, 0.3467), 4)
    fit_after_linear_term("_LOG1P", np.log1p, nodes(0, 1), 7)
    fit_normal_tail()
    fit_power_of_two()
    fit_tanh()
    fit_tanh_shrink()
    fit_log_softplus()
