"""The one way through: signature, then a cached variant or a new capture, then the run."""

import collections
import dataclasses
import functools
import logging
import threading
import warnings
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import torch

from torch_bridge.capture.inputs import Form
from torch_bridge.capture.trace import ModelError, Request, Trace, capture, is_capturing
from torch_bridge.drivers.calling.eager import call_eagerly, located
from torch_bridge.drivers.calling.repeat import Repeat, is_repeatable
from torch_bridge.drivers.calling.variant import Variant, WrongGuess
from torch_bridge.errors import BridgeError, BridgeWarning, Untraceable
from torch_bridge.options import Options
from torch_bridge.signature.arguments import Arguments, is_intercepted, modes
from torch_bridge.stages.compiler import Compiler
from torch_bridge.stages.frame import Frame
from torch_bridge.stages.overlap import OverlapCheck
from torch_bridge.stages.recompiles import Key, difference
from torch_bridge.stages.scan import Scanner
from torch_bridge.state.convert import copy_to_torch
from torch_bridge.state.placement import Placement
from torch_bridge.state.store import Store
from torch_bridge.xla.heap import trimmed_afterwards
from torch_bridge.xla.mode import program_mode
from torch_bridge.xla.stats import Stats

log = logging.getLogger("torch_bridge")

Method = str | Callable[..., Any]  # The name of one of the model's, or `function(model, ...)`.
MOST_KEYS = 256
_QUIET_TRACES = 8
# What JAX's 32-bit mode would have made of a caller's arrays, and PyTorch's habits the other way.
_CUSTOMARY = {torch.int32: np.int64, torch.float64: np.float32}


@dataclasses.dataclass
class _Family:
    """The variants of one key, last used first. They differ in the values that they guard."""

    variants: list[tuple[Variant, OverlapCheck | None]] = dataclasses.field(default_factory=list)
    refusal: str | None = None  # Why calls with this key run in eager PyTorch.
    needs_layouts: bool = False
    needs_customary_dtypes: bool = False


class Engine:
    """Everything behind one wrapped module: its state, its programs and its counters."""

    def __init__(self, model: torch.nn.Module, options: Options, placement: Placement) -> None:
        self.model, self.options = model, options
        self.stats = Stats()
        self.lock = threading.RLock()
        self.store = Store(model, placement, options.dedup_parameters)
        self.scanner = Scanner(self.store)
        self.compiler = Compiler(options, placement, self.stats)
        self.pure_calls: dict[Any, Any] = {}  # What functional.pure keeps for each key.
        self._families: collections.OrderedDict[Key, _Family] = collections.OrderedDict()
        self._captures: collections.Counter[Any] = collections.Counter()
        self._last_key: dict[Any, Key] = {}
        self._last: tuple[str, Repeat] | None = None
        self._warned: set[str] = set()

    def function(self, method: Method) -> Callable[..., Any]:
        """The Python callable for a method. "forward" is the module's call, hooks and all."""
        if callable(method):
            return functools.partial(method, self.model)
        found = self.model if method == "forward" else getattr(self.model, str(method), None)
        if not callable(found):
            raise BridgeError(f"{type(self.model).__name__} has no method {method!r}")
        return found

    def frame(self, method: Method, arguments: Arguments) -> tuple[Frame, Key]:
        """The current inputs of a call, and its key. The caller holds the lock."""
        self._last = None  # It must not keep replaced weights alive.
        self.store.take_edits()
        named = isinstance(method, str)
        scan = self.scanner.scan(arguments.code if named else [method, *arguments.code])
        key = Key(method if named else None, arguments.key, scan.state, modes())
        return Frame(self.store, arguments, scan, (self, method)), key

    def call(self, method: Method, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Make a call through its program."""
        if is_capturing():  # This module is part of a larger one that is wrapped too.
            if self.store.ahead():
                raise Untraceable(
                    "an inner wrapped module has newer weights; call its write_back()"
                )
            return self.function(method)(*args, **kwargs)
        arguments = None
        with self.lock:
            plain = not is_intercepted()
            if plain and self._last is not None and self._last[0] == method:
                result = self._last[1](args, kwargs)
                if result is not NotImplemented:
                    return result
            try:
                arguments = Arguments(args, kwargs)
                if arguments.traced:
                    return self._under_transformation(method, args, kwargs)
                if not plain:
                    raise Untraceable(
                        "the call is inside a torch.func transform, a dual level, or a function or "
                        "dispatch mode"
                    )
                with program_mode():
                    return self._run(method, arguments)
            except (Untraceable, ModelError) as error:
                if arguments is not None and arguments.traced:
                    raise
                failure = error
            return self._fall_back(failure, method, arguments, args, kwargs)

    def _under_transformation(self, method: Method, args: Any, kwargs: Any) -> Any:
        from torch_bridge.drivers.functional import call_under_transformation

        return call_under_transformation(self, method, args, kwargs)

    def lower(self, method: Method, args: Any, kwargs: Any) -> jax.stages.Lowered:
        """The program that this call would run."""
        return self.prepare(method, args, kwargs, lambda program: program.lower())

    def prepare(self, method: Method, args: Any, kwargs: Any, use: Callable[..., Any]) -> Any:
        """Capture a call without making it, and return `use(program)`."""
        with self.lock, program_mode():
            frame, key = self.frame(method, Arguments(args, kwargs))
            key, family = self._family(frame, key)
            try:
                if not family.variants:
                    self._add_variant(method, frame, key, family)
            except ModelError as failure:
                raise located(failure.__cause__ or failure, failure) from failure.__cause__
            variant = family.variants[0][0]
            frame.strays = variant.trace.strays
            return use(variant.plain(frame))

    def _family(self, frame: Frame, key: Key) -> tuple[Key, _Family]:
        family = self._families.get(key)
        if family is None:
            family = self._families[key] = _Family()
            if len(self._families) > MOST_KEYS:
                self._families.popitem(last=False)
                self.store.bound.clear()
        else:
            self._families.move_to_end(key)
        if family.needs_layouts and (layouts := _layouts(frame.arguments)):
            return self._family(frame, key._replace(layouts=layouts))
        return key, family

    def _run(self, method: Method, arguments: Arguments) -> Any:
        frame, key = self.frame(method, arguments)
        key, family = self._family(frame, key)
        if family.needs_customary_dtypes and arguments.from_jax:
            return self._run(method, _with_customary_dtypes(arguments))
        if family.refusal is not None:
            raise Untraceable(family.refusal)
        misses: list[WrongGuess] = []
        for position, (variant, check) in enumerate(family.variants):
            if not variant.strays.unchanged() or any(map(variant.is_ruled_out_by, misses)):
                continue
            try:
                result = self._attempt(frame, family, position, variant, check)
            except WrongGuess as miss:
                misses.append(miss)
                continue
            if isinstance(method, str) and is_repeatable(frame, variant):
                self._last = method, Repeat(frame, variant)
            return result
        try:
            self._add_variant(method, frame, key, family)
            if family.needs_layouts and _layouts(arguments):
                return self._run(method, arguments)
            with trimmed_afterwards():
                return self._attempt(frame, family, 0, *family.variants[0])
        except (
            WrongGuess
        ) as miss:  # PyTorch and XLA rounded differently, or a host operator raised.
            raise Untraceable(f"a value at {miss.guards[-1].where} is not reproducible") from None
        except ModelError:
            if not (arguments.from_jax and any(spec[1] in _CUSTOMARY for spec in arguments.specs)):
                raise
            family.needs_customary_dtypes = True
        return self._run(method, _with_customary_dtypes(arguments))

    def _attempt(self, frame: Frame, family: _Family, at: int, variant: Variant, check: Any) -> Any:
        if check is not None:
            frame.strays = variant.trace.strays
            check(frame)
        try:
            result = variant.run(frame)
        except WrongGuess as miss:
            self.stats.guard_failures += 1
            log.info("the value read at %s has changed", miss.guards[-1].where)
            raise
        except Untraceable as error:
            family.refusal = str(error)
            raise
        if at:
            family.variants.insert(0, family.variants.pop(at))
        return result

    def _add_variant(self, method: Method, frame: Frame, key: Key, family: _Family) -> None:
        previous = self._last_key.get(key.method)
        reason = difference(previous, key) if previous and not family.variants else ""
        if family.variants:
            lines = family.variants[0][0].trace.guesses
            reason = (
                f"the value read at {lines[0]} changed" if lines else "a tensor changed its form"
            )
        self._last_key[key.method] = key
        # Each shape deserves its program. Other changes may go on for ever, so they are counted.
        shapes = key.method, frame.arguments.specs, key.modes
        if self._captures[shapes] >= self.options.max_variants:
            message = (
                f"calls with these shapes have needed max_variants={self.options.max_variants} "
                f"programs; this time {reason}. Pass a number that changes often as a 0-d tensor, "
                "and keep changing state in buffers"
            )
            family.refusal = message
            raise Untraceable(message)
        if reason:
            loud = self.stats.traces >= _QUIET_TRACES and self.stats.traces.bit_count() == 1
            log.log(logging.WARNING if loud else logging.INFO, "recompiling: %s", reason)
        try:
            trace = self.capture(method, frame, with_layouts=key.layouts is not None)
        except Untraceable as error:
            self._captures[shapes] += 1
            family.refusal = str(error)
            raise
        self._captures[shapes] += 1
        if trace.guesses:
            if self.options.strict:
                raise BridgeError(
                    f"the code at {trace.guesses[0]} depends on the value of a tensor, and "
                    "strict=True forbids specialising to it. Use torch.where or torch.cond there"
                )
            self.stats.specializations += 1
            log.info(
                "specialised to the values read at %s", ", ".join(dict.fromkeys(trace.guesses))
            )
        if key.layouts is None:
            family.needs_layouts |= _depends_on_layouts(trace, frame.given)
        variant = Variant(trace, self.compiler, frame, self.lock)
        family.variants.insert(0, (variant, OverlapCheck(trace) if trace.writes else None))

    def capture(self, method: Method, frame: Frame, with_layouts: bool = False) -> Trace:
        """Trace a call on its present values. The caller holds the lock."""
        arguments = frame.arguments
        device = frame.scan.device
        forms = []
        for tensor, (shape, dtype, requires_grad) in zip(arguments.tensors, arguments.specs):
            form = Form(tuple(shape), dtype, requires_grad, device=device)
            if isinstance(tensor, torch.Tensor):
                form = Form.of(tensor) if with_layouts else form._replace(device=tensor.device)
            forms.append(form._replace(requires_grad=requires_grad))

        def value_of(tensor: Any) -> torch.Tensor:
            if isinstance(tensor, torch.Tensor):
                return self.store.slot(tensor).value()
            return copy_to_torch(tensor, device)

        surroundings = frame.scan.surroundings
        function = self.function(method)
        self.stats.traces += 1
        return capture(
            Request(function, arguments, forms, surroundings, self.model, {}, value_of, frame.seed)
        )

    def _fall_back(
        self, failure: Exception, method: Method, arguments: Any, args: Any, kwargs: Any
    ) -> Any:
        """Eager PyTorch gives the result, or the very error that the user would get without us."""
        cause = failure.__cause__ if isinstance(failure, ModelError) else None
        distributed = self.store.placement.mesh is not None
        if self.options.strict or distributed or any(p.is_meta for p in self.model.parameters()):
            if cause is not None:
                raise located(cause, failure)  # type: ignore[arg-type]
            raise failure
        among_tensors = cause is not None and not arguments.from_jax
        if among_tensors and not any(isinstance(a, jax.Array) for a in arguments.tensors):
            arguments = None  # The model may want its NumPy arrays as they are.
        try:
            with program_mode():
                result = call_eagerly(self.function(method), self.store, arguments, args, kwargs)
        except Exception as error:
            if cause is None or type(error) not in (RuntimeError, IndexError):
                raise
            raise located(error, failure)  # type: ignore[arg-type]  # noqa: B904
        self.stats.eager_calls += 1
        reason = f"capture raised {cause!r}" if cause else str(failure)
        topic = reason.partition(";")[0]
        if topic not in self._warned:
            self._warned.add(topic)
            warnings.warn(
                f"this call of {type(self.model).__name__} runs in eager PyTorch, not in JAX: "
                f"{reason}. strict=True makes this an error",
                BridgeWarning,
                stacklevel=3,
            )
        return result


def _layouts(arguments: Arguments) -> Any:
    """The strides of the arguments, or None if all are as capture takes them to be."""
    layouts = [
        (number, tensor.stride(), tensor.storage_offset() > 0)
        for number, tensor in enumerate(arguments.tensors)
        if isinstance(tensor, torch.Tensor)
        and (not tensor.is_contiguous() or tensor.storage_offset())
    ]
    return tuple(layouts) or None


def _depends_on_layouts(trace: Trace, given: int) -> bool:
    """`contiguous` and `reshape` copy or not by the strides, which shows only through aliasing."""
    viewed = (result.view_of_input for result in trace.results if result.view_of_input is not None)
    sources = [*viewed, *(write.source for write in trace.writes)]
    return trace.reads_storage or any(source < given for source in sources)


def _with_customary_dtypes(arguments: Arguments) -> Arguments:
    arrays = [
        array.astype(_CUSTOMARY[dtype]) if dtype in _CUSTOMARY else array
        for array, (_, dtype, _) in zip(arguments.tensors, arguments.specs)
    ]
    args, kwargs, _ = arguments.rebuild(arrays)
    return Arguments(tuple(args), kwargs)
