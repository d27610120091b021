"""Decides for each of torch's functions whether it waits for a program, or runs in PyTorch now."""

import collections
import contextlib
import math
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from torch_bridge.compat import torch_private
from torch_bridge.drivers.calling.breaks.flow import Flow, Run
from torch_bridge.drivers.calling.breaks.frames import Frames, Kind
from torch_bridge.drivers.calling.breaks.journal import Journal
from torch_bridge.drivers.calling.breaks.pending import IN_CPP, Pending, promise_of, root_of
from torch_bridge.drivers.calling.outline import Outline, form_of, outline_of
from torch_bridge.drivers.calling.steps import Operands, Step, writes_by_name
from torch_bridge.errors import BridgeError, Untraceable
from torch_bridge.ir.schemas import map_tensors, tensors_in
from torch_bridge.ops.registry import revision
from torch_bridge.signature.arguments import Arguments, require_plain
from torch_bridge.signature.objects import public_attributes
from torch_bridge.signature.subclasses import can_have_parts, has_parts
from torch_bridge.stages import Core
from torch_bridge.stages.key import is_intercepted, present_casts

FEWEST_ELEMENTS = 2**16  # PyTorch is done with fewer before a program would have started.
_MOST_OUTLINES = 2**14
_Tensor: Any = Tensor
_FIELDS = ("shape", "dtype", "ndim", "layout", "is_cuda", "is_sparse", "is_nested", "is_quantized")
_OF_THE_DEVICE = {_Tensor.device.__get__, _Tensor.is_meta.__get__, _Tensor.is_cpu.__get__}
_QUESTIONS = {
    *(getattr(Tensor, name).__get__ for name in _FIELDS), *_OF_THE_DEVICE, Tensor.size, Tensor.dim,
    Tensor.stride, Tensor.numel, torch.numel, Tensor.__len__, Tensor.is_contiguous,
    Tensor.element_size, Tensor.is_floating_point, torch.is_floating_point, Tensor.is_complex,
    torch.is_complex,
}  # fmt: skip
_OF_A_WEIGHT = {_Tensor.requires_grad.__get__, _Tensor.is_leaf.__get__, _Tensor.grad.__get__}
_LENDING = {Tensor.numpy, Tensor.__array__, Tensor.__dlpack__, Tensor.data_ptr}
_INDEXING = {Tensor.__getitem__, Tensor.__setitem__}
_OBSERVING = {Tensor.register_hook, Tensor.retain_grad, torch.autograd.grad}


class Breaks(TorchFunctionMode):
    """The mode of one call."""

    def __init__(self, core: Core, arguments: Arguments | None, run: Run) -> None:
        super().__init__()
        self._core, self._name_of, self._frames = core, core.store.name_of, Frames(self._around)
        self.flow = Flow(core, run, Journal(core, arguments), self._frames)
        self._outlines = core.variants.setdefault(Outline, collections.OrderedDict())
        self._products = core.variants.setdefault(Step, {})  # By function, whether it has one.
        self._lent: weakref.WeakSet[Any] = weakref.WeakSet()
        self._saving = torch_private.saving_hooks(True)
        self._seed: int | None = torch.initial_seed()  # None once the model has touched it.

    def call(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """The function's result. If it raises, the state is as it was."""
        flow = self.flow
        try:
            with self, self._frames:
                result = function(*args, **kwargs)
            flow.need_all(is_last=True)
        except BaseException as error:
            if isinstance(error, RuntimeError) and "Cannot access data pointer" in str(error):
                flow.refusal = IN_CPP
            with flow.own_work():
                flow.failure = BridgeError("this tensor belongs to a call that has failed")
                flow.journal.roll_back()
            raise
        return result

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _QUESTIONS and args:
            if type(args[0]) is Pending:
                with torch_private.no_function_modes():
                    return func(*args, **kwargs)
            if func in _OF_THE_DEVICE and self._name_of(args[0]) and args[0].is_meta:
                return func(torch.empty(0, device="cpu"))
            return func(*args, **kwargs)
        if func in _OF_A_WEIGHT and self._name_of(args[0]):
            return func(*args)
        operands = Operands(args, kwargs)
        if operands.tensors:
            with self.flow.lock:
                if (result := self._deferred(func, operands)) is not NotImplemented:
                    return result
                args, kwargs = self._prepared(func, operands.tensors, args, kwargs)
        return func(*args, **kwargs)

    def _deferred(self, func: Any, operands: Operands) -> Any:
        tensors = operands.tensors
        if not (operands.is_plain and all(map(self._is_taken, tensors)) and self._is_undisturbed()):
            return NotImplemented
        if operands.has_list and func in _INDEXING:  # Each other list would be another program.
            return NotImplemented
        is_light, kind = all(map(self._is_light, tensors)), (func, len(tensors))
        if is_light and self._products.get(kind) is False:
            return NotImplemented
        step = Step(func, operands.form, torch.is_grad_enabled(), present_casts())
        outline = self._outline(step, operands)
        if is_light:
            self._products[kind] = self._products.get(kind) or bool(outline and outline.has_product)
        if outline is None or (is_light and not outline.has_product):
            return NotImplemented
        if outline.is_random and self._seed != torch.initial_seed():
            return NotImplemented
        for number, tensor in enumerate(tensors):
            if self._is_lent(root_of(tensor)):  # NumPy may change it before the program has run.
                if outline.written or any(part and part.base == number for part in outline.parts):
                    return NotImplemented
                self.flow.need([tensor] if type(tensor) is Pending else ())
                tensors[number] = tensor.clone()
        return self.flow.defer(step, operands, outline)

    def _is_taken(self, tensor: Tensor) -> bool:
        return _is_plain(tensor) or (has_parts(tensor) and self._name_of(tensor) is not None)

    def _is_undisturbed(self) -> bool:
        """Whether no mode or hook that the model has set would miss a step that waits."""
        return (
            self._frames.is_watching
            and not is_intercepted()
            and torch_private.saving_hooks(True) == self._saving
            and torch.is_inference_mode_enabled() == self.flow.is_inference
        )

    def _is_light(self, tensor: Tensor) -> bool:
        if type(tensor) is Pending or self._name_of(tensor) is not None:
            return False
        return math.prod(tensor.shape) < FEWEST_ELEMENTS and not self.flow.queue.reaches(tensor)

    def _is_lent(self, tensor: Tensor) -> bool:
        if type(tensor) is not Tensor:  # A parameter may lie in a mapped file.
            return False
        storage = tensor.untyped_storage()
        return storage in self._lent or not (storage.resizable() or storage in self.flow.made)

    def _outline(self, step: Step, operands: Operands) -> Outline | None:
        forms = tuple(
            [promise_of(x).form if type(x) is Pending else form_of(x) for x in operands.tensors]
        )
        wholes = {n: x for n, x in enumerate(operands.tensors) if can_have_parts(type(x))}
        kinds = tuple([(n, type(x), self._name_of(x)) for n, x in wholes.items()])
        key = step, forms, kinds, repr(operands.numbers), torch.get_default_dtype(), revision()
        if (outline := self._outlines.get(key, NotImplemented)) is NotImplemented:
            with self.flow.own_work(), torch.inference_mode(False):
                given = [wholes.get(number, form) for number, form in enumerate(forms)]
                outline = self._outlines[key] = outline_of(step, given, operands.numbers)
            if len(self._outlines) > _MOST_OUTLINES:
                self._outlines.popitem(last=False)
        return outline

    def _prepared(self, func: Any, tensors: Sequence[Tensor], args: Any, kwargs: Any) -> Any:
        """The arguments of a step that PyTorch runs, with their present values."""
        flow, written = self.flow, tensors_in(kwargs.get("out"))
        if writes_by_name(func) or kwargs.get("inplace"):
            written += tensors_in(args[:1])
        # It may change their shapes or their memory, too.
        tensors = [*tensors, *(view for x in written for view in flow.views_of(x))]
        if not all(map(_is_plain, tensors)):  # There is no telling what memory those have.
            flow.need_all()
        elif any(type(x) is Pending or flow.queue.reaches(x) for x in tensors):
            flow.need(tensors)
        if func in _OBSERVING:
            _require_whole_gradient(flow, tensors_in(args[func is torch.autograd.grad :][:1]))
        if func in _LENDING and _is_plain(tensors[0]):
            self._lent.add(tensors[0].untyped_storage())
        state = [tensor for tensor in tensors if self._name_of(tensor) is not None]
        if written or state:
            with flow.own_work():
                flow.journal.keep([*written, *(x for x in state if type(x) is Tensor)])
                if any(x.is_meta and self._name_of(x) for x in written):
                    raise _on_the_devices(f"{func.__name__} writes to one of them")
                if any(tensor.is_meta for tensor in state):
                    return map_tensors(flow.with_values, (args, kwargs))
        return args, kwargs

    @contextlib.contextmanager
    def _around(self, kind: Kind) -> Iterator[None]:
        if kind is Kind.MISSED:
            self.flow.refuse(
                "after a break, an autograd.Function is applied out of sight: by C code such as "
                "functools.partial, or under a profiler. Call its apply from a Python function"
            )
        self.flow.need_all()
        if kind is Kind.SEEDS:
            self._seed = None
        if kind is not Kind.WRAPS or self not in torch_private.function_modes():
            yield
            return
        with self.flow.own_work():
            if self._core.store.ahead():
                raise _on_the_devices("a transform, a checkpoint or an autograd.Function follows")
            self.flow.journal.keep(x for x in self._core.model.buffers())
        above = []
        while (mode := torch_private.pop_function_mode()) is not self:
            above.append(mode)
        _push(*reversed(above))
        try:
            yield
        finally:
            above = [torch_private.pop_function_mode() for _ in above]
            _push(self, *reversed(above))


def _push(*modes: Any) -> None:
    for mode in modes:
        torch_private.push_function_mode(mode)


def _is_plain(tensor: Tensor) -> bool:
    if type(tensor) is Pending:
        return True
    try:
        require_plain(tensor)
    except Untraceable:
        return False
    is_marked = type(tensor) is Tensor and vars(tensor) and public_attributes(tensor)
    return not (is_marked or tensor.is_conj() or tensor.is_neg())


def _on_the_devices(what: str) -> BridgeError:
    return BridgeError(
        f"the model's weights are only on the devices, and after a break {what}, in PyTorch. "
        "Call write_back() first"
    )


def _require_whole_gradient(flow: Flow, tensors: Sequence[Tensor]) -> None:
    if any(x.requires_grad and id(x) in flow.late and flow.late[id(x)]() is x for x in tensors):
        flow.refuse(
            "in a call with breaks, the gradient of a view cannot be observed once a program has "
            "read the view. Register the hook or call retain_grad() before that, or use a clone"
        )
