"""Variants for XLA's CPU compiler."""

from jaxops._backends.cpu import (
    attention,
    exponentials,
    fusion,
    gates,
    gelus,
    heads,
    hyperbolic,
    norms,
    random,
    softmax,
)

__all__ = [
    "attention",
    "exponentials",
    "fusion",
    "gates",
    "gelus",
    "heads",
    "hyperbolic",
    "norms",
    "random",
    "softmax",
]
