"""Compares the bridge with eager PyTorch, from Python and from the shell."""
