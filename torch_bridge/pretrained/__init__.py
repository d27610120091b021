"""Weights between safetensors files and their devices, one tensor at a time."""
