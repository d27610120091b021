"""Nests of arrays as the manifest describes them: builds results, and takes arguments apart."""

import collections
import enum
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from torch_bridge.drivers.export.records import Record, fields
from torch_bridge.errors import BridgeError
from torch_bridge.ir.expressions import evaluate

Node = dict[str, Any]
_SEQUENCES = ("tuple", "list", "namedtuple")


def constant(value: Any) -> Node | None:
    """The node of a plain value, or None for anything else."""
    if isinstance(value, enum.Enum):
        return constant(value.value)
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float) and not np.isfinite(value):  # JSON has no such numbers.
        return {"type": "float", "value": repr(value)}
    if value is None or isinstance(value, (int, float, str)):
        return {"type": "constant", "value": value}
    return None


@functools.lru_cache(maxsize=256)
def _named_tuple(name: str, keys: tuple[str, ...]) -> Any:
    return collections.namedtuple(name, keys, rename=True)


def build(node: Node, arrays: Sequence[Any], sizes: Mapping[str, int]) -> Any:
    """The value that a node describes."""
    kind = node["type"]
    if kind == "array":
        return arrays[node["index"]]
    if kind == "size":
        return evaluate(node["value"], sizes)
    if kind in ("constant", "float"):
        return float(node["value"]) if kind == "float" else node["value"]
    items = [build(item, arrays, sizes) for item in node["items"]]
    if kind in ("tuple", "list"):
        return tuple(items) if kind == "tuple" else items
    if kind == "namedtuple":
        return _named_tuple(node["name"], tuple(node["keys"]))(*items)
    entries = zip(node["keys"], items)
    if kind == "fields":
        return fields(entries, node["unset"])
    return {"dict": dict, "object": Record}[kind](entries)


def children(node: Node, path: str) -> list[tuple[Any, Node, str]]:
    """The key, node and path of each member of a container."""
    items = node.get("items", ())
    keys = range(len(items)) if node["type"] in _SEQUENCES else node.get("keys", ())
    step = "{}.{}" if node["type"] == "object" else "{}[{!r}]"
    return [(key, item, step.format(path, key)) for key, item in zip(keys, items)]


def arrays_in(node: Node, path: str) -> Iterator[tuple[int, str]]:
    """The index and the path of each array."""
    if node["type"] == "array":
        yield node["index"], path
    for _, item, inner in children(node, path):
        yield from arrays_in(item, inner)


def take_apart(node: Node, value: Any, path: str, found: dict[int, Any]) -> None:
    """Put the arrays of an argument into `found`. All else has to be as it was at export."""
    kind = node["type"]
    if kind == "array":
        if found.setdefault(node["index"], value) is not value:
            raise BridgeError(f"{path} was the same tensor as another at export, and has to be so")
    elif kind in ("constant", "float"):
        if constant(value) != node:
            raise BridgeError(
                f"{path} is fixed to {node['value']!r} in this export, and cannot be {value!r}. "
                "To vary it, export with a tensor in its place"
            )
    else:
        members = _members(node, value, path)
        for key, item, inner in children(node, path):
            if key in members:
                take_apart(item, members[key], inner, found)
            elif any(arrays_in(item, inner)):
                raise BridgeError(f"{inner} is missing")


def _members(node: Node, value: Any, path: str) -> Mapping[Any, Any]:
    if node["type"] in _SEQUENCES:
        if not isinstance(value, (tuple, list)) or len(value) != len(node["items"]):
            raise BridgeError(f"{path} has to be a tuple or a list of {len(node['items'])} items")
        return dict(enumerate(value))
    if not isinstance(value, Mapping):
        return {key: getattr(value, key) for key in node["keys"] if hasattr(value, str(key))}
    if unknown := [key for key in value if key not in node["keys"]]:
        raise BridgeError(f"{path} has the entries {node['keys']} in this export, not {unknown}")
    return value
