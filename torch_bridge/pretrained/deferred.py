"""Tensors whose values are fetched when they are needed, and not kept.

transformers and PEFT run their own code on them. What only rearranges values is noted for later.
Anything else computes with the real values, so that the code cannot tell the difference.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch

from torch_bridge.compat import torch_private
from torch_bridge.errors import BridgeError
from torch_bridge.state.convert import CPU

_REARRANGING = {f"aten::{name}" for name in ("_to_copy", "_unsafe_view", "cat", "clone", "stack")}
_map = torch_private.pytree.tree_map_only
View = Callable[[torch.Tensor], torch.Tensor]


@dataclasses.dataclass(eq=False)
class Memory:
    """What a tensor shares with its views. Once it is written to, it holds its values."""

    fetch: Callable[[], torch.Tensor]
    sources: frozenset[str] = frozenset()  # The names of what `fetch` reads.
    held: torch.Tensor | None = None

    def values(self) -> torch.Tensor:
        """The present values."""
        return self.fetch() if self.held is None else self.held


class Deferred(torch.Tensor):
    """A CPU tensor with the shape and the dtype of `like`, and the values `view_of(memory)`."""

    like: torch.Tensor
    memory: Memory
    view_of: View
    __torch_function__ = torch_private.no_torch_function

    def __new__(cls, like: torch.Tensor, memory: Memory, view_of: View = lambda x: x) -> "Deferred":
        layout = like.shape, like.stride(), like.storage_offset()
        with torch.inference_mode(False):
            self = torch_private.wrapper_tensor(cls, *layout, dtype=like.dtype, device=CPU)
        self.like, self.memory, self.view_of = like, memory, view_of
        return self

    def __init__(self, *args: Any) -> None:
        pass

    def read(self) -> torch.Tensor:
        """The values, as an ordinary tensor."""
        return self.view_of(self.memory.values())

    @property  # type: ignore[override]
    def data(self) -> torch.Tensor:
        """As for any tensor. Assigning to it has to replace the memory too."""
        return self.detach()

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        new = value if isinstance(value, Deferred) else holding(value.detach())
        torch.Tensor.data.__set__(self, new)  # type: ignore[attr-defined]
        self.like, self.memory, self.view_of = new.like, new.memory, new.view_of

    def tolist(self) -> Any:
        """As for any tensor."""
        return self.read().tolist()

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.read())

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        given = args, kwargs or {}
        if torch.Tag.inplace_view in func.tags:
            raise BridgeError(f"{func} cannot reshape a weight in place before it is loaded")
        schema = torch_private.schema(func)
        if func.is_view:
            return _view(func, *given)
        if schema.name in _REARRANGING and _can_wait(*given):
            return _later(func, *given)
        values = dict(zip((argument.name for argument in schema.arguments), args)) | given[1]
        for argument in schema.arguments:
            if argument.alias_info and argument.alias_info.is_write:
                _map(Deferred, _hold, values.get(argument.name))
        args, kwargs = _map(Deferred, Deferred.read, given)
        return func(*args, **kwargs)


def deferred(name: str, shape: Any, dtype: Any, fetch: Callable[[], torch.Tensor]) -> Deferred:
    """A tensor for what `fetch` returns, which is contiguous and new each time."""
    like = torch.empty(shape, dtype=dtype, device="meta")
    return Deferred(like, Memory(fetch, frozenset([name])))


def holding(tensor: torch.Tensor) -> Deferred:
    """A tensor for values that are on the host already."""
    like = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
    return Deferred(like, Memory(lambda: tensor, held=tensor))


def _hold(tensor: Deferred) -> None:
    tensor.memory.held = tensor.memory.values()


def _can_wait(args: Any, kwargs: Any) -> bool:
    """Only if nothing can change the operands meanwhile."""
    tensors = [x for x in torch_private.pytree.tree_leaves(args) if isinstance(x, torch.Tensor)]
    fixed = all(isinstance(x, Deferred) and x.memory.held is None for x in tensors)
    return fixed and kwargs.get("device") in (None, CPU)


def _view(func: Any, args: Any, kwargs: Any) -> Any:
    base, *rest = args
    before, like = base.view_of, func(base.like, *rest, **kwargs)

    def view_of(whole: torch.Tensor) -> Any:
        return func(before(whole), *rest, **kwargs)

    def part(number: int) -> Deferred:
        return Deferred(like[number], base.memory, lambda whole: view_of(whole)[number])

    if isinstance(like, torch.Tensor):
        return Deferred(like, base.memory, view_of)
    return [part(number) for number in range(len(like))]


def _later(func: Any, args: Any, kwargs: Any) -> Deferred:
    """The operands are noted as they are now, since the code may write to them afterwards."""
    kwargs = {name: value for name, value in kwargs.items() if name != "device"}
    sources: set[str] = set()

    def noted(tensor: Deferred) -> Deferred:
        sources.update(tensor.memory.sources)
        return Deferred(tensor.like, Memory(tensor.memory.fetch), tensor.view_of)

    operands = _map(Deferred, noted, args)
    like = func(*_map(Deferred, lambda x: x.like, args), **kwargs)

    def fetch() -> torch.Tensor:
        return func(*_map(Deferred, Deferred.read, operands), **kwargs)

    return Deferred(like, Memory(fetch, frozenset(sources)))
