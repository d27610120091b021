"""Names, ties and ownership of a module's tensors as JAX arrays."""
