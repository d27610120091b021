"""Tensors whose values may be away on the device. Whatever needs them in torch fetches them."""

import copy
import dataclasses
import functools
import weakref
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from torch_bridge.capture.trace import is_capturing
from torch_bridge.compat import torch_private
from torch_bridge.ir.schemas import tensors_in
from torch_bridge.state.slot import Slot

_TIE = "_torch_bridge_tie"
_DATA: Any = Tensor.data


class Owner(Protocol):
    """Whose device it is."""

    def dispatch(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """The result of an operator."""

    def fetch(self, away: "Away") -> None:
        """Give its tensors their values."""


@dataclasses.dataclass(eq=False)
class Away:
    """A value that torch does not have. It is in a slot, in an array, or still to be computed."""

    sharding: Any
    array: Any = None
    slot: Slot | None = None
    is_result: bool = False  # Of a call: it may be padded, and operators on it run in torch.
    holders: list[weakref.ref[Tensor]] = dataclasses.field(default_factory=list)
    queue: object = None  # Stands for the queue in which it has `place`.
    place: int = 0

    def tensors(self) -> list[Tensor]:
        """Those that stand for it. `swap_tensors` would refuse a weight with a weak reference."""
        found = [self.slot.owner()] if self.slot else [held() for held in self.holders]
        return [tensor for tensor in found if tensor is not None]

    def current(self) -> Any:
        """The array, without the steps that wait."""
        return self.slot.owned() if self.slot else self.array

    def take(self, array: Any) -> None:
        """The value is now this array's."""
        if self.slot:
            self.slot.replace(array)
        else:
            self.array = array


@dataclasses.dataclass(slots=True)
class Tie:
    """What makes a tensor resident."""

    owner: Owner
    sharding: Any
    away: Away | None = None


def tie_of(tensor: Tensor) -> Tie:
    """That of a resident tensor."""
    return vars(tensor)[_TIE]


def _on_values(name: str) -> Callable[..., Any]:
    """For a method that reads memory without an operator."""
    method = getattr(Tensor, name)

    @functools.wraps(method)
    def on_values(self: "Resident", /, *args: Any, **kwargs: Any) -> Any:
        seen_by_capture = is_capturing() and torch_private.function_modes_enabled()
        return method(self if seen_by_capture else self._plain(), *args, **kwargs)

    return on_values


class Resident(Tensor):
    """While its value is away, its memory is a stretch of NaN that refuses writes."""

    is_resident = True
    __torch_function__ = torch_private.no_torch_function

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        first = args[0] if args else None
        if not isinstance(first, Resident):
            first = next(x for x in tensors_in((args, kwargs)) if isinstance(x, Resident))
        return tie_of(first).owner.dispatch(func, args, kwargs or {})

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return _PLAIN[cls](*args, **kwargs)  # Libraries make `type(weight)(values)`.

    def come_home(self) -> None:
        """Have the value in torch's memory."""
        tie = tie_of(self)
        if tie.away is not None:
            tie.owner.fetch(tie.away)

    def _plain(self) -> Tensor:
        """An ordinary tensor with the same memory and attributes."""
        self.come_home()
        with torch_private.no_function_modes(), torch_private.no_dispatch():
            if self.grad_fn is not None:
                with torch.enable_grad():
                    return self.view_as(self)
            twin = torch_private.subclass_tensor(_PLAIN[type(self)], self, self.requires_grad)
        vars(twin).update({name: x for name, x in vars(self).items() if name != _TIE})
        return twin

    def _assign(self, value: Tensor) -> None:
        for tensor in (self, value) if not is_capturing() else ():
            if isinstance(tensor, Resident):
                tensor.come_home()
        _DATA.__set__(self, value)

    data = property(_DATA.__get__, _assign)  # type: ignore[assignment]

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return (
            Tensor.__deepcopy__(self, memo)
            if is_capturing()
            else copy.deepcopy(self._plain(), memo)
        )

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain().__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        return Tensor.__repr__(self) if is_capturing() else repr(self._plain())

    def __format__(self, spec: str) -> str:
        return Tensor.__format__(self, spec) if is_capturing() else format(self._plain(), spec)

    def share_memory_(self) -> Any:
        """As for any tensor."""
        self._plain().share_memory_()
        return self


for _name in (
    "__array__", "__dlpack__", "apply_", "const_data_ptr", "data_ptr", "map2_", "map_", "numpy",
    "storage", "tolist", "untyped_storage", torch_private.TYPED_STORAGE,
):  # fmt: skip
    if hasattr(Tensor, _name):
        setattr(Resident, _name, _on_values(_name))


class ResidentParameter(Resident, nn.Parameter):
    """A parameter that is resident."""


_PLAIN: dict[type, Any] = {Resident: Tensor, ResidentParameter: nn.Parameter}
_RESIDENT = {plain: kind for kind, plain in _PLAIN.items()}


class Blanks:
    """The memory of the tensors that are away. They all read one buffer, each as its own storage.

    `other.data = tensor` takes memory without asking its class, and none would end the process.
    """

    def __init__(self) -> None:
        self._buffer = bytearray()

    def like(self, shape: Any, strides: Any, dtype: torch.dtype) -> Tensor:
        """A plain tensor."""
        count = max(1, 1 + sum((size - 1) * stride for size, stride in zip(shape, strides)))
        if count * dtype.itemsize > len(self._buffer):
            self._buffer = bytearray(b"\xff") * (count * dtype.itemsize)
        flat = torch.frombuffer(self._buffer, dtype=dtype, count=count)
        blank = flat.new_empty(0).set_(flat.untyped_storage(), 0, shape, strides)
        torch_private.forbid_address(blank)
        return blank


def standing_for(away: Away, owner: Owner, blank: Tensor) -> Resident:
    """A new tensor whose value is away."""
    tensor = torch_private.subclass_tensor(Resident, blank)
    vars(tensor)[_TIE] = Tie(owner, away.sharding, away)
    away.holders.append(weakref.ref(tensor))
    return tensor


def set_memory(tensor: Tensor, memory: Tensor, away: Away | None) -> None:
    """Give a resident tensor a blank, or its values."""
    _DATA.__set__(tensor, memory)
    tie_of(tensor).away = away


def is_of_a_kind_to_stay(tensor: Tensor) -> bool:
    """Whether it is an ordinary tensor on the host, or resident already."""
    is_known = type(tensor) in _RESIDENT or isinstance(tensor, Resident)
    return is_known and tensor.is_cpu and tensor.layout is torch.strided and tensor.numel() > 0


def can_become_resident(tensor: Tensor) -> bool:
    """Whether nothing but its Python object, and autograd's node for it, holds a plain tensor."""
    if not is_of_a_kind_to_stay(tensor):
        return False
    if not tensor.is_leaf or tensor.is_inference() or tensor.is_conj() or tensor.is_neg():
        return False
    if tensor.requires_grad and getattr(tensor, "grad_dtype", tensor.dtype) != tensor.dtype:
        return False
    users = torch_private.tensor_users(tensor)()
    return users == 1 or (users == 2 and tensor.requires_grad and not _has_node_hooks(tensor))


def _has_node_hooks(tensor: Tensor) -> bool:
    """Hooks on the node that accumulates its gradient would stay with the old contents."""
    with torch.enable_grad():
        node = torch.autograd.graph.get_gradient_edge(tensor).node
    handles = [node.register_hook(print), node.register_prehook(print)]
    found = any(len(handle.hooks_dict_ref() or ()) > 1 for handle in handles)
    for handle in handles:
        handle.remove()
    return found


def make_resident(tensor: Tensor, owner: Owner, sharding: Any) -> None:
    """Change a plain tensor's class. It stays the same object, with the same memory."""
    _change_class(tensor, _RESIDENT[type(tensor)])
    vars(tensor)[_TIE] = Tie(owner, sharding)


def make_plain(tensor: Resident) -> None:
    """The way back."""
    tensor.come_home()
    _change_class(tensor, _PLAIN[type(tensor)])
    del vars(tensor)[_TIE]


def _change_class(tensor: Any, kind: type) -> None:
    """Whether operators ask a tensor's class is fixed when its contents are made."""
    with torch_private.no_dispatch():
        other = torch_private.subclass_tensor(kind, tensor, tensor.requires_grad)
    torch_private.set_versions([other], [torch_private.version(tensor)])
    other.grad, tensor.grad = tensor.grad, None
    torch_private.swap_contents(tensor, other)
    tensor.__class__, other.__class__ = kind, type(tensor)
    for name in torch_private.TENSOR_HOOKS:  # Assigned, they are registered with the contents.
        if (hooks := getattr(tensor, name)) is not None:
            setattr(tensor, name, hooks)
    if _TIE in vars(tensor):
        vars(other)[_TIE] = Tie(tie_of(tensor).owner, tie_of(tensor).sharding)
    if tensor.requires_grad:  # A graph from before still ends in the old contents.
        other.register_post_accumulate_grad_hook(functools.partial(_pass_on, tensor))
        with torch_private.no_dispatch():
            _DATA.__set__(other, torch.empty_like(other))  # They must not count as a view.


def _pass_on(tensor: Tensor, old: Any) -> None:
    gradient, old.grad = old.grad, None
    tensor.grad = gradient if tensor.grad is None else tensor.grad + gradient
