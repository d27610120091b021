"""Describes arguments and results as the manifest's nodes, which name no Python class to import."""

import inspect
import keyword
from collections.abc import Callable, Mapping
from typing import Any

import torch

from torch_bridge.drivers.export.structure import Node, constant
from torch_bridge.errors import BridgeError
from torch_bridge.signature import objects
from torch_bridge.signature.arguments import Arguments


def describe(
    value: Any, path: str, leaf: Callable[[Any], Node | None], within: tuple[int, ...] = ()
) -> Node:
    """The node of a value. `leaf` gives those of arrays and sizes, and None for anything else."""
    if node := leaf(value) or constant(value):
        return node
    if id(value) in within:
        raise BridgeError(f"{path} contains itself, which an export cannot describe")

    def items(members: Mapping[Any, Any], step: str = "{}[{!r}]") -> list[Node]:
        inside = (*within, id(value))
        return [describe(v, step.format(path, k), leaf, inside) for k, v in members.items()]

    if isinstance(value, (tuple, list)):
        node = {"type": "list" if isinstance(value, list) else "tuple"}
        keys = getattr(value, "_fields", None) or getattr(value, "__match_args__", ())
        if keys and len(keys) == len(value):
            name = type(value).__name__
            name = name if name.isidentifier() and not keyword.iskeyword(name) else "Result"
            node = {"type": "namedtuple", "name": name, "keys": list(keys)}
        return node | {"items": items(dict(enumerate(value)))}
    if isinstance(value, Mapping) and all(k is None or isinstance(k, (str, int)) for k in value):
        node = {"type": "dict", "keys": list(value), "items": items(value)}
        if named := objects.attributes(value) if isinstance(value, dict) else None:
            node |= {"type": "fields", "unset": [k for k, v in named.items() if v is None]}
        return node
    if not _is_plain_object(value):
        raise BridgeError(
            f"{path} is a {type(value).__name__}, which cannot exist without the model's code. An "
            "export takes and returns tensors, numbers and strings, in containers and plain objects"
        )
    members = {k: v for k, v in objects.attributes(value).items() if not _belongs_to_torch(v)}
    return {"type": "object", "keys": list(members), "items": items(members, "{}.{}")}


def _is_plain_object(value: Any) -> bool:
    kind: type = type(value)
    code = isinstance(value, (type, torch.nn.Module))
    return not code and objects.base_of(kind) is not None and objects.items(value) is None


def _belongs_to_torch(attribute: Any) -> bool:
    """Attributes such as a cache's dtype, device and layer class are of no use without torch."""
    return isinstance(attribute, (torch.dtype, torch.device)) or callable(attribute)


class _Input:
    def __init__(self, index: int) -> None:
        self.index = index


def describe_arguments(arguments: Arguments, forward: Callable[..., Any]) -> list[dict[str, Any]]:
    """Each argument with its name and its position in the signature, however it was passed."""
    try:
        parameters = list(inspect.signature(forward).parameters.values())
    except (TypeError, ValueError):
        parameters = []
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    args, kwargs, _ = arguments.rebuild([_Input(n) for n in range(len(arguments.tensors))])
    given: list[tuple[str, int | None, Any]]
    given = [(names[n] if n < len(names) else f"args[{n}]", n, v) for n, v in enumerate(args)]
    given += [(k, names.index(k) if k in names else None, v) for k, v in kwargs.items()]

    def leaf(value: Any) -> Node | None:
        return {"type": "array", "index": value.index} if isinstance(value, _Input) else None

    return [
        {"name": name, "position": position, "value": describe(value, name, leaf)}
        for name, position, value in given
    ]
