"""The way to cuDNN's fused attention, which jaxops reaches through `jax.nn`."""
