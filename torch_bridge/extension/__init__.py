"""JAX code of a user's own inside a model: operators, and rules for operators."""
