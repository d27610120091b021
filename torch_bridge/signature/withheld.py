"""Lists that an argument carries along, of objects that only their identity could describe.

A tokenizer's output has one, with new members each time. They stay out of the key, and a capture
gets a tripwire in their place. Once a model has touched it, that attribute is part of every key.
"""

from collections.abc import Iterable
from typing import Any, NoReturn

from torch_bridge.signature import objects

Attribute = tuple[type, str]
_read: set[Attribute] = set()


class WasRead(Exception):
    """The call has to be made again, with its arguments in full."""


def can_withhold(attribute: Attribute, member: Any, arrays: Any) -> bool:
    """Whether this is such a list, which no model has read so far."""

    def is_opaque(value: Any) -> bool:
        is_known = callable(value) or objects.is_value(value) or isinstance(value, (tuple, arrays))
        return not is_known and objects.base_of(type(value)) is None

    is_list = type(member) is list and bool(member)
    return is_list and attribute not in _read and all(map(is_opaque, member))


def require_unread(attributes: Iterable[Attribute]) -> None:
    """After a capture, whose model may have swallowed the tripwire's error."""
    if not _read.isdisjoint(attributes):
        raise WasRead


def tripwire(attribute: Attribute) -> Any:
    """An object that notices every use but a comparison of identities."""

    def trip(*_: Any) -> NoReturn:
        _read.add(attribute)
        raise WasRead

    names = [name for name in vars(list) if name.startswith("__") and name != "__new__"]
    members = dict.fromkeys([*names, "__bool__", "__radd__", "__setattr__"], trip)
    return object.__new__(type("list", (), members | {"__doc__": None, "__hash__": trip}))
