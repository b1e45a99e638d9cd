"""The checker behind `jaxops.testing`."""
