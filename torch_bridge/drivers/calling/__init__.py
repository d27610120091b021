"""Plain calls, with `backward()` through them, and eager PyTorch as the last resort."""
