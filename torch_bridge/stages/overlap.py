"""Finds inputs that share memory, which matters once a call writes to one of them."""

import torch

from torch_bridge.capture.trace import Trace
from torch_bridge.errors import Untraceable
from torch_bridge.ir.graph import inputs_of
from torch_bridge.signature.surroundings import storage_of
from torch_bridge.stages.call import Call


def overlap(one: torch.Tensor, other: torch.Tensor) -> bool:
    """Whether two tensors of one storage span stretches of it that have a byte in common."""

    def span(tensor: torch.Tensor) -> range:
        first = int(tensor.storage_offset())
        last = first + sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride()))
        return range(first * tensor.itemsize, (last + 1) * tensor.itemsize)

    return span(one).start < span(other).stop and span(other).start < span(one).stop


class OverlapCheck:
    """A graph treats its inputs as separate, so a write to one would not show in another."""

    def __init__(self, trace: Trace) -> None:
        self._written = {write.source for write in trace.writes}
        sources = (node.meta["source"] for node in inputs_of(trace.graph))
        self._used = sorted({source for source in sources if type(source) is int} | self._written)
        self._scan: object = None
        self._state: dict[int, list[int]] = {}

    def __call__(self, call: Call) -> None:
        """Raise if a written input overlaps another."""
        if self._scan is not call.scan:
            self._state = self._group(call, [n for n in self._used if n >= call.given], {})
            self._scan = call.scan
        self._group(call, [n for n in self._used if n < call.given], self._state)

    def _group(
        self, call: Call, numbers: list[int], others: dict[int, list[int]]
    ) -> dict[int, list[int]]:
        groups: dict[int, list[int]] = {}
        for number in numbers:
            tensor = call.tensor(number)
            if not isinstance(tensor, torch.Tensor) or not tensor.numel():
                continue
            storage = storage_of(tensor)
            group = groups.setdefault(storage, [])
            for other in (*group, *others.get(storage, ())):
                if self._written & {number, other} and overlap(tensor, call.tensor(other)):
                    raise Untraceable(
                        "the call writes to a tensor that overlaps another of its inputs"
                    )
            group.append(number)
        return groups
