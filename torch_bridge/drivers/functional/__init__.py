"""A module as a pure function of its state, which composes with JAX's transformations."""
