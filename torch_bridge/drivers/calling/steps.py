"""One call of a function of torch's, apart from its tensors."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

_TENSOR, _NUMBER, _CONSTANT = "tensor", "number", "constant"
_CONSTANTS = frozenset({
    type(None), bool, str, type(...), torch.dtype, torch.device, torch.layout, torch.memory_format,
})  # fmt: skip
_SEQUENCES = frozenset({tuple, list, torch.Size})
_LARGEST_AXIS = 4  # Such small integers are axes and strides, which do not vary between calls.
_OPERATORS = "add sub mul div truediv floordiv mod pow and or xor lshift rshift"
_IN_PLACE = frozenset({"__set__", "__setitem__", *(f"__i{name}__" for name in _OPERATORS.split())})


class Operands:
    """The arguments of one function, taken apart. `form` is all but the tensors and the numbers."""

    __slots__ = ("form", "has_list", "is_plain", "numbers", "tensors")

    def __init__(self, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self.tensors: list[torch.Tensor] = []
        self.numbers: list[int | float] = []
        self.is_plain = True  # Whether `form` has left nothing out.
        self.has_list = False
        self.form = (
            tuple(map(self._form, args)),
            tuple(zip(kwargs, map(self._form, kwargs.values()))),
        )

    def _form(self, value: Any) -> Any:
        kind = type(value)
        if kind in _CONSTANTS or (kind is int and abs(value) <= _LARGEST_AXIS):
            return _CONSTANT, value, kind
        if isinstance(value, torch.Tensor):
            self.tensors.append(value)
            return (_TENSOR,)
        if kind is int or kind is float:
            self.numbers.append(value)
            return (_NUMBER,)
        if kind in _SEQUENCES:
            self.has_list |= kind is list
            return tuple if kind is torch.Size else kind, *map(self._form, value)
        if kind is slice:
            return slice, *map(self._form, (value.start, value.stop, value.step))
        if isinstance(value, (np.floating, np.integer)):
            return self._form(value.item())
        self.is_plain = False
        if isinstance(value, (tuple, list, dict)):
            return tuple(map(self._form, value.values() if isinstance(value, dict) else value))
        return None


def _filled(form: Any, tensors: Iterator[Any], numbers: Iterator[Any]) -> Any:
    kind, *parts = form
    if kind is _CONSTANT:
        return parts[0]
    if kind is _TENSOR or kind is _NUMBER:
        return next(tensors if kind is _TENSOR else numbers)
    members = [_filled(part, tensors, numbers) for part in parts]
    return slice(*members) if kind is slice else kind(members)


class Step(NamedTuple):
    """A function with the form of its arguments, and the modes that it was called in."""

    function: Any
    form: Any
    grad: bool
    casts: tuple[tuple[str, torch.dtype], ...]

    def __call__(self, tensors: Sequence[Any], numbers: Sequence[Any]) -> Any:
        """Its result. Autocast has to be off."""
        given = iter(tensors), iter(numbers)
        args = [_filled(form, *given) for form in self.form[0]]
        kwargs = {name: _filled(form, *given) for name, form in self.form[1]}
        with contextlib.ExitStack() as modes, torch.set_grad_enabled(self.grad):
            for device, dtype in self.casts:  # A cached cast could be from a step without grad.
                modes.enter_context(torch.autocast(device, dtype, cache_enabled=False))
            return self.function(*args, **kwargs)


def members(result: Any) -> Sequence[Any]:
    """The parts of a step's result."""
    return result if isinstance(result, (tuple, list)) else (result,)


def writes_by_name(function: Any) -> bool:
    """Whether torch's convention says that a function changes its first argument."""
    name = getattr(function, "__name__", "")
    return name in _IN_PLACE if name.startswith("__") else name.endswith("_")
