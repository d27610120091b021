"""Reads `dynamic_shapes` in the forms of torch.export, or with plain names."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from torch_bridge.drivers.export.structure import Node, children
from torch_bridge.errors import BridgeError
from torch_bridge.ir.expressions import Expression, linear


@dataclasses.dataclass
class Dimension:
    """A size that may vary."""

    example: int
    min: int = 1
    max: int | None = None
    named: bool = True  # If not, it may turn out to be another one.
    required: bool = True  # If not, it may turn out to be fixed.

    def allows(self, size: int) -> bool:
        """Whether a size is within the bounds."""
        return self.min <= size and (self.max is None or size <= self.max)


class Shapes:
    """The shape of each input, with expressions over `dimensions` for the axes that vary."""

    def __init__(
        self, examples: Sequence[Sequence[int]], arguments: Sequence[Any], dynamic_shapes: Any
    ) -> None:
        self.axes: list[list[Expression]] = [list(shape) for shape in examples]
        self.dimensions: dict[str, Dimension] = {}
        names = [argument["name"] for argument in arguments]
        for position, spec in _by_position(dynamic_shapes, names, "the arguments").items():
            self._visit(arguments[position]["value"], spec, names[position])
        for name, dimension in self.dimensions.items():
            if not dimension.allows(dimension.example):
                raise BridgeError(
                    f"the example has {name}={dimension.example}, but dynamic_shapes allows only "
                    f"{dimension.min} to {dimension.max or 'any size'}"
                )

    def replace(self, name: str, size: int | str) -> None:
        """Make an unnamed dimension a constant, or the same as another."""
        gone = self.dimensions.pop(name)
        if isinstance(size, str):
            self._declare(size, gone)
        self.axes = [[size if axis == name else axis for axis in shape] for shape in self.axes]

    def _visit(self, node: Node, spec: Any, path: str) -> None:
        if spec is None:
            return
        if node["type"] == "array":
            self._array(self.axes[node["index"]], spec, path)
            return
        members = children(node, path)
        keys = node.get("keys") or [key for key, _, _ in members]
        for position, inner in _by_position(spec, keys, path).items():
            self._visit(members[position][1], inner, members[position][2])

    def _array(self, shape: list[Expression], spec: Any, path: str) -> None:
        if isinstance(spec, str) and "," in spec:
            spec = [part.strip() for part in spec.strip("()").rstrip(", ").split(",")]
            if spec[-1] == "...":
                spec = spec[:-1] + [None] * (len(shape) - len(spec) + 1)
        if isinstance(spec, (tuple, list)) and len(spec) == len(shape):
            spec = dict(enumerate(spec))
        if not isinstance(spec, Mapping):
            raise BridgeError(
                f"dynamic_shapes gives {spec!r} for {path}, which has {len(shape)} axes. Give a "
                "dict such as {0: 'batch'}, or a tuple with a name, a Dim or None for each axis"
            )
        for axis, dim in spec.items():
            if type(axis) is not int or not -len(shape) <= axis < len(shape):
                raise BridgeError(f"dynamic_shapes names the axis {axis!r}, which {path} lacks")
            if isinstance(shape[axis], int):
                shape[axis] = self._axis(dim, shape[axis], f"{path}.shape[{axis % len(shape)}]")

    def _axis(self, dim: Any, size: int, path: str) -> Expression:
        if isinstance(dim, str) and dim.isdecimal():
            dim = int(dim)
        hint = getattr(getattr(dim, "type", None), "name", None)
        if dim is None or dim == "_" or hint == "STATIC" or (type(dim) is int and dim == size):
            return size
        if hint in ("AUTO", "DYNAMIC"):
            if size == 0 and hint == "AUTO":
                return size
            self._declare(path, Dimension(size, *_bounds(dim), False, hint == "DYNAMIC"))
            return path
        if isinstance(dim, str):
            self._declare(dim, Dimension(size))
            return dim
        if not isinstance(dim, torch.export.Dim):
            raise BridgeError(
                f"dynamic_shapes gives {dim!r} for {path}, which is {size}. "
                "Give a name, a torch.export.Dim, or None for an axis that does not vary"
            )
        root: Any = getattr(dim, "root", dim)
        axis = root.__name__
        if root is not dim:
            offset = int(dim.fn(0))  # type: ignore[attr-defined]
            axis = ["+", ["*", int(dim.fn(1)) - offset, axis], offset]  # type: ignore[attr-defined]
        name, factor, offset = linear(axis)
        if (size - offset) % factor:
            raise BridgeError(f"{path} is {size} in the example, which is not {dim.__name__}")
        self._declare(name, Dimension((size - offset) // factor, *_bounds(root)))
        return axis

    def _declare(self, name: str, new: Dimension) -> None:
        known = self.dimensions.setdefault(name, new)
        if known.example != new.example:
            raise BridgeError(
                f"dynamic_shapes gives the name {name!r} to axes of the sizes {known.example} and "
                f"{new.example}. Give axes that can differ names of their own"
            )
        known.min = max(known.min, new.min)
        known.max = min((end for end in (known.max, new.max) if end is not None), default=None)
        known.required |= new.required


def _bounds(dim: Any) -> tuple[int, int | None]:
    """JAX's symbolic sizes are at least 1. A Dim without a maximum has an infinity of sympy's."""
    return max(dim.min or 1, 1), dim.max if isinstance(dim.max, int) else None


def _by_position(spec: Any, keys: Sequence[Any], path: str) -> dict[int, Any]:
    """The parts of a specification for a container, which may name them or list them in order."""
    if spec is None:
        return {}
    if isinstance(spec, (tuple, list)) and len(spec) <= len(keys):
        return dict(enumerate(spec))
    if isinstance(spec, Mapping):
        positions = dict(enumerate(range(len(keys)))) | {key: n for n, key in enumerate(keys)}
        unknown = [key for key, part in spec.items() if key not in positions and part is not None]
        if not unknown:
            return {positions[key]: part for key, part in spec.items() if key in positions}
    raise BridgeError(
        f"dynamic_shapes gives {spec!r} for {path}. Give a dict with keys among {list(keys)}, or a "
        "tuple in that order; the entry for a tensor is a dict such as {0: 'batch'}"
    )
