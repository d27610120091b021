"""The key of a call: its arguments, the Python state around the model, and torch's modes."""
