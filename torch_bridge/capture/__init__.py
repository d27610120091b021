"""Runs a call on tensors without data and records it as a graph of functional operators."""
