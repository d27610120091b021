"""Pads varying axes up to a few sizes, so that a few programs serve all shapes."""

from torch_bridge.drivers.buckets.caller import Buckets

__all__ = ["Buckets"]
