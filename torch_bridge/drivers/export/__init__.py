"""Exports: a call as StableHLO, with its weights. Nothing that `loader` imports needs torch."""
