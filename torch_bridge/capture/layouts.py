"""Remembers how each operator laid out its results, since layers and loops repeat themselves.

PyTorch's fake tensors have such a cache too, but a hit there takes half the time of a capture.
"""

from collections.abc import Hashable
from typing import Any, NamedTuple

import torch

from torch_bridge.capture.recorder import Recorder
from torch_bridge.compat import torch_private
from torch_bridge.ir.graph import SYMBOLIC
from torch_bridge.ir.schemas import schema_of

_PLAIN = {
    int, float, bool, complex, str, type(None), torch.dtype, torch.layout, torch.memory_format,
}  # fmt: skip


class _Layout(NamedTuple):
    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    offset: int


class _Unusual(Exception):
    """The value has more to it than `_described` would say."""


def _described(value: Any) -> Any:
    kind = type(value)
    if kind is torch_private.FakeTensor:
        if value.is_conj() or value.is_neg() or value.layout is not torch.strided:
            raise _Unusual
        offset = value.storage_offset()
        return _Layout(value.shape, value.stride(), value.dtype, value.device, offset)
    if kind is list or kind is tuple:
        return kind, *map(_described, value)
    if kind in SYMBOLIC:
        return kind, value
    # A card without a number is whichever is current.
    if kind in _PLAIN or (
        kind is torch.device and (value.index is not None or value.type == "cpu")
    ):
        return kind, value
    raise _Unusual


def _hashable(described: Any) -> Any:
    if isinstance(described, tuple):
        return tuple(map(_hashable, described))
    return described.node.expr if isinstance(described, SYMBOLIC) else described


class Layouts:
    """The results of PyTorch's own operators in one capture.

    The guards that a symbolic result depends on were left when it was first computed.
    """

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._known: dict[Hashable, Any] = {}

    def __call__(self, operator: Any, args: Any, kwargs: Any) -> Any:
        """`operator(*args, **kwargs)`, on tensors without data. It must write to none."""
        key = self._key(operator, args, kwargs)
        if (known := self._known.get(key)) is not None:
            return self._rebuilt(known, args[0] if schema_of(operator).is_view else None)
        symbols = self._recorder.symbols
        result = symbols.result_of(operator, args, kwargs) if symbols else operator(*args, **kwargs)
        parts = result if type(result) in (list, tuple) else [result]
        if key is not None and all(type(part) is torch_private.FakeTensor for part in parts):
            try:
                if schema_of(operator).is_view or not any(part.storage_offset() for part in parts):
                    self._known[key] = _described(result)
            except _Unusual:
                pass
        return result

    def _key(self, operator: Any, args: Any, kwargs: Any) -> Hashable:
        if getattr(operator, "namespace", None) != "aten":
            return None
        try:
            given = _described([*args, *kwargs.values()])
        except _Unusual:
            return None
        return (
            operator,
            _hashable(given) if self._recorder.is_symbolic else given,
            tuple(kwargs),
            torch.get_default_dtype(),
        )

    def _rebuilt(self, known: Any, base: torch.Tensor | None) -> Any:
        if type(known) is not _Layout:
            return known[0]([self._rebuilt(part, base) for part in known[1:]])
        memory = None if base is None else (base.untyped_storage(), known.offset)
        return self._recorder.blank(known.shape, known.strides, known.dtype, known.device, memory)
