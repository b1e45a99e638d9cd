"""Variants for GPUs and TPUs, where products must be large, and passes over memory few."""

from jaxops._backends.accelerators import attention, elementwise, heads, norms, softmax

__all__ = ["attention", "elementwise", "heads", "norms", "softmax"]
