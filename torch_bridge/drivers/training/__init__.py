"""Forward pass, backward pass and optimizer as one program over donated state."""

from torch_bridge.drivers.training.step import TrainStep

__all__ = ["TrainStep"]
