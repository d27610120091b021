"""Tiled kernels: each is written once, and runs in Pallas or as loops in XLA."""
