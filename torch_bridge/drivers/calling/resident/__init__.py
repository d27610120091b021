"""Keeps the weights, gradients and optimizer state of a `torch.optim` loop on the device."""

from torch_bridge.drivers.calling.resident.loop import Loop, follow_in_place

__all__ = ["Loop", "follow_in_place"]
