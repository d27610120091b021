"""A tensor whose step has not run yet. It turns into a plain tensor, as the same object."""

import dataclasses
import weakref
from collections.abc import Sequence
from typing import Any, NoReturn, Protocol

import torch

from torch_bridge.capture.inputs import Form
from torch_bridge.compat import torch_private
from torch_bridge.drivers.calling import taps
from torch_bridge.drivers.calling.outline import Outline
from torch_bridge.drivers.calling.steps import Operands, Step
from torch_bridge.ir.schemas import map_tensors, tensors_in

IN_CPP = (
    "after a break, C++ code reads a tensor that is still to be computed. Call that code from a "
    "torch.autograd.Function"
)
_PROMISE, _VALUE = "_torch_bridge_promise", "_torch_bridge_value"


class Owner(Protocol):
    """The call that a pending tensor belongs to."""

    def need(self, tensors: Sequence[torch.Tensor]) -> None:
        """Make them plain."""

    def refuse(self, reason: str) -> NoReturn:
        """Give the call up, to be made again without breaks."""


@dataclasses.dataclass(eq=False)
class Views:
    """The step that some views come from. They are taken again, so that they share memory."""

    step: Step
    operands: Operands
    outline: Outline
    results: list[weakref.ref[torch.Tensor] | None] = dataclasses.field(default_factory=list)


@dataclasses.dataclass(eq=False, slots=True)
class Promise:
    """Where a pending tensor's value is going to be."""

    form: Form
    owner: Owner
    views: Views | None = None
    root: torch.Tensor | None = None  # For a view, the tensor that has its memory.
    queue: object = None  # Stands for the queue in which it has `place`.
    place: int = 0
    has_been_read: bool = False  # By a step that autograd records.


def promise_of(tensor: torch.Tensor) -> Promise:
    """That of a pending tensor."""
    return vars(tensor)[_PROMISE]


def root_of(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor behind a pending view, or else the tensor itself."""
    root = promise_of(tensor).root if type(tensor) is Pending else None
    return tensor if root is None else root


class Pending(torch.Tensor):
    """Its own handlers are for code that gets past the call's mode: C++, and other threads."""

    @staticmethod
    def promising(promise: Promise) -> "Pending":
        """A new one."""
        form = promise.form
        tensor = torch_private.wrapper_tensor(
            Pending, form.shape, form.strides, dtype=form.dtype, device=form.device
        )
        torch_private.forbid_address(tensor)  # C++ code gets an error in the place of null.
        vars(tensor)[_PROMISE] = promise
        return tensor

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(type(x) is Pending for x in tensors_in((args, kwargs))):
            args, kwargs = map_tensors(_plain, (args, kwargs))
            return func(*args, **kwargs or {})
        with torch_private.no_subclass_functions():  # It is in a container of another kind.
            return func(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        hidden = [(x, promise_of(x)) for x in tensors_in((args, kwargs)) if type(x) is Pending]
        is_recorded = torch.is_grad_enabled() and func is not torch.ops.aten.detach.default
        for tensor, promise in hidden if is_recorded else ():
            if _plain(tensor).requires_grad:
                promise.owner.refuse(IN_CPP)
        args, kwargs = map_tensors(_plain, (args, kwargs))
        return func(*args, **kwargs or {})


def _plain(tensor: torch.Tensor) -> torch.Tensor:
    if type(tensor) is Pending and _VALUE not in vars(tensor):
        promise_of(tensor).owner.need([tensor])
    return vars(tensor)[_VALUE] if type(tensor) is Pending else tensor


def fulfil(tensor: Any, value: Any) -> None:
    """Give a pending tensor the memory and the history of one that nothing else refers to."""
    vars(value)[_PROMISE] = vars(tensor).pop(_PROMISE)
    torch_private.swap_contents(tensor, value)
    tensor.__class__, value.__class__ = torch.Tensor, Pending
    vars(value)[_VALUE] = tensor  # For C++ code that still holds the old contents.
    taps.follow(tensor)


def require_form(value: torch.Tensor, promise: Promise) -> None:
    """The model's code has relied on it."""
    form = promise.form
    if (value.shape, value.dtype) != (form.shape, form.dtype):
        promise.owner.refuse(
            f"a step before a break gave {value.dtype}{list(value.shape)}, where PyTorch's shape "
            f"function said {form.dtype}{list(form.shape)}"
        )


def restrided(value: torch.Tensor, form: Form) -> torch.Tensor:
    """A program's result with eager's strides, on which it depends what later steps share."""
    if form.strides is not None and value.stride() != form.strides:
        value.data = value.new_empty_strided(form.shape, form.strides).copy_(value.detach())
    return value
