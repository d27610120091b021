"""Symbolic numbers that pass for `int` and `float` in the model's code.

torch's own fail `isinstance(n, int)` and print as "s0", and a branch on either would go unnoticed.
These leave a guard wherever Python learns something of their value.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

_ARITHMETIC = "add sub mul pow lshift rshift and or"
_DIVISIONS = "truediv floordiv mod"
_UNARY = "neg pos abs floor ceil trunc round"


class _Disguised:
    node: Any
    _kind: Any
    _symbolic: Any

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return self._kind

    def _value(self) -> Any:
        return self._kind(self._symbolic(self.node))

    def __bool__(self) -> bool:
        return self != 0

    def __hash__(self) -> int:
        return hash(self._value())

    def __repr__(self) -> str:
        return repr(self._value())

    def __format__(self, form: str) -> str:
        return format(self._value(), form)

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.array(self._value(), dtype)

    def __deepcopy__(self, memo: Any) -> Any:
        return self

    def __divmod__(self, other: Any) -> Any:
        return self // other, self % other  # type: ignore[operator]

    def __getattr__(self, name: str) -> Any:
        getattr(self._kind, name)
        return getattr(self._value(), name)


class _Int(_Disguised, torch.SymInt):
    _kind, _symbolic = int, torch.SymInt


class _Float(_Disguised, torch.SymFloat):
    _kind, _symbolic = float, torch.SymFloat


def _method(name: str, divisor: int | None = None) -> Callable[..., Any]:
    def method(*operands: Any) -> Any:
        own, *others = operands = undisguised(operands)
        if any(isinstance(other, torch.Tensor) for other in others):
            return NotImplemented
        if divisor is not None and operands[divisor] == 0:
            raise ZeroDivisionError("division by zero")
        result = getattr(own, name)(*others)
        return bool(result) if isinstance(result, torch.SymBool) else disguised(result)

    return method


for _name in f"{_ARITHMETIC} {_DIVISIONS} {_UNARY} eq ne lt le gt ge".split():
    _divides = _name in _DIVISIONS.split()
    for _form, _divisor in ((f"__{_name}__", 1), (f"__r{_name}__", 0)):
        for _class in (_Int, _Float):
            if hasattr(_class._symbolic, _form):
                setattr(_class, _form, _method(_form, _divisor if _divides else None))


def _mapped(value: Any, kinds: dict[type, Any]) -> Any:
    kind = type(value)
    if kind in kinds:
        return kinds[kind](value.node)
    if kind in (tuple, list, torch.Size):
        members = [_mapped(member, kinds) for member in value]
        return value if all(map(operator.is_, members, value)) else kind(members)
    if kind is slice:
        return slice(*_mapped((value.start, value.stop, value.step), kinds))
    if kind is dict:
        return {name: _mapped(member, kinds) for name, member in value.items()}
    return value


def disguised(value: Any) -> Any:
    """A nest of what torch returns, for the model's code."""
    if type(value) is torch.SymBool:
        return bool(value)
    return _mapped(value, {torch.SymInt: _Int, torch.SymFloat: _Float})


def undisguised(value: Any) -> Any:
    """A nest of arguments, for torch."""
    return _mapped(value, {_Int: torch.SymInt, _Float: torch.SymFloat})
