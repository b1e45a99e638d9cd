"""Faster variants of dispatched functions. Without this package, every result is still right."""

from jaxops._backends import accelerators, cpu, polynomials

__all__ = ["accelerators", "cpu", "polynomials"]
