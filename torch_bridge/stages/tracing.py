"""The one way from a call to its trace."""

import dataclasses
import types
from collections.abc import Callable, Mapping
from typing import Any

import jax
import torch

from torch_bridge.capture.inputs import Form
from torch_bridge.capture.trace import ModelError, Request, Trace
from torch_bridge.capture.values import concrete
from torch_bridge.errors import BridgeError, Untraceable
from torch_bridge.ir.sizes import Sizes
from torch_bridge.ops.axes import resized
from torch_bridge.passes.pipeline import IN_FORWARD, chosen
from torch_bridge.signature.code import tests_exact_type
from torch_bridge.stages.call import Call, Method, resolve
from torch_bridge.stages.layout.inputs import note_layouts
from torch_bridge.stages.layout.settling import settle
from torch_bridge.state.convert import copy_to_torch
from torch_bridge.xla import passing, signals
from torch_bridge.xla.stats import log

# What JAX's 32-bit mode makes of PyTorch's indices, and NumPy of its floats.
_CUSTOMARY = {torch.int32: torch.int64, torch.float64: torch.float32}


Forms = Mapping[int, Form]  # By number, the inputs that look different to the model than they are.


def trace(
    call: Call,
    forms: Forms | None = None,
    *,
    method: Method | None = None,
    has_values: bool = True,
    recovers: bool = False,
    symbols: Any = None,
    edit: Callable[["Capture"], Trace] = lambda capture: capture(),
) -> Trace:
    """Capture a call, padded if it has symbols or has missed a guard on a value.

    Args:
        call: It takes over the trace's strays, dtypes and sizes.
        forms: The inputs that are to look different.
        method: A function around the call's method, to run in its place.
        has_values: Whether the model's code may read the values of tensors.
        recovers: Whether the caller has another way, and so wants a failure as a `ModelError`.
        symbols: Those of `forms`, if they have symbolic sizes, which then stay in the graph.
        edit: Gives the trace before it is padded. It may capture several, and may be run twice.
    """
    core = call.core
    capture = Capture(call, forms or {}, method or call.method, has_values, symbols)
    found, exact = _padded(capture, edit) if call.varying.point or call.misses else (None, {})
    if found is None:
        try:
            found = edit(capture)
        except ModelError as failure:
            if recovers:
                raise
            raise failure.located() from failure.__cause__
        if point := call.varying.point:
            found.sizes = Sizes([["==", *entry] for entry in point.items()], frozenset(point))
    for name, reason in exact.items():
        log.info("the program is exact in %s: %s", name, reason)
    call.follow(found)
    settle(call, found)
    if signals.have_run():  # A handler may have changed the model since the key was made.
        core.scanner.confirm(call.scan)
    if found.guesses and core.options.strict:
        raise BridgeError(
            f"the code at {found.guesses[0]} depends on the value of a tensor, and strict=True "
            "forbids specialising to it. Use torch.where or torch.cond there"
        )
    if core.placement.mesh is not None and symbols is None:
        note_layouts(call, found)
    return found


@dataclasses.dataclass
class Capture:
    """The arguments of `trace`. Called, it captures with some of them changed."""

    call: Call
    forms: Forms
    method: Method
    has_values: bool
    symbols: Any

    @property
    def pads(self) -> bool:
        """Whether the call's own symbols are shown to the model."""
        return self.symbols is not None and self.symbols.pads

    def __call__(self, **changes: Any) -> Trace:
        """If the model fails on loose arguments, it gets PyTorch's usual dtypes."""
        own = dataclasses.replace(self, **changes)
        call = own.call
        forms = {number: call.form(number) for number in range(call.given)} | dict(own.forms)
        for (number, axis), name in call.varying.axes.items() if own.pads else ():
            shape = resized(forms[number].shape, axis, own.symbols.sizes[name])
            forms[number] = forms[number]._replace(shape=shape)
        usual = {n: _CUSTOMARY[forms[n].dtype] for n in call.loose if forms[n].dtype in _CUSTOMARY}
        try:
            return own._attempt(forms, {})
        except ModelError:
            if not usual:
                raise
            return own._attempt(forms, usual)

    def _attempt(self, forms: dict[int, Form], retyped: dict[int, torch.dtype]) -> Trace:
        call, core, varying = self.call, self.call.core, self.call.varying
        forms = forms | {n: forms[n]._replace(dtype=dtype) for n, dtype in retyped.items()}

        def value_of(number: int, tensor: Any) -> torch.Tensor:
            """An argument is cut or repeated to the sizes that the model is shown."""
            if isinstance(tensor, jax.ShapeDtypeStruct):
                raise Untraceable("the model reads the values of its input. Pass real arrays")
            own, device = isinstance(tensor, torch.Tensor), call.scan.device
            value = core.store.slot(tensor).value() if own else copy_to_torch(tensor, device)
            for axis, size in enumerate(
                map(concrete, forms[number].shape if number in forms else ())
            ):
                if size != value.shape[axis]:
                    positions = torch.arange(size, device=value.device) % value.shape[axis]
                    value = value.index_select(axis, positions)
            return value

        pads = self.pads
        request = Request(
            resolve(core.model, self.method),
            varying.shown(call.arguments) if pads else call.arguments, call.scan.surroundings,
            core.model, forms, value_of if self.has_values else None, call.seed, self.symbols,
            core.placement.agreed, varying.attributes if pads else {},
        )  # fmt: skip
        core.stats.traces += 1
        found = call.capture(request)
        found.retyped = retyped
        return found


def _padded(
    capture: Capture, edit: Any, generic: bool = True
) -> tuple[Trace | None, dict[str, str]]:
    """A trace for all the calls of a bucket if there is one, and why it is exact in some symbols.

    Whatever goes wrong here, the exact trace either works or fails as the model would.
    """
    from torch_bridge.capture.symbols import Symbols  # Its imports take seconds.
    from torch_bridge.passes.padding.trace import pad_trace

    call, varying = capture.call, capture.call.varying
    functions = (x for x in call.scan.surroundings.reached if type(x) is types.FunctionType)
    # torch's loops name a type only in the messages of their errors.
    functions = (x for x in functions if not str(x.__module__).startswith("torch._higher_order"))
    if asking := next((x for x in functions if tests_exact_type(x.__code__)), None):
        reason = f"{asking.__qualname__} may compare type() with int or float. Use isinstance"
        return None, dict.fromkeys(varying.point, reason)
    is_sure = call.core.options.strict or not capture.has_values  # No guard may fail.
    symbols = Symbols(True, call.misses > 0 and capture.has_values, generic)
    for name, value in varying.point.items():
        symbols.add(name, value, 1 if name in varying.tops else None)
    target = call.core.compiler.target()
    try:
        found = edit(dataclasses.replace(capture, symbols=symbols))
        if found.backward is not None and found.backward.error is not None:
            raise found.backward.error
        if not symbols.are_valid():
            return _padded(capture, edit, generic=False)
        skips_rows = "live_rows" in chosen(target, call.core.options, added=IN_FORWARD)
        misses = None if is_sure else call.misses
        with passing.aside():
            found, exact = pad_trace(found, symbols, varying.tops, misses, skips_rows)
    except Exception as error:
        if not symbols.is_true:
            return _padded(capture, edit, generic=False)
        cause = error.__cause__ if isinstance(error, ModelError) else error
        log.debug("the trace with symbols failed", exc_info=True)
        return None, dict.fromkeys(symbols.point, f"a trace with symbols raised {cause!r}")
    return (None if exact.keys() == symbols.point.keys() else found), exact
