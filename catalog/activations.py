"""The elementwise activations, with formulas that both NumPy and mpmath can evaluate."""

import dataclasses
import functools
import math
from collections.abc import Callable
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import scipy.special

import jaxops

# The formulas take one of these two as `m`.
NUMPY = SimpleNamespace(
    **{name: getattr(np, name) for name in ("exp", "expm1", "log", "log1p", "tanh", "sqrt")},
    where=np.where,
    erfc=scipy.special.erfc,
    pi=np.pi,
    number=float,
    huge=1e60,  # It stands for an infinite input.
)
MPMATH = SimpleNamespace(  # The clips change nothing that a float64 can show.
    exp=lambda x: mpmath.exp(max(min(x, 1e5), -1e5)),
    expm1=lambda x: mpmath.expm1(max(min(x, 1e5), -1e5)),
    erfc=lambda x: mpmath.erfc(x) if abs(x) < 40 else mpmath.mpf(2 * (x < 0)),
    log=mpmath.log,
    log1p=mpmath.log1p,
    tanh=mpmath.tanh,
    sqrt=mpmath.sqrt,
    pi=mpmath.pi,
    where=lambda condition, yes, no: yes if condition else no,
    number=lambda value: mpmath.mpf(repr(value)),
    huge=mpmath.mpf(10) ** 400,
)


@dataclasses.dataclass(frozen=True)
class Activation:
    """`value` and `slope` are `(m, x, **parameters)`; `parameters` are the differentiable defaults.

    `stock` is the peer in plain JAX, and `torch` picks the peer from `torch.nn.functional`.
    """

    name: str
    value: Callable
    slope: Callable
    stock: Callable
    torch: Callable
    parameters: dict = dataclasses.field(default_factory=dict)
    kinks: tuple = ()
    options: dict = dataclasses.field(default_factory=dict)
    piecewise_linear: bool = False

    @property
    def label(self):
        return self.name + "".join(f"({key}={value})" for key, value in self.options.items())

    @property
    def function(self):
        return functools.partial(getattr(jaxops, self.name), **self.options)


def sigmoid(m, x):
    return 1 / (1 + m.exp(-x))


def softplus(m, x):
    return m.where(x > 0, x + m.log1p(m.exp(-x)), m.log1p(m.exp(x)))


def inverse_softplus(m, y, beta):
    return y + m.log(-m.expm1(-beta * y)) / beta


def sech_squared(m, x):
    return 4 * sigmoid(m, 2 * x) * sigmoid(m, -2 * x)


def normal_cdf(m, x):
    return m.erfc(-x / m.sqrt(2)) / 2


def gelu_cubic(m, x, power=1):
    return 2 * m.sqrt(2 / m.pi) * (x + power * m.number(0.044715) * x**3)


def gelu_cubic_slope(m, x):
    u = gelu_cubic(m, x)
    return sigmoid(m, u) * (1 + gelu_cubic(m, x, 3) * sigmoid(m, -u))


def mish_slope(m, x):
    return m.tanh(softplus(m, x)) + x * sech_squared(m, softplus(m, x)) * sigmoid(m, x)


def tanh_shrink(m, x):
    series = x**3 / 3 - 2 * x**5 / 15 + 17 * x**7 / 315 - 62 * x**9 / 2835
    return m.where(abs(x) < 1e-3, series, x - m.tanh(x))


def clip(m, x, low, high):
    return m.where(x < low, low, m.where(x > high, high, x))


def shrink(m, x, bias):
    return m.where(x > 0.5, x - bias, m.where(x < -0.5, x + bias, 0))


def outside_half(m, x, **_):
    return m.where(abs(x) > 0.5, 1, 0)


_HARD_SHRINK_PEERS = (lambda x: jnp.where(jnp.abs(x) > 0.5, x, 0), lambda F: F.hardshrink)
Linear = functools.partial(Activation, piecewise_linear=True)

SMOOTH = [
    Activation(
        "softplus",
        lambda m, x, beta: m.where(beta * x > 20, x, softplus(m, beta * x) / beta),
        lambda m, x, beta: m.where(beta * x > 20, 1, sigmoid(m, beta * x)),
        jax.nn.softplus,
        lambda F: F.softplus,
        {"beta": 1.0},
        kinks=(20,),
    ),
    Activation(
        "sigmoid",
        sigmoid,
        lambda m, x: sigmoid(m, x) * sigmoid(m, -x),
        jax.nn.sigmoid,
        lambda F: F.sigmoid,
    ),
    Activation(
        "log_sigmoid",
        lambda m, x: -softplus(m, -x),
        lambda m, x: sigmoid(m, -x),
        jax.nn.log_sigmoid,
        lambda F: F.logsigmoid,
    ),
    Activation("tanh", lambda m, x: m.tanh(x), sech_squared, jax.nn.tanh, lambda F: F.tanh),
    Activation(
        "silu",
        lambda m, x, alpha: x * sigmoid(m, alpha * x),
        lambda m, x, alpha: sigmoid(m, alpha * x) * (1 + alpha * x * sigmoid(m, -alpha * x)),
        jax.nn.silu,
        lambda F: F.silu,
        {"alpha": 1.0},
    ),
    Activation(
        "gelu",
        lambda m, x: x * sigmoid(m, gelu_cubic(m, x)),
        gelu_cubic_slope,
        jax.nn.gelu,
        lambda F: functools.partial(F.gelu, approximate="tanh"),
    ),
    Activation(
        "gelu",
        lambda m, x: x * normal_cdf(m, x),
        lambda m, x: normal_cdf(m, x) + x * m.exp(-x * x / 2) / m.sqrt(2 * m.pi),
        functools.partial(jax.nn.gelu, approximate=False),
        lambda F: F.gelu,
        options={"approximate": False},
    ),
    Activation(
        "mish", lambda m, x: x * m.tanh(softplus(m, x)), mish_slope, jax.nn.mish, lambda F: F.mish
    ),
    Activation(
        "elu",
        lambda m, x, alpha: m.where(x > 0, x, alpha * m.expm1(x)),
        lambda m, x, alpha: m.where(x > 0, 1, alpha * m.exp(x)),
        jax.nn.elu,
        lambda F: F.elu,
        {"alpha": 1.0},
        kinks=(0,),
    ),
    Activation(
        "celu",
        lambda m, x, alpha: m.where(x > 0, x, alpha * m.expm1(x / alpha)),
        lambda m, x, alpha: m.where(x > 0, 1, m.exp(x / alpha)),
        jax.nn.celu,
        lambda F: F.celu,
        {"alpha": 1.0},
        kinks=(0,),
    ),
    Activation(
        "selu",
        lambda m, x, alpha, gamma: gamma * m.where(x > 0, x, alpha * m.expm1(x)),
        lambda m, x, alpha, gamma: gamma * m.where(x > 0, 1, alpha * m.exp(x)),
        jax.nn.selu,
        lambda F: F.selu,
        {"alpha": 1.6732632423543772, "gamma": 1.0507009873554805},
        kinks=(0,),
    ),
]

ACTIVATIONS = [
    *SMOOTH,
    Activation(
        "soft_sign",
        lambda m, x: x / (1 + abs(x)),
        lambda m, x: 1 / (1 + abs(x)) ** 2,
        jax.nn.soft_sign,
        lambda F: F.softsign,
        kinks=(0,),
    ),
    Activation(
        "tanh_shrink",
        tanh_shrink,
        lambda m, x: m.tanh(x) ** 2,
        lambda x: x - jnp.tanh(x),
        lambda F: F.tanhshrink,
    ),
    Activation(
        "log_softplus",
        lambda m, x: m.where(x < -100, x, m.where(x < m.huge, m.log(softplus(m, x)), math.inf)),
        lambda m, x: m.where(x < -100, 1, sigmoid(m, x) / softplus(m, x)),
        lambda x: jnp.log(jax.nn.softplus(x)),
        lambda F: lambda x: F.softplus(x).log(),
    ),
    Activation(
        "hard_swish",
        lambda m, x: x * clip(m, x + 3, 0, 6) / 6,
        lambda m, x: m.where(x <= -3, 0, m.where(x >= 3, 1, (2 * x + 3) / 6)),
        jax.nn.hard_swish,
        lambda F: F.hardswish,
        kinks=(-3, 3),
    ),
    Linear(
        "relu",
        lambda m, x: clip(m, x, 0, math.inf),
        lambda m, x: m.where(x > 0, 1, 0),
        jax.nn.relu,
        lambda F: F.relu,
        kinks=(0,),
    ),
    Linear(
        "relu6",
        lambda m, x: clip(m, x, 0, 6),
        lambda m, x: m.where((x > 0) & (x < 6), 1, 0),
        jax.nn.relu6,
        lambda F: F.relu6,
        kinks=(0, 6),
    ),
    Linear(
        "leaky_relu",
        lambda m, x, alpha: m.where(x < 0, alpha * x, x),
        lambda m, x, alpha: m.where(x < 0, alpha, 1),
        jax.nn.leaky_relu,
        lambda F: F.leaky_relu,
        {"alpha": 0.01},
        kinks=(0,),
    ),
    Linear(
        "hard_sigmoid",
        lambda m, x, alpha, beta: clip(m, alpha * x + beta, 0, 1),
        lambda m, x, alpha, beta: m.where((x > -beta / alpha) & (x < (1 - beta) / alpha), alpha, 0),
        jax.nn.hard_sigmoid,
        lambda F: F.hardsigmoid,
        {"alpha": 0.2, "beta": 0.5},
        kinks=(-2.5, 2.5),
    ),
    Linear(
        "hard_tanh",
        lambda m, x, min_val, max_val: clip(m, x, min_val, max_val),
        lambda m, x, min_val, max_val: m.where((x >= min_val) & (x <= max_val), 1, 0),
        jax.nn.hard_tanh,
        lambda F: F.hardtanh,
        {"min_val": -1.0, "max_val": 1.0},
        kinks=(-1, 1),
    ),
    Linear(
        "threshold",
        lambda m, x, value: m.where(x > 1, x, value),
        lambda m, x, value: m.where(x > 1, 1, 0),
        lambda x: jnp.where(x > 1, x, 0),
        lambda F: lambda x: F.threshold(x, 1.0, 0.0),
        {"value": 0.0},
        kinks=(1,),
    ),
    Linear(
        "shrink",
        shrink,
        outside_half,
        *_HARD_SHRINK_PEERS,
        {"bias": 0.0},
        kinks=(-0.5, 0.5),
    ),
    Linear(
        "hard_shrink",
        lambda m, x: shrink(m, x, 0),
        outside_half,
        *_HARD_SHRINK_PEERS,
        kinks=(-0.5, 0.5),
    ),
    Linear(
        "soft_shrink",
        lambda m, x, lambd: m.where(x > lambd, x - lambd, m.where(x < -lambd, x + lambd, 0)),
        lambda m, x, lambd: m.where(abs(x) > lambd, 1, 0),
        lambda x: x - jnp.clip(x, -0.5, 0.5),
        lambda F: F.softshrink,
        {"lambd": 0.5},
        kinks=(-0.5, 0.5),
    ),
]
# It takes only one sign, so the tests that sweep the whole line leave it out.
INVERSE_SOFTPLUS = Activation(
    "inverse_softplus",
    inverse_softplus,
    lambda m, x, beta: -1 / m.expm1(-beta * x),
    lambda y: jnp.log(jnp.expm1(y)),
    lambda F: lambda y: y.expm1().log(),
    {"beta": 1.0},
)
CURVED = [row for row in ACTIVATIONS if not row.piecewise_linear]
BY_LABEL = {row.label: row for row in ACTIVATIONS}
