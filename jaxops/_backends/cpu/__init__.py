"""Variants for XLA's CPU compiler."""

from jaxops._backends.cpu import attention, elementwise, fusion, heads, rows

__all__ = ["attention", "elementwise", "fusion", "heads", "rows"]
