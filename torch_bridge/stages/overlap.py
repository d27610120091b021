"""Finds inputs that share memory, which matters once a call writes to one of them."""

import torch

from torch_bridge.capture.trace import Trace
from torch_bridge.compat import torch_private
from torch_bridge.errors import Untraceable
from torch_bridge.ir.graph import inputs_of
from torch_bridge.stages.frame import Frame


def _span(tensor: torch.Tensor) -> tuple[int, int]:
    first = int(tensor.storage_offset())
    last = first + sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride()))
    return first * tensor.itemsize, (last + 1) * tensor.itemsize


class OverlapCheck:
    """A graph treats its inputs as separate, so a write to one would not show in another."""

    def __init__(self, trace: Trace) -> None:
        self._written = {write.source for write in trace.writes}
        self._used = sorted({n.meta["source"] for n in inputs_of(trace.graph)} | self._written)
        self._scan: object = None
        self._state: dict[int, list[int]] = {}

    def __call__(self, frame: Frame) -> None:
        """Raise if a written input overlaps another."""
        if self._scan is not frame.scan:
            self._state = self._group(frame, [n for n in self._used if n >= frame.given], {})
            self._scan = frame.scan
        self._group(frame, [n for n in self._used if n < frame.given], self._state)

    def _group(
        self, frame: Frame, numbers: list[int], others: dict[int, list[int]]
    ) -> dict[int, list[int]]:
        groups: dict[int, list[int]] = {}
        for number in numbers:
            tensor = frame.tensor(number)
            if not isinstance(tensor, torch.Tensor) or not tensor.numel():
                continue
            storage = torch_private.storage_id(tensor.untyped_storage())
            group = groups.setdefault(storage, [])
            for other in (*group, *others.get(storage, ())):
                if number in self._written or other in self._written:
                    (start, stop), (low, high) = _span(tensor), _span(frame.tensor(other))
                    if start < high and low < stop:
                        raise Untraceable(
                            "the call writes to a tensor that overlaps another of its inputs"
                        )
            group.append(number)
        return groups
