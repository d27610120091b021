"""What an operator's schema says about a call: its arguments, and what it writes."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from torch_bridge.compat import torch_private

_RENAMED = {"normal_": "normal_functional", "resize_": "resize", "__iand__": "__and__"}
_RENAMED |= {f"__i{name}__": f"__{name}__" for name in ("or", "xor", "lshift", "rshift")}


def overloads(operator: Any) -> Iterator[Any]:
    """The overloads that a name, a packet or an overload stands for.

    Names are "add.Tensor", "relu" (every functional overload) or "prims::iota". A name that this
    torch release lacks stands for nothing, so that it cannot break the import.
    """
    if isinstance(operator, str):
        namespace, _, name = operator.rpartition("::")
        root = getattr(torch.ops, namespace or "aten")
        operator = functools.reduce(lambda at, part: getattr(at, part, None), name.split("."), root)
    if hasattr(operator, "overloads"):
        found = (getattr(operator, name) for name in operator.overloads())
        yield from (overload for overload in found if not torch_private.schema(overload).is_mutable)
    elif operator is not None:
        yield operator


def name_of(operator: Any) -> str:
    """How messages name an overload, or an operator of our own."""
    return str(operator) if isinstance(operator, torch_private.Overload) else operator.__name__


def map_tensors(function: Callable[[Any], Any], value: Any) -> Any:
    """Apply a function to the tensors in nested lists, tuples and dicts."""
    if isinstance(value, torch.Tensor):
        return function(value)
    kind = type(value)
    if kind is tuple or kind is list:
        return kind([map_tensors(function, item) for item in value])
    if kind is dict:
        return {name: map_tensors(function, item) for name, item in value.items()}
    return value


def tensors_in(value: Any) -> list[torch.Tensor]:
    """The tensors in nested lists, tuples and dicts, in order."""
    found: list[torch.Tensor] = []
    map_tensors(found.append, value)
    return found


@dataclasses.dataclass(frozen=True)
class Schema:
    """The parts of a schema that capture asks for, read once."""

    positional: tuple[tuple[str, Any], ...]  # Names and defaults.
    keywords: tuple[tuple[str, Any], ...]
    written: tuple[str, ...]
    is_view: bool
    is_composite: bool
    is_seeded: bool

    def bind(self, args: Any, kwargs: Any) -> dict[str, Any]:
        """Every argument by name, defaults filled in."""
        named = {name: kwargs.get(name, default) for name, default in self.positional}
        named.update(zip(named, args))
        named.update((name, kwargs.get(name, default)) for name, default in self.keywords)
        return named

    def arrange(self, named: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        """Keyword-only arguments by keyword and all others by position."""
        args = [named.get(name, default) for name, default in self.positional]
        return args, {name: named.get(name, default) for name, default in self.keywords}


def _default(argument: Any) -> Any:
    value = argument.default_value
    kind = str(argument.real_type)
    if isinstance(value, int) and any(enum in kind for enum in ("Layout", "MemoryFormat")):
        return torch.strided if "Layout" in kind else torch.contiguous_format
    if isinstance(value, int) and "ScalarType" in kind:
        return torch.int64  # The only dtype that a schema has as its default.
    return value


@functools.cache
def schema_of(operator: Any) -> Schema:
    """The Schema of an overload."""
    arguments = torch_private.schema(operator).arguments
    composite = torch_private.DispatchKey.CompositeImplicitAutograd
    return Schema(
        positional=tuple((a.name, _default(a)) for a in arguments if not a.kwarg_only),
        keywords=tuple((a.name, _default(a)) for a in arguments if a.kwarg_only),
        written=tuple(a.name for a in arguments if a.alias_info and a.alias_info.is_write),
        is_view=operator.is_view,
        is_composite=operator.has_kernel_for_dispatch_key(composite),
        is_seeded=torch.Tag.nondeterministic_seeded in operator.tags,
    )


def draws_numbers(operator: Any, named: dict[str, Any]) -> bool:
    """Whether this call uses the random generator. Dropout that is switched off does not."""
    switches = ("dropout_p", "dropout", "train", "training")
    off = any(named.get(name) is not None and not named[name] for name in switches)
    return schema_of(operator).is_seeded and not off


@functools.cache
def functional_form(operator: Any) -> Any:
    """The overload that returns what an in-place or `out=` one writes, or None."""
    if operator.namespace != "aten":
        return None
    name = torch_private.schema(operator).name.partition("::")[2]
    written = schema_of(operator).written
    arguments = torch_private.schema(operator).arguments
    if not (all(a.is_out for a in arguments if a.name in written) or written == ("self",)):
        return None
    wanted = [(a.name, str(a.type)) for a in arguments if not a.is_out]
    factory = {"dtype", "layout", "device", "pin_memory"} - {name for name, _ in wanted}
    for candidate in overloads(_RENAMED.get(name, name.removesuffix("_"))):
        schema = torch_private.schema(candidate)
        offered = [(a.name, str(a.type)) for a in schema.arguments if a.name not in factory]
        if offered == wanted and len(schema.returns) == len(written):
            return candidate
    return None


@functools.cache
def on_copies(operator: Any) -> Callable[..., Any]:
    """A pure form of any operator that writes: it returns its results, then the written copies."""
    schema = schema_of(operator)

    def pure(*args: Any, **kwargs: Any) -> list[torch.Tensor]:
        named = schema.bind(args, kwargs)
        copies = {name: map_tensors(torch.clone, named[name]) for name in schema.written}
        positional, keywords = schema.arrange(named | copies)
        return tensors_in([operator(*positional, **keywords), copies])

    pure.__name__ = pure.__qualname__ = str(operator)
    return pure
