"""Continuous batching: transformers schedules requests and pages, and we run the steps."""
