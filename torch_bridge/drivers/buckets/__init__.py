"""Pads varying axes up to a few sizes, so that a few programs serve all shapes."""
