"""Faster variants of dispatched functions. Without this package, every result is still right."""

from jaxops._backends import accelerators, cpu, gpu, polynomials, tunings

__all__ = ["accelerators", "cpu", "gpu", "polynomials", "tunings"]
