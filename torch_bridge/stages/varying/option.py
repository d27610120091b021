"""The `buckets=` option: which axes of which arguments vary, and the sizes that they may take."""

import inspect
import re
from collections.abc import Container, Mapping
from typing import Any, NamedTuple

import torch

from torch_bridge.compat import torch_private
from torch_bridge.errors import BridgeError
from torch_bridge.ir.sizes import bucket
from torch_bridge.signature.arguments import Arguments
from torch_bridge.signature.objects import member_at
from torch_bridge.signature.template import TENSOR
from torch_bridge.stages.varying.symbols import Place, Varying
from torch_bridge.state.placement import Placement

BATCH, SEQUENCE, TARGET = "batch", "sequence", "decoder_sequence"
SHORTEST = 16
_TEXT = ("input_ids", "inputs_embeds", "attention_mask", "token_type_ids", "position_ids")
_CACHES = ("cache", "past_key_values", "cache_params")
_BASIC = frozenset(dir(torch.nn.Module))
_EXAMPLE = (
    "{'x': {0: 'batch', 1: 'sequence'}, 'mask': {0: 'batch', 1: 'sequence'}, 'batch': [1, 8]}"
)


class Name(NamedTuple):
    """What a tensor among the arguments is called."""

    path: str
    keys: tuple[str, ...]  # By which `buckets=` may name it.
    is_argument: bool  # Whether it is a whole argument of one of the model's methods.


def _positional(function: Any) -> list[str]:
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return []
    return [one.name for one in parameters if one.kind <= one.POSITIONAL_OR_KEYWORD]


def named_tensors(model: torch.nn.Module, method: Any, arguments: Arguments) -> dict[int, Name]:
    """By number. In a dict, a tensor has its key. A loss function's first has forward's too."""
    is_method = isinstance(method, str)
    if is_method:
        own = _positional(member_at(model, method.replace(torch_private.CALL, "forward")))
    else:
        own = _positional(method)[1:]
    others = [] if is_method else _positional(model.forward)
    is_own = is_method and "." not in method
    names: dict[int, Name] = {}
    for at, path, leaf in arguments.leaves():
        if type(leaf) is tuple and leaf[0] == TENSOR:
            name = at if isinstance(at, str) else own[at] if at < len(own) else f"argument {at}"
            keys = re.findall(r"(\w+)(?:'\])?$", path) if path else [name]
            keys += others[:1] if leaf[1] == 0 else []
            known = names.get(leaf[1], Name(name + path, (), is_own and not path))
            names[leaf[1]] = known._replace(keys=(*known.keys, *keys))
    return names


def divisible(size: int, placement: Placement) -> int:
    """The next size of a batch that divides among a mesh's devices."""
    return size + -size % placement.batch_shards


def _takes_any(model: torch.nn.Module, names: Container[str]) -> bool:
    """Whether forward, or another method that could be compiled, may take one of the names."""
    members = inspect.getmembers_static(model, inspect.isroutine)
    own = [getattr(method, "__func__", method) for name, method in members if name not in _BASIC]
    functions: list[Any] = [model.forward, *filter(inspect.isfunction, own)]
    parameters = (p for method in functions for p in inspect.signature(method).parameters.values())
    return any(p.name in names or p.kind is p.VAR_KEYWORD for p in parameters)


def _sizes(value: Any, where: str) -> tuple[int, ...]:
    if not isinstance(value, (list, tuple, range, set)) or not value:
        raise BridgeError(f"{where} has to be a list of sizes, as in buckets={_EXAMPLE}")
    if not all(type(size) is int and size > 0 for size in value):
        raise BridgeError(f"the sizes in {where} have to be positive integers, not {value}")
    return tuple(sorted(set(value)))


class Buckets:
    """`arguments` maps names to `{axis: label}`. Axes with one label are padded to one size."""

    def __init__(self, option: Any, model: torch.nn.Module, placement: Placement) -> None:
        self.arguments: dict[str, dict[int, str]] = {}
        self._sizes: dict[str, tuple[int, ...]] = {}
        self._placement, config = placement, getattr(model, "config", None)
        if option is None or option is False:
            return
        if not isinstance(option, Mapping) and not (isinstance(option, str) and option == "auto"):
            raise BridgeError(
                f'buckets takes False, "auto" or a mapping like {_EXAMPLE}, not {option!r}'
            )
        for name, entry in option.items() if isinstance(option, Mapping) else ():
            if not isinstance(name, str):
                raise BridgeError(
                    f"the keys of buckets name arguments and axes, as in {_EXAMPLE}, not {name!r}"
                )
            if isinstance(entry, Mapping):
                self.arguments[name] = {a: self._label(name, a, v) for a, v in entry.items()}
            else:
                self._sizes[name] = _sizes(entry, f"buckets[{name!r}]")
        self.is_auto = not self.arguments
        if self.is_auto:
            self.arguments = {name: {0: BATCH, 1: SEQUENCE} for name in (*_TEXT, "labels")}
            if getattr(config, "is_encoder_decoder", False):
                for name in (*(f"decoder_{name}" for name in _TEXT), "labels"):
                    self.arguments[name] = {0: BATCH, 1: TARGET}
        labels = {label for axes in self.arguments.values() for label in axes.values()}
        if unused := [name for name in self._sizes if name not in labels]:
            raise BridgeError(
                f"buckets gives sizes for {unused[0]!r}, which is not the name of an axis. Name "
                f"the axes of each argument, as in buckets={_EXAMPLE}"
            )
        positions = getattr(config, "max_position_embeddings", None)
        self._positions = positions if isinstance(positions, int) else 0
        if not _takes_any(model, self.arguments):
            raise self._no_such_argument(model)

    def _no_such_argument(self, model: torch.nn.Module) -> BridgeError:
        if self.is_auto:
            return BridgeError(
                f"{type(model).__name__}.forward has no input_ids, so buckets cannot tell what to "
                "pad. Name the axes, as in buckets={'x': {0: 'batch', 1: 'sequence'}}"
            )
        return BridgeError(
            f"buckets names {list(self.arguments)}, but {type(model).__name__}.forward has "
            f"no such argument. It takes {list(inspect.signature(model.forward).parameters)}"
        )

    def labelled(self, arguments: Arguments, names: Mapping[int, Name]) -> dict[Place, str]:
        """The axes that it names, and those of the same place and size in the other arguments."""
        if not self.arguments:
            return {}
        if self.is_auto and any(arguments.kwargs.get(name) is not None for name in _CACHES):
            return {}  # Its mask is as long as all the tokens so far.
        found: dict[Place, str] = {}
        sizes: dict[str, int] = {}
        others = []
        for number, name in names.items():
            shape = arguments.specs[number][0]
            key = next((key for key in name.keys if key in self.arguments), None)
            others += [number] if key is None else []
            for axis, label in self.arguments[key].items() if key else ():
                exists = -len(shape) <= axis < len(shape)
                if exists and sizes.setdefault(label, shape[axis]) == shape[axis]:
                    found[number, axis % len(shape)] = label
                elif self.is_auto or not name.is_argument:
                    continue
                elif not exists:
                    raise BridgeError(
                        f"buckets names axis {axis} of {key}, whose shape is {[*shape]}"
                    )
                elif shape[axis] != 1:
                    raise BridgeError(
                        f"axis {axis} of {key} has the size {shape[axis]}, but another axis that "
                        f"buckets calls {label!r} has {sizes[label]}. Give them different names"
                    )
        alike = {(axis, sizes[label]): label for (_, axis), label in found.items()}
        for number in others:
            for axis, size in enumerate(arguments.specs[number][0]):
                if size > 1 and (axis, size) in alike:
                    found[number, axis] = alike[axis, size]
        return found

    def declare(self, varying: Varying, arguments: Arguments, names: Any) -> set[Place]:
        """Add those of `labelled` whose buckets hold more than one size, and return all."""
        found = self.labelled(arguments, names)
        for (number, axis), label in found.items():
            size = arguments.specs[number][0][axis]
            top = self.size(label, size)
            if size and (size < top or (size > 1 and self.size(label, size - 1) == top)):
                varying.add_axis((number, axis), label, size, top)
        return set(found)

    def _label(self, name: str, axis: Any, value: Any) -> str:
        if type(axis) is not int:
            raise BridgeError(f"the keys of buckets[{name!r}] are axis numbers, not {axis!r}")
        if isinstance(value, str):
            return value
        sizes = _sizes(value, f"buckets[{name!r}][{axis}]")
        label = f"axis {axis} with sizes {list(sizes)}"
        self._sizes[label] = sizes
        return label

    def size(self, label: str, size: int) -> int:
        """What an axis is padded to. One that is longer than all its buckets stays as it is."""
        if label in self._sizes:
            return next((known for known in self._sizes[label] if known >= size), size)
        if label == BATCH:
            return divisible(bucket(size), self._placement)
        padded = bucket(size, SHORTEST)
        return min(padded, self._positions) if size <= self._positions else padded

    def sizes_up_to(self, label: str, size: int) -> list[int]:
        """The buckets for all sizes from 1 to `size`."""
        sizes = [self.size(label, 1)]
        while sizes[-1] < size and sizes[-1] < max(self._sizes.get(label, [size])):
            sizes.append(self.size(label, sizes[-1] + 1))
        return sorted({*sizes, self.size(label, size)})
