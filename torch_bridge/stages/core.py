"""What all the drivers of one wrapped module share."""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

import jax
import torch

from torch_bridge.errors import BridgeError, BridgeWarning
from torch_bridge.options import Options
from torch_bridge.stages.compiler import Compiler
from torch_bridge.stages.scan import Scanner
from torch_bridge.stages.varying.option import Buckets
from torch_bridge.state.automatic import AutoPlacement
from torch_bridge.state.convert import home_of
from torch_bridge.state.mesh import MeshPlacement
from torch_bridge.state.placement import Placement, device_of
from torch_bridge.state.store import Store
from torch_bridge.xla import signals, turns
from torch_bridge.xla.devices import find_device, memory_on_demand
from torch_bridge.xla.memory import Memory
from torch_bridge.xla.mode import program_mode
from torch_bridge.xla.runner import Runner
from torch_bridge.xla.stats import Stats
from torch_bridge.xla.tuning import refusal_of


class Core:
    """A module with its options, state, compiler, runner and counters. It knows no driver."""

    is_part = False  # Whether `model` is only the part of a call that lies between two breaks.
    is_in_place = False  # Whether the user holds the model itself, and not a wrapper.
    is_differentiated = False  # Whether any of its calls has had a backward pass.

    def __init__(self, model: torch.nn.Module, options: Options) -> None:
        self.model, self.options = model, options
        self.stats = Stats()
        self.lock = turns.StateLock()
        self.placement = _placement(model, options)
        _require_known_to_xla(options.compiler_options(), self.placement)
        self.store = Store(model, self.placement, options.dedup_parameters)
        self.buckets = Buckets(options.buckets, model, self.placement)
        self.scanner = Scanner(self.store, model)
        self.compiler = Compiler(options, self.placement, self.stats)
        on_host = self.placement.target.torch_device == "cpu"
        self.runner = Runner(Memory(self.placement.devices, on_host))
        self.variants: dict[type, Any] = {}  # Each driver's `Variants`, by its kind of variant.
        self.warned: set[str] = set()

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """For work on the state: alone, with x64 on, and after the user's edits of `params`."""
        with self.lock, program_mode():
            self.store.take_edits()
            yield

    def reading(self) -> contextlib.AbstractContextManager[None]:
        """`locked`, for work that only copies arrays to torch. A forked child can do that too."""
        return self._reading_in_child() if turns.is_forked else self.locked()

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        """`reading`, but it leaves alone what waits to be done to the state."""
        if turns.is_forked:
            with self._reading_in_child():
                yield
        else:
            with self.lock, program_mode():
                yield

    @contextlib.contextmanager
    def _reading_in_child(self) -> Iterator[None]:
        with self.lock.bare, signals.held, _one_thread():
            if self.lock.was_busy or self.store.has_edits or not self._is_on_host():
                raise BridgeError(turns.FORKED)
            yield

    def _is_on_host(self) -> bool:
        """Whether the values that torch lacks lie finished in the host's memory."""
        on_host = self.placement.shares_memory
        slots: list[Any] = [*self.store.ahead()]  # jax.Array does not declare is_ready.
        return all(on_host and slot.owned().is_ready() for slot in slots)


@contextlib.contextmanager
def _one_thread() -> Iterator[None]:
    """A forked child lacks OpenMP's threads too."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def _require_known_to_xla(options: dict[str, Any], placement: Placement) -> None:
    if not options or placement.is_absent or turns.is_forked:
        return
    with signals.held, program_mode():
        if refusal := refusal_of(options, placement.devices[0]):
            raise BridgeError(
                f"XLA refuses compiler_options={options!r}: {refusal}. It takes the names of its "
                "flags, which XLA_FLAGS=--help lists, each with a value of that flag's type"
            )


def _placement(model: torch.nn.Module, options: Options) -> Placement:
    if isinstance(options.sharding, str) and options.sharding == "auto":
        return AutoPlacement(options.mesh, model)
    if options.mesh is not None:
        return MeshPlacement(options.mesh, options.sharding, model)
    jit = options.extra_jit_args
    wanted = (options.device, jit.get("device"), jit.get("backend"))
    chosen = next((d for d in (*wanted, jax.default_device.value) if d is not None), None)
    # By default JAX takes three quarters of a card when it starts.
    with memory_on_demand() if torch.cuda.is_initialized() else contextlib.nullcontext():
        device = find_device(chosen)
    if chosen is not None or (card := home_of(model)).type != "cuda":
        return Placement(device)
    if (same := device_of(card, device)) is None:
        warnings.warn(
            f"the model is on {card}, which JAX does not have, so it runs on {device}. Install "
            "torch-bridge[cuda], or pass device=",
            BridgeWarning,
            stacklevel=6,
        )
    return Placement(same or device)
