"""Everything that a model's code can reach: attributes, hooks, closures, globals and tensors."""

import collections
import contextvars
import dis
import functools
import gc
import itertools
import operator
import os
import random
import site
import sys
import sysconfig
import types
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
import torch
from torch.nn.modules import module as torch_module

from torch_bridge.errors import Untraceable
from torch_bridge.signature import objects
from torch_bridge.signature.arguments import require_plain
from torch_bridge.signature.dict_watch import DictWatch
from torch_bridge.signature.objects import MISSING, Identity, Value

MAX_OBJECTS = 1_000_000

_OWN = os.path.dirname(os.path.dirname(__file__))
_INSTALLED = (*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib"))
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_MODULE_BOOKKEEPING = frozenset(vars(torch.nn.Module())) - {
    "training", "_parameters", "_buffers", "_modules", *_HOOKS,
}  # fmt: skip
# Objects of these packages are tools and not state: streams, locks, loggers, compiled functions.
_TOOLS = {
    "logging", "threading", "queue", "asyncio", "concurrent", "multiprocessing", "weakref",
    "_weakrefset", "typing", "abc", "pathlib", "unittest", "_pytest", "hypothesis", "tqdm", "jax",
    "jaxlib", "torch_bridge", "torchax",
}  # fmt: skip


@functools.lru_cache(maxsize=4096)
def is_library_file(path: str) -> bool:
    """Whether the code is installed rather than the user's own."""
    return path.startswith((*_INSTALLED, _OWN, "<frozen")) or "site-packages" in path


def _is_library(module_name: Any) -> bool:
    path = getattr(sys.modules.get(module_name), "__file__", None)
    return module_name in sys.builtin_module_names or is_library_file(path or "")


@functools.lru_cache(maxsize=4096)
def _names_in(code: types.CodeType) -> tuple[str, ...]:
    nested = (_names_in(inner) for inner in code.co_consts if isinstance(inner, types.CodeType))
    return tuple(dict.fromkeys(itertools.chain(code.co_names, *nested)))


@functools.lru_cache(maxsize=4096)
def _globals_in(code: types.CodeType) -> tuple[str, ...]:
    """Without the names of attributes: `output.loss` does not read a script's variable `loss`."""
    steps = dis.get_instructions(code)
    own = (step.argval for step in steps if "GLOBAL" in step.opname or "_NAME" in step.opname)
    nested = (_globals_in(inner) for inner in code.co_consts if isinstance(inner, types.CodeType))
    return tuple(dict.fromkeys(itertools.chain(own, *nested)))


def hidden_state(value: Any) -> Any:
    """The state of an object that keeps it out of sight, or None if we cannot tell."""
    if isinstance(value, np.ndarray):
        return value.shape, value.dtype.str, hash(value.tobytes())
    if isinstance(value, random.Random):
        return None if isinstance(value, random.SystemRandom) else hash(value.getstate())
    if isinstance(value, np.random.Generator):
        return repr(value.bit_generator.state)
    if isinstance(value, np.random.RandomState):
        _, keys, *position = value.get_state()
        return hash(keys.tobytes()), *position  # type: ignore[attr-defined]
    if isinstance(value, (bytearray, itertools.count)):
        return repr(value)
    if isinstance(value, contextvars.ContextVar):
        current = value.get(None)
        return Value(current) if objects.is_value(current) else Identity(current)
    if isinstance(value, types.GeneratorType) and value.gi_frame is not None:
        frame = value.gi_frame
        return frame.f_lasti, *map(id, frame.f_locals.values())
    return operator.length_hint(value, -1) if isinstance(value, Iterator) else None


def memory_of(tensor: torch.Tensor) -> tuple[Any, ...]:
    """Equal for tensors that are the same elements of the same memory."""
    storage = tensor.untyped_storage()._cdata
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
        self._numbers: dict[int, int] = {}
        self._memory: dict[Any, int] = {}
        self._alive: list[Any] = []
        self._dicts: list[dict[Any, Any]] = []
        self._sequences: list[Any] = []
        self._lookups: dict[tuple[int, str], tuple[dict[str, Any], str, Any]] = {}
        self._pending = collections.deque(("root", root) for root in roots)
        self._pending.extend((name, getattr(torch_module, f"_global{name}")) for name in _HOOKS)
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
        tool = str(kind.__module__).partition(".")[0] in _TOOLS
        tool |= kind.__module__ == "builtins" and isinstance(value, Iterator)  # State out of sight.
        if isinstance(value, torch.nn.Module) or (objects.base_of(kind) and not tool):
            return self._instance(value)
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
        return tensor.dtype, *layout, tensor.requires_grad, tensor.device, first

    def _instance(self, value: Any) -> Any:
        kind = type(value)
        self.objects.append(value)
        if (members := objects.instance_dict(value)) is not None:
            self._dicts.append(members)
        if objects.slots_of(kind):
            self._sequences.append(value)
        named = objects.attributes(value)
        if isinstance(value, torch.nn.Module):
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
        if kind.__module__ == "builtins" or kind is torch.nn.Module:
            return Identity(kind)
        self.objects.append(kind)
        self._dicts.append(gc.get_referents(vars(kind))[0])
        library = _is_library(kind.__module__)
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
        if code.co_filename.startswith(_OWN) and not function.__closure__:
            return Identity(code)
        if code.co_filename == torch.library.__file__:  # Its wrappers set flags on first use.
            return Identity(function)
        members: list[tuple[Any, Any]] = list(zip(code.co_freevars, function.__closure__ or ()))
        if not library:
            members += [("defaults", function.__defaults__), ("defaults", function.__kwdefaults__)]
            members.append((function.__name__, vars(function)))
        names = _names_in(code)
        direct = names if library else _globals_in(code)
        members.extend(self._look_up(function.__globals__, direct, names, library))
        return self._follow(Identity(code), members)

    def _look_up(
        self,
        space: dict[str, Any],
        names: Sequence[str],
        attributes: Sequence[str],
        library: bool,
        depth: int = 0,
    ) -> Iterator[tuple[str, Any]]:
        """The globals that code may read, such as `SCALE` and `settings.SCALE`."""
        if not library:
            if id(space) not in self.global_names:
                self.objects.append(space)
            self.global_names.setdefault(id(space), set()).update(names)
        for name in names:
            member = space.get(name, MISSING)
            if member is MISSING or (library and not _is_data(member)):
                continue
            self._lookups[id(space), name] = space, name, member
            yield name, member
            own_module = isinstance(member, types.ModuleType) and not _is_library(member.__name__)
            if own_module and depth < 3:
                yield from self._look_up(vars(member), attributes, attributes, False, depth + 1)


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
    if isinstance(value, property):
        return [("getter", value.fget)]
    if isinstance(value, functools.cached_property):
        return [("getter", value.func)]
    if isinstance(value, types.BuiltinMethodType):
        owner = value.__self__
        if owner is not None and not isinstance(owner, (types.ModuleType, type)):
            return [("method", value.__name__), ("self", owner)]
    return []
