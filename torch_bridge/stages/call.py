"""One call: what it runs, the tensors that it can reach, and the key that it is filed under."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import torch

from torch_bridge.capture.inputs import Form
from torch_bridge.capture.trace import Request, Trace, capture
from torch_bridge.capture.witness import Unread, has_other_threads
from torch_bridge.errors import BridgeError
from torch_bridge.ir.dtypes import exact_dtype
from torch_bridge.ir.graph import Spec, spec_of
from torch_bridge.ir.sizes import Point, Sizes
from torch_bridge.signature.arguments import Arguments
from torch_bridge.signature.objects import member_at
from torch_bridge.signature.withheld import require_unread
from torch_bridge.stages.core import Core
from torch_bridge.stages.key import Key, modes
from torch_bridge.stages.varying.symbols import Varying
from torch_bridge.state.convert import CPU
from torch_bridge.state.slot import Slot

Method = str | Callable[..., Any]  # The name of one of the model's, or `function(model, ...)`.


def resolve(model: torch.nn.Module, method: Method) -> Callable[..., Any]:
    """The Python callable for a method. "forward" is the module's call, hooks and all."""
    if callable(method):
        return functools.partial(method, model)
    found = model if method == "forward" else member_at(model, str(method))
    if not callable(found):
        raise BridgeError(f"{type(model).__name__} has no method {method!r}")
    return found


def _devices(arguments: Arguments, home: torch.device) -> tuple[Any, ...]:
    """What decides the devices that the model sees. It sees a JAX array at `home`."""
    found: tuple[Any, ...] = (torch.cuda.current_device() if torch.cuda.is_initialized() else 0,)
    for number, tensor in enumerate(arguments.tensors):
        if isinstance(tensor, torch.Tensor) and tensor.device != home:
            shown = CPU if tensor.is_meta else tensor.device
            found += ((number, shown),) * (shown != home)
    return found


class Call:
    """Numbers its tensors as capture does: arguments, surroundings, strays. It needs the lock."""

    def __init__(self, core: Core, method: Method, arguments: Arguments) -> None:
        self.core, self.method, self.arguments = core, method, arguments
        core.store.take_edits()
        named = isinstance(method, str)
        self.scan = core.scanner.scan(arguments.code if named else [method, *arguments.code])
        devices = _devices(arguments, self.scan.device)
        self.key = Key(method if named else None, arguments.key, self.scan.state, modes(), devices)
        self.given = len(arguments.tensors)
        # The arguments whose dtype may be JAX's or NumPy's habit rather than the caller's wish.
        self.loose: Collection[int] = range(self.given) if arguments.from_jax else ()
        self.seed: np.ndarray | None = None  # Drawn when it is first needed.
        self.is_made = True  # If not, it is only lowered or compiled, and says nothing of others.
        self.varying = Varying()  # Its symbols.
        self.finds_symbols = True  # If not, they are those that the driver has put there.
        self.fixes_batch = False  # Whether no first axis may be one, as when it is cut into parts.
        self.point: Point = {}  # Their values, and after the run those of the graph's own.
        self.misses = 0  # How many variants have failed on a size or a number that is computed.
        # These come from the trace that the call is run by.
        self.sizes: Sizes | None = None
        self.strays: Sequence[torch.Tensor] = ()
        self.retyped: Mapping[int, torch.dtype] = {}

    def follow(self, trace: Trace) -> None:
        """Take over what depends on the trace."""
        self.strays, self.retyped, self.sizes = trace.strays, trace.retyped, trace.sizes

    def measure(self, outputs: Sequence[Any]) -> None:
        """Read the symbols that the trace's program has computed."""
        if self.sizes is not None and self.sizes.found:
            self.point = self.sizes.completed(self.point, outputs)

    def true_shape(self, position: int) -> tuple[int, ...] | None:
        """That of an output of the trace, or None if it has no padding."""
        return self.sizes and self.sizes.shape(position, self.point)  # type: ignore[return-value]

    def capture(self, request: Request) -> Trace:
        """The trace. `scan` grows by the large objects that the call turns out to read."""
        scanner = self.core.scanner
        while True:
            try:
                found = capture(dataclasses.replace(request, surroundings=self.scan.surroundings))
            except Unread as unread:
                self.scan = scanner.widen(self.scan, unread.args)
            else:
                self.scan.state.has_strays |= bool(found.strays)
                if has_other_threads():
                    scanner.confirm(self.scan)
                return found
            finally:
                require_unread(self.arguments.withheld or ())

    def tensor(self, number: int) -> Any:
        """An input by its number."""
        if number < self.given:
            return self.arguments.tensors[number]
        number -= self.given
        tensors = self.scan.tensors
        return tensors[number] if number < len(tensors) else self.strays[number - len(tensors)]

    def slot(self, number: int) -> Slot:
        """The JAX side of an input that is a tensor."""
        return self.core.store.slot(self.tensor(number))

    def is_state(self, source: Any) -> bool:
        """Whether a placeholder's source is a tensor that outlives the call."""
        return type(source) is int and source >= self.given

    def sources(self) -> dict[int, int]:
        """By the id of each tensor that the model can reach, the input that has its memory."""
        firsts = zip(self.scan.tensors, self.scan.surroundings.first_alias)
        return {id(tensor): self.given + first for tensor, first in firsts}

    def spec(self, number: int) -> Spec:
        """The shape and dtype in which a program takes an input."""
        if number >= self.given:
            return spec_of(self.tensor(number))
        shape, dtype, _ = self.arguments.specs[number]
        padded = self.sizes.inputs.get(number) if self.sizes else None
        return Spec(padded or tuple(shape), self.retyped.get(number, dtype))

    def form(self, number: int) -> Form:
        """How an argument looks to the model. It has strides only if the key has them."""
        tensor, (shape, dtype, needs_grad) = self.tensor(number), self.arguments.specs[number]
        if not isinstance(tensor, torch.Tensor):
            return Form(tuple(shape), dtype, device=self.scan.device)
        if self.key.layouts is None:
            return Form(tuple(shape), dtype, needs_grad, device=tensor.device)
        return Form.of(tensor)._replace(requires_grad=needs_grad)

    def structs(self, specs: Mapping[Any, Spec]) -> dict[Any, jax.ShapeDtypeStruct]:
        """The inputs of a program by source, each with the layout in which it takes it."""
        layout = self.core.placement.argument_sharding
        return {
            source: jax.ShapeDtypeStruct(
                shape,
                exact_dtype(dtype),
                sharding=self.slot(source).sharding if self.is_state(source) else layout(shape),
            )
            for source, (shape, dtype) in specs.items()
        }
