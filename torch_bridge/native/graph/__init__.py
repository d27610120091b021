"""Finds the parts of a traced program that the kernels take, and plans their calls."""
