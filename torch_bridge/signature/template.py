"""Takes any nest of objects apart into tensors and a hashable template, and puts it together."""

import collections
import functools
import types
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import torch

from torch_bridge.errors import BridgeError, Untraceable
from torch_bridge.ir.expressions import Expression, evaluate
from torch_bridge.ir.graph import SYMBOLIC
from torch_bridge.signature import objects, withheld
from torch_bridge.signature.objects import Identity, Value
from torch_bridge.signature.subclasses import Shell, code_of, has_parts, is_traced, parts_of

# A template is a Value, an Identity, or a tuple that starts with one of these tags.
TENSOR, TUPLE, OBJECT, SEEN, KNOWN, CODE, ARRAY, NUMBER, SUBCLASS = (
    "tensor", "tuple", "object", "seen", "known", "code", "array", "number", "subclass",
)  # fmt: skip
WITHHELD = "withheld"
Template = Any

_CODE = (torch.nn.Module, types.FunctionType, types.MethodType, functools.partial)
_ARRAYS = (torch.Tensor, jax.Array, np.ndarray, jax.ShapeDtypeStruct)


class Flattener:
    """Collects the tensors and mutable objects of what it describes, each one once.

    `known` maps the ids of objects that exist outside the nest to their numbers. `arrays` are the
    types that count as tensors. `formula` gives the expression of a symbolic number.
    """

    __slots__ = (
        "_arrays", "_formula", "_known", "_met", "_seen", "code", "objects", "opaque", "tensors",
        "withheld",
    )  # fmt: skip

    def __init__(
        self, known: Mapping[int, int] | None = None, arrays: Any = _ARRAYS,
        formula: Callable[[Any], Expression] | None = None,
    ) -> None:  # fmt: skip
        self._formula = formula
        self.tensors: list[Any] = []
        self.objects: list[Any] = []
        self.code: list[Any] = []  # Functions and modules, whose state is not ours to copy.
        self.opaque: list[Any] = []  # Objects that are described by their identity alone.
        # Given a list, it leaves out the attributes that `withheld.py` is about, and notes them.
        self.withheld: list[withheld.Attribute] | None = None
        self._known = known
        self._arrays = arrays
        self._seen: dict[int, Template] = {}
        self._met = 0

    def describe(self, value: Any) -> Template:
        """The template of a value."""
        if isinstance(value, self._arrays):
            return self._tensor(value)
        if self._formula and isinstance(value, SYMBOLIC):
            return NUMBER, Identity(self._formula(value))
        if type(value) in objects.SCALARS or objects.is_value(value):
            return Value(value)
        if self._known and id(value) in self._known:
            return KNOWN, self._known[id(value)]
        if isinstance(value, tuple):
            return TUPLE, type(value), tuple([self.describe(item) for item in value])
        if id(value) in self._seen:
            self._met += 1
            return self._seen[id(value)]
        if isinstance(value, _CODE):
            self.code.append(value)
            return CODE, len(self.code) - 1
        if isinstance(value, np.ndarray):
            return ARRAY, Identity(value.copy())
        if isinstance(value, type) or objects.base_of(type(value)) is None:
            self.opaque.append(value)
            return Identity(value)
        return self._object(value)

    def require_transparent(self) -> None:
        """Refuse generators, dict views and the like, whose contents no template can follow."""
        for value in self.opaque:
            if isinstance(value, Iterable) and not isinstance(value, (type, frozenset)):
                raise Untraceable(
                    f"the call takes or makes a {type(value).__name__}, whose contents are out of "
                    "sight. Use a list, a tuple or a dict"
                )

    def _tensor(self, value: Any) -> Template:
        self._met += 1
        if type(value) is not torch.Tensor and isinstance(value, torch.Tensor) and has_parts(value):
            return self._subclass(value)
        # Arrays of JAX are immutable, so it does not matter whether two of them are one.
        template = self._seen.get(id(value)) if isinstance(value, torch.Tensor) else None
        if template is None:
            template = self._seen[id(value)] = TENSOR, len(self.tensors)
            self.tensors.append(value)
        return template

    def _subclass(self, value: torch.Tensor) -> Template:
        """A tensor with parts is an object that holds them. One of the model's is copied."""
        if self._known and id(value) in self._known and is_traced(value):
            return KNOWN, self._known[id(value)]
        if id(value) in self._seen:
            return self._seen[id(value)]
        shell = Shell.of(value)
        if shell.requires_grad and torch.is_grad_enabled():
            raise Untraceable(
                f"the call takes or makes a {shell.kind.__name__} that requires a gradient, which "
                "its parts do not carry"
            )
        if any(isinstance(n, SYMBOLIC) for n in (*shell.shape, *shell.strides, shell.offset)):
            raise Untraceable(f"the size of a {shell.kind.__name__} varies")
        self._seen[id(value)] = SEEN, len(self.objects)
        self.objects.append(value)
        self.code += code_of(shell.kind)
        named = objects.attributes(value).items()
        attributes = tuple([(name, self.describe(member)) for name, member in named])
        return SUBCLASS, shell._replace(requires_grad=False), attributes

    def _object(self, value: Any) -> Template:
        self._seen[id(value)] = SEEN, len(self.objects)
        self.objects.append(value)
        before = self._met
        entries = objects.items(value)
        if isinstance(entries, dict):
            entries = [part for pair in entries.items() for part in pair]
        described = tuple([self.describe(entry) for entry in entries or ()])
        attributes = self._attributes(value, before)
        extra: Any = None
        if isinstance(value, collections.defaultdict):
            extra = value.default_factory
        elif isinstance(value, collections.deque):
            extra = value.maxlen
        return OBJECT, type(value), described, attributes, extra, self._met > before

    def _attributes(self, value: Any, before: int) -> tuple[tuple[str, Template], ...]:
        named, last = objects.attributes(value), {}
        if self.withheld is not None:
            for name in [name for name, member in named.items() if type(member) is list]:
                if withheld.can_withhold((type(value), name), named[name], self._arrays):
                    last[name] = named.pop(name)
        found = [(name, self.describe(member)) for name, member in named.items()]
        for name, member in last.items():
            # A capture gets an object without tensors as it is, and so with no tripwire.
            if self.withheld is not None and self._met > before:
                self.withheld.append((type(value), name))
                found.append((name, (WITHHELD, self.withheld[-1])))
            else:
                found.append((name, self.describe(member)))
        return tuple(found)


class Builder:
    """Puts together what one Flattener described.

    With `originals`, the objects that were described, one that holds no tensor is not copied.
    `point` has the values of symbols. Without it, the numbers that are made of them are None.
    """

    __slots__ = ("_code", "_known", "_originals", "_point", "_tensors", "objects")

    def __init__(
        self,
        tensors: Sequence[Any],
        code: Sequence[Any] = (),
        known: Callable[[int], Any] | None = None,
        originals: Sequence[Any] | None = None,
        point: Mapping[str, Any] | None = None,
    ) -> None:
        self._point = point
        self.objects: list[Any] = []
        self._tensors, self._code, self._known, self._originals = tensors, code, known, originals

    def build(self, template: Template) -> Any:
        """The value that a template describes."""
        if type(template) is not tuple:
            return template.value
        tag, detail = template[:2]
        if tag == TENSOR:
            return self._tensors[detail]
        if tag == TUPLE:
            members = [self.build(item) for item in template[2]]
            in_python = not isinstance(detail.__new__, types.BuiltinFunctionType)
            return tuple.__new__(detail, members) if in_python else detail(members)
        if tag == OBJECT:
            return self._object(*template[1:])
        if tag == SUBCLASS:
            return self._subclass(*template[1:])
        if tag == KNOWN:
            assert self._known is not None
            return self._known(detail)
        if tag == NUMBER:
            expression = detail if type(detail) is str else detail.value
            return None if self._point is None else evaluate(expression, self._point)
        if tag == ARRAY:
            return detail.value.copy()
        if tag == WITHHELD:
            return withheld.tripwire(detail)
        return self.objects[detail] if tag == SEEN else self._code[detail]

    def _subclass(self, shell: Shell, attributes: Any) -> torch.Tensor:
        original = None if self._originals is None else self._originals[len(self.objects)]
        self.objects.append(value := shell.around({}))
        for name, template in attributes:
            objects.set_attribute(value, name, member := self.build(template))
            is_part = type(template) is tuple and template[0] == TENSOR
            if is_part and not isinstance(member, torch.Tensor):
                raise BridgeError(
                    f"a {shell.kind.__name__} can hold only tensors, so only a plain call with "
                    "tensors can take or return one. Pass or return its parts"
                )
            if is_part and original is not None and member.shape != parts_of(original)[name].shape:
                raise Untraceable(f"a {shell.kind.__name__} cannot be cut or padded by its parts")
        return value

    def _object(self, kind: type, entries: Any, attributes: Any, extra: Any, fresh: bool) -> Any:
        base = objects.base_of(kind)
        reuse = self._originals is not None and not fresh
        value = self._originals[len(self.objects)] if reuse else base.__new__(kind)  # type: ignore[index]
        self.objects.append(value)
        members = [self.build(entry) for entry in entries]
        named = [(name, self.build(member)) for name, member in attributes]
        if reuse:
            return value
        if base is collections.defaultdict:
            value.default_factory = extra
        elif base is collections.deque:
            base.__init__(value, (), extra)
        if issubclass(base, dict):
            for key, member in zip(members[::2], members[1::2]):
                base.__setitem__(value, key, member)
        elif members:
            objects.set_items(value, members)
        for name, member in named:
            objects.set_attribute(value, name, member)
        return value


def leaves(template: Template, path: str = "") -> list[tuple[str, Template]]:
    """Every leaf of a template with its path, such as "['mask'].keys", for names and messages."""
    if type(template) is not tuple or template[0] not in (TUPLE, OBJECT):
        return [(path, template)]
    kind, entries = template[1:3]
    if issubclass(kind, dict):
        steps = [(f"[{key!r}]", entry) for key, entry in zip(entries[::2], entries[1::2])]
    else:
        steps = [(f"[{position}]", entry) for position, entry in enumerate(entries)]
    if template[0] == OBJECT:
        steps += [(f".{name}", member) for name, member in template[3]]
    return [leaf for step, child in steps for leaf in leaves(child, path + step)]


def with_numbers(template: Template, replace: Callable[[Any], str | None]) -> Template:
    """A template with a symbol in the place of each int and float that `replace` names."""
    if type(template) is Value and type(template.value) in (int, float):
        name = replace(template.value)
        return template if name is None else (NUMBER, name)
    if type(template) is not tuple or template[0] not in (TUPLE, OBJECT):
        return template
    entries = tuple([with_numbers(entry, replace) for entry in template[2]])
    if template[0] == TUPLE:
        return TUPLE, template[1], entries
    named = tuple([(name, with_numbers(member, replace)) for name, member in template[3]])
    fresh = template[5] or (entries, named) != template[2:4]
    return OBJECT, template[1], entries, named, template[4], fresh


def converted(nest: Any, kind: Any, convert: Callable[[Any], Any]) -> Any:
    """A new nest, with each array of this kind converted: once, in order."""
    flat = Flattener(arrays=kind)
    template = flat.describe(nest)
    distinct = {id(array): array for array in flat.tensors}
    results = {number: convert(array) for number, array in distinct.items()}
    arrays = [results[id(array)] for array in flat.tensors]
    return Builder(arrays, flat.code, originals=flat.objects).build(template)
