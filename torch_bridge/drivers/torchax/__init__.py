"""Calls among torchax's tensors. Nothing here imports torchax."""
