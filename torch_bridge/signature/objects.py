"""One view of Python objects: which are plain values, and how to read and write the others."""

import collections
import enum
import functools
import types
from typing import Any

import numpy as np
import torch

from torch_bridge.compat import torch_private

MISSING: Any = object()
SCALARS = frozenset(
    {type(None), bool, int, str, bytes, range, type(...), torch.dtype, torch.device, torch.layout}
    | {torch.memory_format}
)
_BASES = (
    object, dict, list, set, collections.OrderedDict, collections.defaultdict, collections.deque,
    types.SimpleNamespace,
)  # fmt: skip
# Objects of these packages are tools and not state: streams, locks, loggers, compiled functions.
_TOOLS = {
    "logging", "threading", "queue", "asyncio", "concurrent", "multiprocessing", "weakref",
    "_weakrefset", "typing", "abc", "pathlib", "unittest", "_pytest", "hypothesis", "tqdm", "jax",
    "jaxlib", "torch_bridge", "torchax",
}  # fmt: skip
_MADE_ONLY_IN_C = 1 << 7  # Py_TPFLAGS_DISALLOW_INSTANTIATION, as of generators and dict views.
_by_class: Any = functools.lru_cache(maxsize=4096)


class Identity:
    """Stands for one object in a key, and keeps it alive so that its id stays its own."""

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return type(other) is Identity and other.value is self.value

    def __repr__(self) -> str:
        return getattr(self.value, "__name__", None) or f"a {type(self.value).__name__}"


class Value:
    """An immutable value in a key. 1, 1.0 and True differ, as do 0.0 and -0.0; NaN equals NaN."""

    __slots__ = ("_token", "value")

    def __init__(self, value: Any) -> None:
        self.value = value
        inexact = isinstance(value, (float, complex, np.generic, slice))
        self._token = (type(value), repr(value) if inexact else value)

    def __hash__(self) -> int:
        return hash(self._token)

    def __eq__(self, other: object) -> bool:
        return type(other) is Value and other._token == self._token

    def __repr__(self) -> str:
        return repr(self.value)


def is_value(value: Any) -> bool:
    """Whether the object is immutable and holds no tensor."""
    if type(value) is slice:
        return all(map(is_value, (value.start, value.stop, value.step)))
    kinds = (int, float, complex, str, np.generic, np.dtype, enum.Enum)
    return type(value) in SCALARS or isinstance(value, kinds)


@_by_class
def base_of(kind: type) -> Any:
    """The built-in container under a class, or None if its instances keep hidden state."""
    for parent in kind.__mro__:
        if parent in _BASES:
            return None if kind is object else parent
        if isinstance(vars(parent).get("__new__"), types.BuiltinFunctionType):
            return None
        if parent.__flags__ & _MADE_ONLY_IN_C:
            return None
    return None


@_by_class
def is_tool(kind: type) -> bool:
    """Whether a class's instances are taken as they are, whatever they hold."""
    is_operator = issubclass(kind, (torch_private.Operator, torch_private.Packet))  # They cache.
    return is_operator or str(kind.__module__).partition(".")[0] in _TOOLS


@_by_class
def slots_of(kind: type) -> dict[str, Any]:
    """The descriptors of a class's `__slots__`."""
    return {
        name: member
        for parent in kind.__mro__
        if "__slots__" in vars(parent)
        for name, member in vars(parent).items()
        if isinstance(member, types.MemberDescriptorType)
    }


def instance_dict(value: Any) -> dict[str, Any] | None:
    """The object's `__dict__`, read without running any of its code."""
    return object.__getattribute__(value, "__dict__") if type(value).__dictoffset__ else None


def attributes(value: Any) -> dict[str, Any]:
    """A copy of the object's attributes, slots included."""
    if type(value) is types.CellType:
        try:
            return {"cell_contents": value.cell_contents}
        except ValueError:
            return {}
    found = dict(vars(value) if isinstance(value, type) else instance_dict(value) or ())
    for name, slot in slots_of(type(value)).items():
        try:
            found[name] = slot.__get__(value)
        except AttributeError:
            continue
    return found


def member_at(value: Any, path: str) -> Any:
    """The attribute at a path with dots, or None."""
    return functools.reduce(lambda owner, name: getattr(owner, name, None), path.split("."), value)


def public_attributes(tensor: torch.Tensor) -> dict[str, Any]:
    """What a user has set on a tensor. Libraries mark tensors too, but under private names."""
    return {name: member for name, member in vars(tensor).items() if not name.startswith("_")}


def set_attribute(value: Any, name: str, member: Any) -> None:
    """Set an attribute, or delete it for MISSING, without running any of the object's code."""
    members = None if isinstance(value, type) else instance_dict(value)
    if members is not None and name not in slots_of(type(value)):
        set_item(members, name, member)
        return
    owner: Any = type if isinstance(value, type) else object
    if member is MISSING:
        owner.__delattr__(value, name)
    else:
        owner.__setattr__(value, name, member)


def items(value: Any) -> dict[Any, Any] | list[Any] | None:
    """A copy of a container's entries: a dict for a mapping, a list for the others."""
    base = None if isinstance(value, type) else base_of(type(value))
    if base in (None, object, types.SimpleNamespace):
        return None
    return dict(base.items(value)) if issubclass(base, dict) else list(base.__iter__(value))


def length(value: Any) -> int | None:
    """The number of a container's entries, or None if `items` has none for it."""
    base = None if isinstance(value, type) else base_of(type(value))
    return None if base in (None, object, types.SimpleNamespace) else base.__len__(value)


def set_item(mapping: Any, key: Any, member: Any) -> None:
    """Set an entry of a mapping, or delete it for MISSING."""
    base = base_of(type(mapping))
    if member is MISSING:
        base.__delitem__(mapping, key)
    else:
        base.__setitem__(mapping, key, member)


def set_items(container: Any, members: list[Any]) -> None:
    """Replace all the entries of a list, a set or a deque."""
    base_of(type(container)).clear(container)
    add_items(container, members)


def add_items(container: Any, members: list[Any]) -> None:
    """Add entries to a list, a set or a deque."""
    base = base_of(type(container))
    (base.update if base is set else base.extend)(container, members)


def remove_items(container: Any, members: list[Any]) -> None:
    """Take back what `add_items` added, and nothing that has been added since."""
    base = base_of(type(container))
    if base is set:
        base.difference_update(container, members)
        return
    for member in reversed(members):
        places = [p for p, entry in enumerate(list(base.__iter__(container))) if entry is member]
        if places:
            base.__delitem__(container, places[-1])
