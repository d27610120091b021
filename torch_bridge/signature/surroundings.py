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

MAX_OBJECTS = 1_000_000

_FOLLOWED = {"training", *torch_private.TABLES[:3], *torch_private.HOOKS}
_MODULE_BOOKKEEPING = frozenset(vars(torch.nn.Module())) - _FOLLOWED
_STATELESS = (torch.nn.Module, RemovableHandle)  # The latter counts all hooks of the process.
_VIEWS = {type({}.keys()), type({}.values()), type({}.items()), types.MappingProxyType}
# Objects of these packages are tools and not state: streams, locks, loggers, compiled functions.
_TOOLS = {
    "logging", "threading", "queue", "asyncio", "concurrent", "multiprocessing", "weakref",
    "_weakrefset", "typing", "abc", "pathlib", "unittest", "_pytest", "hypothesis", "tqdm", "jax",
    "jaxlib", "torch_bridge", "torchax",
}  # fmt: skip


def memory_of(tensor: torch.Tensor) -> tuple[Any, ...]:
    """Equal for tensors that are the same elements of the same memory."""
    storage = torch_private.storage_id(tensor.untyped_storage())
    place = tensor.storage_offset(), tensor.shape, tensor.stride()
    return storage, place, tensor.dtype, tensor.is_conj(), tensor.is_neg()


class Surroundings:
    """A scan of what some roots can reach.

    `tokens` describe it without naming any mutable object, so that equal state gives equal tokens.
    `tensors` and `objects` are in an order that the tokens determine. `unchanged()` is the quick
    test that a new scan would find the same objects and values.
    """

    def __init__(self, roots: Sequence[Any]) -> None:
        self.roots = roots
        self.tokens: list[tuple[Any, Any]] = []
        self.tensors: list[torch.Tensor] = []
        self.first_alias: list[int] = []  # For each tensor, the first one with the same memory.
        self.objects: list[Any] = []
        self.hidden: list[tuple[Any, Any]] = []
        self.global_names: dict[int, set[str]] = {}  # By the id of a namespace among `objects`.
        self.names: set[str] = set()  # All that the user's functions spell out.
        self._numbers: dict[int, int] = {}
        self._memory: dict[Any, int] = {}
        self._alive: list[Any] = []
        self._dicts: list[dict[Any, Any]] = []
        self._sequences: list[Any] = []
        self._lookups: dict[tuple[int, str], tuple[dict[str, Any], str, Any]] = {}
        self._modules: list[torch.nn.Module] = []
        self._pending = collections.deque(("root", root) for root in roots)
        self._pending.extend(torch_private.GLOBAL_HOOKS.items())
        while self._pending:
            label, value = self._pending.popleft()
            self.tokens.append((label, self._token(value)))
            if len(self.tokens) > MAX_OBJECTS:
                raise Untraceable(
                    f"the model's code reaches over {MAX_OBJECTS:,} Python objects (the last "
                    f"under {label!r}), too many to watch; keep datasets out of its attributes and "
                    "globals"
                )
        self._watched_dicts = DictWatch(self._dicts)
        self._classes = list(map(type, self._modules))
        self._members = gc.get_referents(*self._sequences)
        self._lengths = [len(s) for s in self._sequences if type(s) is list]
        self._lists = [s for s in self._sequences if type(s) is list]
        self._spaces, self._names, self._found = list(zip(*self._lookups.values())) or [(), (), ()]

    def unchanged(self) -> bool:
        """Whether no attribute, entry, closure variable or global was touched since the scan."""
        if not self._watched_dicts.unchanged():
            return False
        members = gc.get_referents(*self._sequences)
        found = map(dict.get, self._spaces, self._names, itertools.repeat(MISSING))
        return (
            len(members) == len(self._members)
            and all(map(operator.is_, members, self._members))
            and list(map(len, self._lists)) == self._lengths
            and list(map(type, self._modules)) == self._classes
            and all(map(operator.is_, found, self._found))
            and (not self.hidden or all(hidden_state(v) == state for v, state in self.hidden))
        )

    def _token(self, value: Any) -> Any:
        if type(value) in objects.SCALARS or objects.is_value(value):
            return Value(value)
        if type(value) is tuple or (isinstance(value, tuple) and len(value) < 1000):
            return self._entries(type(value), value)
        if id(value) in self._numbers:
            return "same as", self._numbers[id(value)]
        self._numbers[id(value)] = len(self.tokens)
        self._alive.append(value)
        if isinstance(value, torch.Tensor):
            return self._tensor(value)
        if isinstance(value, type):
            return self._class(value)
        if isinstance(value, types.FunctionType):
            return self._function(value)
        if type(value) is types.CellType:
            self._watch(value, self._sequences)
            return self._follow("cell", objects.attributes(value).items())
        if parts := _parts_of_callable(value):
            return self._follow(type(value), parts)
        kind = type(value)
        if kind in _VIEWS:
            return self._follow(kind, enumerate(gc.get_referents(value)))
        tool = str(kind.__module__).partition(".")[0] in _TOOLS
        tool |= kind.__module__ == "builtins" and isinstance(value, Iterator)  # State out of sight.
        if isinstance(value, torch.nn.Module) or (objects.base_of(kind) and not tool):
            return self._instance(value)
        require_no_hidden_writes(value)
        if (state := hidden_state(value)) is not None:
            self.hidden.append((value, state))
        return Identity(value), state

    def _follow(self, token: Any, members: Iterable[tuple[Any, Any]]) -> Any:
        before = len(self._pending)
        self._pending.extend(members)
        return token, len(self._pending) - before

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

    def _watch(self, value: Any, how: list[Any]) -> None:
        self.objects.append(value)
        how.append(value)

    def _tensor(self, tensor: torch.Tensor) -> Any:
        number = len(self.tensors)
        self.tensors.append(tensor)
        try:
            require_plain(tensor)
        except Untraceable:  # It matters only if the model uses it, and capture then says so.
            self.first_alias.append(number)
            return Identity(tensor), type(tensor)
        first = self._memory.setdefault(memory_of(tensor), number) if tensor.numel() else number
        self.first_alias.append(first)
        layout = tuple(tensor.shape), tensor.stride(), tensor.storage_offset() > 0
        self.objects.append(tensor)
        self._dicts.append(vars(tensor))
        token = tensor.dtype, *layout, tensor.requires_grad, tensor.device, first
        return self._follow(token, objects.public_attributes(tensor).items())

    def _instance(self, value: Any) -> Any:
        kind = type(value)
        self.objects.append(value)
        if (members := objects.instance_dict(value)) is not None:
            self._dicts.append(members)
        if objects.slots_of(kind):
            self._sequences.append(value)
        named = objects.attributes(value)
        if isinstance(value, torch.nn.Module):
            self._modules.append(value)
            named = {name: named[name] for name in named if name not in _MODULE_BOOKKEEPING}
        if kind.__module__ not in ("builtins", "collections"):
            named["__class__"] = kind
        token = self._follow(kind, named.items())
        entries = objects.items(value)
        if entries is None:
            return token
        (self._dicts if isinstance(entries, dict) else self._sequences).append(value)
        return token, self._entries(kind, entries)

    def _class(self, kind: type) -> Any:
        if kind.__module__ == "builtins" or kind in _STATELESS:
            return Identity(kind)
        self.objects.append(kind)
        self._dicts.append(gc.get_referents(vars(kind))[0])
        library = is_library(kind.__module__)
        members = [
            (name, member)
            for name, member in vars(kind).items()
            if (not name.startswith("__") or isinstance(member, types.FunctionType))
            and (not library or name == "forward" or _is_data(member))
            and name != "__init__"
        ]
        return self._follow(Identity(kind), [*members, ("__bases__", kind.__bases__)])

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
            return self._follow(Identity(code), members)
        self._sequences.append(function)  # A notebook's autoreload gives it other code.
        self.names.update(names)
        members += [("defaults", function.__defaults__), ("defaults", function.__kwdefaults__)]
        members.append((function.__name__, vars(function)))
        variables, imports, keys = mentions(code)
        members.extend(self._in_module(function.__globals__, variables, names))
        for name in imports:
            if (module := self._look_up(sys.modules, name)) is not MISSING and not is_library(name):
                members.extend(self._in_module(vars(module), names, names))
        environment: Any = os.environ
        for key in keys:
            members.append((key, self._look_up(environment._data, environment.encodekey(key))))
        return self._follow(Identity(code), members)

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
            if own_module and depth < 3:
                yield from self._in_module(vars(member), attributes, attributes, depth + 1)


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
