"""What needs JAX alone: devices, statuses, executables and their disk cache."""
