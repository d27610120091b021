"""`generate`: the model's own code, around compiled programs."""

from torch_bridge.drivers.generation.entry import generate

__all__ = ["generate"]
