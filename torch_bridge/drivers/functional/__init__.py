"""A module as a pure function of its state, which composes with JAX's transformations."""

from torch_bridge.drivers.functional.calls import call_under_transformation, functional_call, to_jax

__all__ = ["call_under_transformation", "functional_call", "to_jax"]
