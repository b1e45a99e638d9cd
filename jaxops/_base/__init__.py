"""What extends JAX. Each module imports only JAX and its siblings."""
