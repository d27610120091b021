"""Everything that a model's code can reach: attributes, hooks, closures, globals and tensors."""

import collections
import functools
import gc
import itertools
import operator
import os
import sys
import types
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jax
import torch
from torch.utils.hooks import RemovableHandle

from torch_bridge.compat import torch_private
from torch_bridge.errors import Untraceable
from torch_bridge.signature import objects
from torch_bridge.signature.arguments import require_plain
from torch_bridge.signature.code import OWN, is_library, is_library_file, mentions, names_in
from torch_bridge.signature.dict_watch import DictWatch
from torch_bridge.signature.hidden import hidden_state, require_no_hidden_writes
from torch_bridge.signature.objects import MISSING, Identity, Value
from torch_bridge.signature.size import is_large
from torch_bridge.signature.subclasses import Shell, code_of, has_parts

MAX_OBJECTS = 1_000_000

_FOLLOWED = {"training", *torch_private.TABLES[:3], *torch_private.HOOKS}
_MODULE_BOOKKEEPING = {*vars(torch.nn.Module()), torch_private.COMPILED_CALL} - _FOLLOWED
_UNREAD = b"unread"
_STATELESS = (torch.nn.Module, RemovableHandle)  # The latter counts all hooks of the process.
_VIEWS = {type({}.keys()), type({}.values()), type({}.items()), types.MappingProxyType}


def storage_of(tensor: torch.Tensor) -> int:
    """Equal for tensors that may share memory."""
    return torch_private.storage_address(tensor)


def memory_of(tensor: torch.Tensor) -> tuple[Any, ...]:
    """Equal for tensors that are the same elements of the same memory."""
    place = tensor.storage_offset(), tensor.shape, tensor.stride()
    return storage_of(tensor), place, tensor.dtype, tensor.is_conj(), tensor.is_neg()


class Surroundings:
    """A scan of what some roots can reach.

    `tokens` describe it without naming any mutable object, so that equal state gives equal tokens.
    `tensors` and `objects` are in an order that the tokens determine. `unchanged()` is the quick
    test that a new scan would find the same objects and values.

    With `needed`, large objects are read only under those names. They come last and in that order,
    so that one more name changes no number.
    """

    def __init__(self, roots: Sequence[Any], needed: Sequence[str] | None = None) -> None:
        self.roots = roots
        self.tokens: list[tuple[Any, Any]] = []
        self.tensors: list[torch.Tensor] = []
        self.first_alias: list[int] = []  # For each tensor, the first one with the same memory.
        self.objects: list[Any] = []
        self.hidden: list[tuple[Any, Any]] = []
        self.numbers: dict[
            int, Any
        ] = {}  # By the place of its token, the owner of such an attribute.
        self.global_names: dict[int, set[str]] = {}  # By the id of a namespace among `objects`.
        self.names: set[str] = set()  # All that the user's functions spell out.
        self.reached: list[Any] = []
        self.by_name: dict[str | None, list[Any]] = {}  # Those, by the last name on the way there.
        self.unread: dict[str, list[tuple[Any, Any]]] = {}  # The large objects, with their owners.
        self._needed = None if needed is None else set[str]()
        self._numbers: dict[int, int] = {}
        self._sizes: dict[int, tuple[Any, bool]] = {}
        self._memory: dict[Any, int] = {}
        # Members are noted before they are read, so that no write of another thread falls between.
        self._dicts = DictWatch()
        self._sequences: list[Any] = []
        self._members: list[Any] = []
        self._lists: list[list[Any]] = []
        self._lengths: list[int] = []
        self._lookups: dict[tuple[int, str], tuple[dict[str, Any], str, Any]] = {}
        self._modules: list[torch.nn.Module] = []
        self._classes: list[type] = []
        self._shells: list[tuple[torch.Tensor, Any, Shell]] = []
        self._pending: collections.deque[tuple[Any, ...]] = collections.deque()
        self._name: str | None = None
        self._follow(
            None, [*(("root", root) for root in roots), *torch_private.GLOBAL_HOOKS.items()]
        )
        self._read_pending()
        for name in needed or ():
            self._need(name)
            self._read_pending()
        self._spaces, self._names, self._found = list(zip(*self._lookups.values())) or [(), (), ()]

    def _read_pending(self) -> None:
        while self._pending:
            label, value, self._name, *owner = self._pending.popleft()
            self.tokens.append((label, self._token(value)))
            if owner and type(value) in (int, float):
                self.numbers[len(self.tokens) - 1] = owner[0]
            if len(self.tokens) > MAX_OBJECTS:
                raise Untraceable(
                    f"the call reads over {MAX_OBJECTS:,} Python objects (the last under "
                    f"{self._name or label!r}), too many to watch; pass what it needs as arguments"
                )

    def _need(self, name: str) -> None:
        if self._needed is not None:
            self._needed.add(name)
            self._pending.extend((name, value, name) for _, value in self.unread.pop(name, ()))

    def unchanged(self) -> bool:
        """Whether no attribute, entry, closure variable or global was touched since the scan."""
        if not self._dicts.unchanged():
            return False
        members = gc.get_referents(*self._sequences)
        found = map(dict.get, self._spaces, self._names, itertools.repeat(MISSING))
        return (
            len(members) == len(self._members)
            and all(map(operator.is_, members, self._members))
            and list(map(len, self._lists)) == self._lengths
            and list(map(type, self._modules)) == self._classes
            and all(map(operator.is_, found, self._found))
            and (not self._shells or all(itertools.starmap(_is_as_before, self._shells)))
            and (not self.hidden or all(hidden_state(v) == state for v, state in self.hidden))
        )

    def names_of(self, value: Any) -> list[str | None]:
        """The names that lead to an object. None stands for a way without a name."""
        return [name for name, found in self.by_name.items() if any(v is value for v in found)]

    def _token(self, value: Any) -> Any:
        if type(value) in objects.SCALARS or objects.is_value(value):
            return Value(value)
        if type(value) is tuple or (isinstance(value, tuple) and len(value) < 1000):
            return self._entries(type(value), value)
        self.by_name.setdefault(self._name, []).append(value)
        if id(value) in self._numbers:
            return "same as", self._numbers[id(value)]
        self._numbers[id(value)] = len(self.tokens)
        self.reached.append(value)
        if isinstance(value, torch.Tensor):
            return self._tensor(value)
        if isinstance(value, type):
            return self._class(value)
        if isinstance(value, types.FunctionType):
            return self._function(value)
        if type(value) is types.CellType:
            self.objects.append(value)
            self._watch_members(value)
            return self._follow("cell", objects.attributes(value).items())
        if parts := _parts_of_callable(value):
            return self._follow(type(value), parts)
        kind = type(value)
        if kind in _VIEWS:
            return self._follow(kind, enumerate(gc.get_referents(value)))
        if kind is operator.attrgetter:  # It reads attributes with no line of code.
            for name in ".".join(value.__reduce__()[1]).split("."):
                self._need(name)
        tool = objects.is_tool(kind)
        tool |= kind.__module__ == "builtins" and isinstance(value, Iterator)  # State out of sight.
        if isinstance(value, torch.nn.Module) or (objects.base_of(kind) and not tool):
            return self._instance(value)
        require_no_hidden_writes(value)
        if (state := hidden_state(value)) is not None:
            self.hidden.append((value, state))
        return Identity(value), state

    def _follow(self, token: Any, members: Iterable[tuple[Any, Any]]) -> Any:
        before = len(self._pending)
        self._pending.extend((label, member, self._name) for label, member in members)
        return token, len(self._pending) - before

    def _follow_names(self, token: Any, owner: Any, members: Iterable[tuple[str, Any]]) -> Any:
        """`_follow` for attributes and variables, which code cannot read without naming them."""
        before = len(self._pending)
        is_scripted = str(type(owner).__module__).startswith("torch.jit")  # C++ names nothing.
        needed = None if is_scripted else self._needed
        owners = () if isinstance(owner, (type, types.FunctionType)) else (owner,)
        for name, member in members:
            waits = needed is not None and name not in needed and name not in _FOLLOWED
            if waits and type(name) is str and self._is_large(member):
                self.unread.setdefault(name, []).append((owner, member))
                member = _UNREAD
            self._pending.append((name, member, name, *owners))
        return token, len(self._pending) - before

    def _is_large(self, value: Any) -> bool:
        """Each layer of a model may hold the same configuration."""
        if type(value) in objects.SCALARS:
            return False
        if id(value) not in self._sizes:
            self._sizes[id(value)] = value, is_large(value)
        return self._sizes[id(value)][1]

    def _entries(self, kind: type, entries: Any) -> Any:
        """Containers of plain values, such as a vocabulary, take one token at any length."""
        if isinstance(entries, dict):
            if not all(map(objects.is_value, entries)):
                return self._follow(kind, (("key or entry", pair) for pair in entries.items()))
            values, labelled = entries.values(), entries.items()
        else:
            values, labelled = entries, enumerate(entries)  # type: ignore[assignment]
        if len(values) > 64 and set(map(type, values)) <= {int, str, bool, float, type(None)}:
            return kind, len(values), hash(repr(entries))
        return self._follow(kind, labelled)

    def _watch_members(self, value: Any) -> None:
        self._sequences.append(value)
        self._members += gc.get_referents(value)
        if type(value) is list:
            self._lists.append(value)
            self._lengths.append(len(value))

    def _tensor(self, tensor: torch.Tensor) -> Any:
        number = len(self.tensors)
        self.tensors.append(tensor)
        if has_parts(tensor):
            self.first_alias.append(number)
            return self._subclass(tensor)
        try:
            require_plain(tensor)
        except Untraceable:  # It matters only if the model uses it, and capture then says so.
            self.first_alias.append(number)
            return Identity(tensor), type(tensor)
        first = self._memory.setdefault(memory_of(tensor), number) if tensor.numel() else number
        self.first_alias.append(first)
        layout = tuple(tensor.shape), tensor.stride(), tensor.storage_offset() > 0
        self.objects.append(tensor)
        self._dicts.add(vars(tensor))
        token = tensor.dtype, *layout, tensor.requires_grad, tensor.device, first
        return self._follow_names(token, tensor, objects.public_attributes(tensor).items())

    def _subclass(self, tensor: Any) -> Any:
        """Its code may read any of its attributes, be they private."""
        self.objects.append(tensor)
        self._dicts.add(vars(tensor))
        if objects.slots_of(type(tensor)):
            self._watch_members(tensor)
        self._shells.append((tensor, vars(tensor), shell := Shell.of(tensor)))
        code = [("__class__", member) for member in code_of(shell.kind)]
        return self._follow(shell, [*objects.attributes(tensor).items(), *code])

    def _instance(self, value: Any) -> Any:
        kind = type(value)
        self.objects.append(value)
        if (members := objects.instance_dict(value)) is not None:
            self._dicts.add(members)
        if objects.slots_of(kind):
            self._watch_members(value)
        named = objects.attributes(value)
        if isinstance(value, torch.nn.Module):
            self._modules.append(value)
            self._classes.append(kind)
            named = {name: named[name] for name in named if name not in _MODULE_BOOKKEEPING}
        if kind.__module__ not in ("builtins", "collections"):
            named["__class__"] = kind
        token = self._follow_names(kind, value, named.items())
        if objects.length(value) is None:
            return token
        (self._dicts.add if isinstance(value, dict) else self._watch_members)(value)
        return token, self._entries(kind, objects.items(value))

    def _class(self, kind: type) -> Any:
        if kind.__module__ == "builtins" or kind in _STATELESS:
            return Identity(kind)
        self.objects.append(kind)
        self._dicts.add(gc.get_referents(vars(kind))[0])
        library = is_library(kind.__module__)
        members = [
            (name, member)
            for name, member in list(vars(kind).items())
            if (not name.startswith("__") or isinstance(member, types.FunctionType))
            and (not library or name == "forward" or _is_data(member))
            and name != "__init__"
        ]
        return self._follow_names(Identity(kind), kind, [*members, ("__bases__", kind.__bases__)])

    def _function(self, function: types.FunctionType) -> Any:
        code = function.__code__
        library = is_library_file(code.co_filename)
        if code.co_filename.startswith(OWN) and not function.__closure__:
            return Identity(code)
        if code.co_filename == torch.library.__file__:  # Its wrappers set flags on first use.
            return Identity(function)
        members: list[tuple[Any, Any]] = list(zip(code.co_freevars, function.__closure__ or ()))
        names = names_in(code)
        if "F" in names or "functional" in names:
            members.extend(self._in_library(vars(torch.nn.functional), names))
        if library:
            members.extend(self._in_library(function.__globals__, names))
            return self._follow_names(Identity(code), function, members)
        attributes = vars(function)  # Made on first use, and then one of its members.
        self._watch_members(function)  # A notebook's autoreload gives it other code.
        self.names.update(names)
        self._name = None  # A function has its defaults without naming them.
        defaults = [("defaults", function.__defaults__), ("defaults", function.__kwdefaults__)]
        token = self._follow(Identity(code), [*defaults, (function.__name__, attributes)])
        variables, imports, keys = mentions(code)
        members.extend(self._in_module(function.__globals__, variables, names))
        for name in imports:
            if (module := self._look_up(sys.modules, name)) is not MISSING and not is_library(name):
                members.extend(self._in_module(vars(module), names, names))
        environment: Any = os.environ
        for key in keys:
            members.append((key, self._look_up(environment._data, environment.encodekey(key))))
        return self._follow_names(token, function, members)

    def _look_up(self, space: dict[Any, Any], name: Any) -> Any:
        member = space.get(name, MISSING)
        self._lookups[id(space), name] = space, name, member
        return member

    def _in_library(self, space: dict[str, Any], names: Sequence[str]) -> Iterator[tuple[str, Any]]:
        """The settings that installed code names, and the functions, which users may patch."""
        for name in names:
            member = space.get(name)
            if _is_data(member):
                yield name, self._look_up(space, name)
            elif isinstance(member, (types.FunctionType, types.BuiltinFunctionType)):
                self._look_up(space, name)
                code = getattr(member, "__code__", None)
                if code is None or is_library_file(code.co_filename):
                    self.tokens.append((name, Identity(member)))
                else:
                    yield name, member

    def _in_module(
        self, space: dict[str, Any], names: Sequence[str], attributes: Sequence[str], depth: int = 0
    ) -> Iterator[tuple[str, Any]]:
        """The globals that the user's code may read, such as `SCALE` and `settings.SCALE`."""
        if id(space) not in self.global_names:
            self.objects.append(space)
        self.global_names.setdefault(id(space), set()).update(names)
        for name in filter(space.__contains__, names):
            member = self._look_up(space, name)
            yield name, member
            own_module = isinstance(member, types.ModuleType) and not is_library(member.__name__)
            if own_module and depth < 3 and not isinstance(member, torch_private.Namespace):
                yield from self._in_module(vars(member), attributes, attributes, depth + 1)


def _is_as_before(tensor: torch.Tensor, members: Any, shell: Shell) -> bool:
    """`Module.to` swaps the whole `__dict__` of a subclass, and so changes no entry of it."""
    return vars(tensor) is members and Shell.of(tensor) == shell


def _is_data(value: Any) -> bool:
    return isinstance(value, (bool, int, float, torch.Tensor))


def _parts_of_callable(value: Any) -> list[tuple[str, Any]]:
    if isinstance(value, types.MethodType):
        return [("method", value.__func__), ("self", value.__self__)]
    if isinstance(value, functools.partial):
        return [("function", value.func), ("args", value.args), ("keywords", value.keywords)]
    if isinstance(value, (staticmethod, classmethod)):
        return [("method", value.__func__)]
    if isinstance(value, (jax.custom_vjp, jax.custom_jvp)):
        return [(name, getattr(value, name, None)) for name in ("fun", "fwd", "bwd", "jvp")]
    if isinstance(value, functools._lru_cache_wrapper):
        return [("function", value.__wrapped__)]
    if type(value) is weakref.ref:
        return [("referent", value())]
    if isinstance(value, property):
        return [("getter", value.fget)]
    if isinstance(value, functools.cached_property):
        return [("getter", value.func)]
    if isinstance(value, types.BuiltinMethodType):
        owner = value.__self__
        if owner is not None and not isinstance(owner, (types.ModuleType, type)):
            return [("method", value.__name__), ("self", owner)]
    return []
