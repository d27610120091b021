"""Stand-ins for the real tensors that a call touches. The module itself is never changed."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import fx

from torch_bridge.capture.aliases import Alias, Cell
from torch_bridge.capture.recorder import Recorder
from torch_bridge.compat import torch_private
from torch_bridge.errors import Untraceable
from torch_bridge.ir.dtypes import exact_dtype
from torch_bridge.signature import objects
from torch_bridge.signature.arguments import require_plain
from torch_bridge.signature.subclasses import Shell, has_parts, is_traced, parts_of
from torch_bridge.signature.surroundings import Surroundings


class Form(NamedTuple):
    """How an input looks to the model. Strides of None mean contiguous."""

    shape: tuple[Any, ...]
    dtype: torch.dtype
    requires_grad: bool = False
    strides: tuple[Any, ...] | None = None
    device: torch.device = torch.device("cpu")
    offset: int = 0

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Form":
        """The form that a real tensor has."""
        layout = tensor.stride(), tensor.device, int(tensor.storage_offset())
        return cls(tuple(tensor.shape), tensor.dtype, tensor.requires_grad, *layout)


class FrozenOperand(Untraceable):
    """`Function.apply` sees a real tensor, and gives none that is `frozen` a gradient."""


def frozen(forms: Mapping[int, Form], given: int, surroundings: Surroundings) -> list[torch.Tensor]:
    """The tensors that are to require a gradient, and in truth do not."""
    wanted = (number for number, form in forms.items() if number >= given and form.requires_grad)
    return [x for number in wanted if not (x := surroundings.tensors[number - given]).requires_grad]


class Inputs:
    """Numbers a call's tensors: its arguments, those of its surroundings, then strays met later."""

    def __init__(
        self, recorder: Recorder, given: int, surroundings: Surroundings, forms: Mapping[int, Form]
    ) -> None:
        self._recorder, self._forms = recorder, forms
        self._offset = given
        self._first_alias = surroundings.first_alias
        self.real: list[Any] = [None] * given + surroundings.tensors
        self.first_stray = len(self.real)
        self._numbers = {id(tensor): number for number, tensor in enumerate(self.real)}
        self._thawed = set(map(self._numbers.get, map(id, frozen(forms, given, surroundings))))
        self.forms: dict[int, Form] = {}
        self.cells: dict[int, Cell] = {}
        self.placeholders: dict[int, fx.Node] = {}
        self.leaves: dict[int, torch.Tensor] = {}  # Where autograd leaves each input's gradient.
        self.stand_ins: dict[int, torch.Tensor] = {}
        self._stands_for: dict[int, int] = {}
        # For each subclass with parts: its stand-in, and the attributes that the two began with.
        self._shells: dict[int, tuple[torch.Tensor, dict[str, Any], dict[str, Any]]] = {}
        self.arguments = [self._make(number, forms[number]) for number in range(given)]

    @staticmethod
    def is_traced(tensor: torch.Tensor) -> bool:
        """Whether a tensor has no data."""
        return is_traced(tensor)

    def stand_in(self, tensor: torch.Tensor) -> torch.Tensor:
        """The traced tensor to use in the place of this one."""
        if type(tensor) is torch_private.FakeTensor:
            return tensor
        number = self._numbers.get(id(tensor))
        if number in self._thawed and not torch_private.is_outside_function():
            raise FrozenOperand("an autograd.Function takes a frozen tensor that needs a gradient")
        if number in self.stand_ins:
            return self.stand_ins[number]
        if number in self._shells:
            self._require_same_parts(number)
            return self._shells[number][0]
        with torch_private.no_function_modes(), torch_private.no_dispatch_modes():
            if has_parts(tensor):
                return self._shell(number, tensor)
            require_plain(tensor)
            if number is None:
                number = self._numbers[id(tensor)] = len(self.real)
                self.real.append(tensor)
            return self._make(number, self._forms.get(number) or Form.of(tensor))

    def number(self, tensor: torch.Tensor) -> int | None:
        """Which input a real tensor or a stand-in is; None for a computed tensor."""
        return self._stands_for.get(id(self.stand_in(tensor)))

    def original(self, value: Any) -> Any:
        """The real tensor behind a stand-in for state; anything else as it is."""
        number = self._stands_for.get(id(value), -1)
        return self.real[number] if number >= self._offset else value

    def source(self, number: int) -> int:
        """The first input that is the same elements of the same memory as this one."""
        if self._offset <= number < self.first_stray:
            return self._offset + self._first_alias[number - self._offset]
        return number

    def _shell(self, number: int | None, tensor: torch.Tensor) -> torch.Tensor:
        """The same subclass around stand-ins. It is no input, though it may get a gradient."""
        shell = Shell.of(tensor)
        if number is None:  # As a rule the call has made it. Its parts are swapped when used.
            if shell.requires_grad and not is_traced(tensor):
                raise Untraceable(f"a {shell.kind.__name__} outside the model requires a gradient")
            return tensor
        members = objects.attributes(tensor)
        traced = members | {name: self.stand_in(part) for name, part in parts_of(tensor).items()}
        device = torch.device("cpu") if shell.device.type == "meta" else shell.device
        stand_in = shell._replace(device=device).around(traced)
        if shell.requires_grad:
            self.leaves[number] = stand_in
        self._shells[number] = stand_in, traced, members
        self._stands_for[id(stand_in)] = number
        return stand_in

    def _require_same_parts(self, number: int) -> None:
        stand_in, *before = self._shells[number]
        for tensor, old in zip((stand_in, self.real[number]), before):
            new = objects.attributes(tensor)
            if new.keys() != old.keys() or any(new[name] is not old[name] for name in old):
                raise Untraceable(f"the call sets an attribute of a {type(tensor).__name__}")

    def require_same_subclasses(self) -> None:
        """A write to a part is followed, but nothing that is done to the tensor around it."""
        for number, (stand_in, *_) in self._shells.items():
            self._require_same_parts(number)
            shell = Shell.of(self.real[number])
            if Shell.of(stand_in)._replace(device=shell.device) != shell:
                raise Untraceable(f"the call changes the form of a {shell.kind.__name__} in place")

    def _make(self, number: int, form: Form) -> torch.Tensor:
        recorder = self._recorder
        exact_dtype(form.dtype)
        tensor = recorder.blank(form.shape, form.strides, form.dtype, form.device)
        source = self.source(number)
        if source not in self.cells:
            node = self.placeholders[source] = recorder.placeholder(source, tensor)
            self.cells[source] = Cell(node, tensor.stride(), source)
            self.forms[source] = form
        cell = self.cells[source]
        stand_in = tensor
        if form.requires_grad:
            self.leaves[number] = tensor.requires_grad_()
            if number < self._offset:  # An argument need not be a leaf, so it may be written to.
                with torch_private.no_dispatch_modes(), torch.enable_grad():
                    stand_in = tensor.clone()
        for traced in (tensor, stand_in):
            recorder.attach(traced, Alias(cell, (), cell.node, len(cell.regions)))
        self.forms[number] = form
        self.stand_ins[number] = stand_in
        self._stands_for[id(stand_in)] = number
        return stand_in
