"""Batch norm with `momentum=None`, which reads its count of batches into Python on each call.

The layer is handed a marked number, and the count stays in the graph.
"""

from types import FrameType
from typing import Any

import torch
from torch import Tensor

_FORWARD = torch.nn.BatchNorm1d.forward.__code__
_MARK = -1.0  # No count is negative, and the layer's momentum is its reciprocal.


class Averages:
    """The count that a layer has just read, until it normalises."""

    def __init__(self) -> None:
        self._count: Tensor | None = None

    def note(self, caller: FrameType, tensor: Tensor) -> float | None:
        """What to give for `float(tensor)`, if a layer asks for its count."""
        if caller.f_code is not _FORWARD:
            return None
        self._count = tensor
        return _MARK

    def batch_norm(self, function: Any, x: Tensor, *statistics: Any, **options: Any) -> Tensor:
        """`F.batch_norm`, which passes all but its first three arguments on by name."""
        count, self._count = self._count, None
        if count is None:
            return function(x, *statistics, **options)
        own = [torch.zeros_like(running) for running in statistics]
        result = function(x, *own, **options | {"momentum": 1.0})
        with torch.no_grad():
            for running, latest in zip(statistics, own):
                wide = torch.promote_types(running.dtype, torch.float32)
                share = count.to(wide).reciprocal()
                running.copy_(latest.to(wide) * share + running.to(wide) * (1 - share))
        return result
