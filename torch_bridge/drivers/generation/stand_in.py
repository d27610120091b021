"""Objects that are a module in every way, except that calling them runs a program.

A stand-in shares its module's `__dict__` and has a subclass of its class. So `generate` runs its
own code, and reads and sets the module's attributes, while the module itself is not patched.
"""

import dataclasses
import functools
import operator
import warnings
from collections.abc import Callable
from typing import Any

import jax
import torch
from torch import nn

from torch_bridge.capture.trace import is_capturing
from torch_bridge.drivers.calling.calls import Padding, make_call, prepare
from torch_bridge.drivers.calling.variant import CallVariant
from torch_bridge.errors import BridgeError, BridgeWarning
from torch_bridge.ir.graph import outputs_of
from torch_bridge.stages import Call, Core
from torch_bridge.stages.delivery import deliver


@dataclasses.dataclass
class Run:
    """One call of `generate`."""

    core: Core
    drivers: dict[str, type]  # The classes of the stand-ins for transformers models, by path.
    lowered: list[jax.stages.Lowered] | None = None  # If programs are only lowered, to go here.
    calls: int = 0
    least_capacity: int = 0  # Of the cache.

    def call(
        self, method: Any, args: tuple[Any, ...], kwargs: Any, padding: Padding | None = None
    ) -> Any:
        """Make a compiled call."""
        self.calls += 1
        if self.lowered is not None:
            return prepare(self.core, method, args, kwargs, self._lower, padding)
        return make_call(self.core, method, args, kwargs, padding)

    def _lower(self, call: Call, variant: CallVariant) -> Any:
        """The result of a call that is not made: zeros, which take no memory."""
        assert self.lowered is not None
        self.lowered.append(variant.plain(call).lower().staged)
        trace, outputs = variant.trace, outputs_of(variant.trace.graph)
        specs: Any = [(r.position, *outputs[r.position].meta["spec"]) for r in trace.results]
        zeros = [
            torch.zeros((), dtype=dtype).expand(call.true_shape(position) or shape)
            for position, shape, dtype in specs
        ]
        return deliver(call, dataclasses.replace(trace, effects=[]), zeros)

    def call_module(self, path: str, args: Any, kwargs: Any, padding: Padding | None = None) -> Any:
        """Make a compiled call of the submodule at a path."""
        if not path:
            return self.call("forward", args, kwargs, padding)
        return self.call(_submodule, (path, "__call__", *args), kwargs, padding)

    def slow_path(self, message: str) -> None:
        """Warn, or with strict=True refuse."""
        if self.core.options.strict:
            raise BridgeError(f"{message}. strict=True forbids that")
        warnings.warn(message, BridgeWarning, stacklevel=2)

    def stand_in(self, path: str) -> Any:
        """The stand-in for the submodule at a path."""
        module = self.core.model.get_submodule(path)
        kind: Any = type(module)
        twin: Any = object.__new__(_subclass(self.drivers.get(path, Plain), kind))
        for name, value in (
            ("__dict__", vars(module)),
            ("_bridge_run", self),
            ("_bridge_path", path),
        ):
            object.__setattr__(twin, name, value)
        return twin


def with_compiled_calls(core: Core, method: Any) -> Callable[..., Any]:
    """A method of the model, in which `self(...)` and `self.forward(...)` are compiled."""

    @functools.wraps(method)
    def call(*args: Any, **kwargs: Any) -> Any:
        if is_capturing() or core.lock.is_held:
            return method(*args, **kwargs)
        twin = Run(core, {}).stand_in("")
        result = method.__func__(twin, *args, **kwargs)
        return core.model if result is twin else result

    return call


def _submodule(model: nn.Module, path: str, method: str, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(model.get_submodule(path), method)(*args, **kwargs)


@functools.cache
def _subclass(behaviour: type, kind: type) -> type:
    members: Any = {"__slots__": ("_bridge_run", "_bridge_path"), "__module__": kind.__module__}
    members["__class__"] = property(lambda _: kind)
    members["__new__"] = lambda _, /, *args, **kwargs: kind(*args, **kwargs)
    return type(kind)(kind.__name__, (behaviour, kind), members)  # type: ignore[misc]


class StandIn:
    """Compiles calls, and leads to stand-ins for the transformers models among its children."""

    _bridge_run: Run  # Not a name that a module may have for itself.
    _bridge_path: str

    def __init_subclass__(cls) -> None:
        """That of the module's class may keep a registry."""

    def __del__(self) -> None:
        """The module lives on."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._bridge_run.call_module(self._bridge_path, args, kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return operator.getitem, (
            (self._bridge_run.core.model.get_submodule(self._bridge_path),),
            0,
        )

    def __getattr__(self, name: str) -> Any:
        path = f"{self._bridge_path}.{name}".removeprefix(".")
        if any(f"{inner}.".startswith(f"{path}.") for inner in self._bridge_run.drivers):
            return self._bridge_run.stand_in(path)
        return super().__getattr__(name)  # type: ignore[misc]


class Plain(StandIn):
    """For a module with a hand-written `generate`, which may call `forward` by name."""

    @property
    def forward(self) -> Callable[..., Any]:
        """The module's forward, compiled."""
        run, path = self._bridge_run, self._bridge_path

        @functools.wraps(run.core.model.get_submodule(path).forward)
        def compiled(*args: Any, **kwargs: Any) -> Any:
            return run.call(_submodule, (path, "forward", *args), kwargs)

        return compiled

    @forward.setter
    def forward(self, value: Callable[..., Any]) -> None:
        vars(self)["forward"] = value
