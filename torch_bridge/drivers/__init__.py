"""The ways to run a model. Each is a thin user of `stages`."""
