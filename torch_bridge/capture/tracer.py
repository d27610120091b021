"""Records the operators that reach PyTorch's dispatcher, below autograd and autocast."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch._subclasses import fake_tensor
from torch.utils._python_dispatch import TorchDispatchMode

from torch_bridge.capture import control_flow, masked_writes, mutation, special
from torch_bridge.capture.inputs import Inputs
from torch_bridge.capture.recorder import Recorder
from torch_bridge.capture.values import really
from torch_bridge.errors import BridgeError, Untraceable
from torch_bridge.ir.graph import spec_of
from torch_bridge.ir.schemas import draws_numbers, map_tensors, schema_of, tensors_in
from torch_bridge.ops.registry import has_rule, own_decomposition

_UNRECORDED = ("prim", "profiler")
_NEEDS_VALUES = (fake_tensor.DynamicOutputShapeException, fake_tensor.DataDependentOutputException)


class Tracer(TorchDispatchMode):
    """Gives each operator a rule if it has one, else a decomposition, else a place on the host."""

    supports_higher_order_operators = True

    def __init__(self, recorder: Recorder, inputs: Inputs) -> None:
        super().__init__()
        self.recorder, self.inputs = recorder, inputs
        self.reads_storage = False  # Whether the graph depends on the strides of an input.
        self.failed_at: tuple[BaseException, str] | None = None
        self._paused = False
        self._decomposing: list[Any] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # The wrapper that this would add imports dynamo, which takes seconds.

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Inside, operators give their results' shapes and record nothing."""
        before, self._paused = self._paused, True
        try:
            yield
        finally:
            self._paused = before

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._paused or func.namespace in _UNRECORDED:
            return func(*args, **kwargs)
        with torch._C.DisableTorchFunction():
            if not self._decomposing:
                self.recorder.here = self.recorder.origin()
            if not isinstance(func, torch._ops.OpOverload):
                return control_flow.record(self, func, args, kwargs)
            if func in special.CONSTANTS:
                return special.lift(self, args[0])
            named = map_tensors(self.inputs.stand_in, schema_of(func).bind(args, kwargs))
            try:
                return self.call(func, named)
            except Exception as error:
                self.failed_at = error, self.recorder.here["where"]
                raise

    def call(self, operator: Any, named: dict[str, Any]) -> Any:
        """Record an operator on traced tensors, and return its traced results."""
        schema = schema_of(operator)
        if named.get("generator") is not None:
            raise Untraceable(
                f"the code at {self.recorder.here['where']} draws from a torch.Generator of its "
                "own. Draw the numbers outside the model, or use the global generator"
            )
        if str(named.get("device")) == "meta":
            named["device"] = torch.device("cpu")
        args, kwargs = schema.arrange(named)
        if schema.is_view and not isinstance(args[0], torch.Tensor):
            args[0] = special.lift_number(self, args[0])
        if operator in special.HANDLERS:
            return special.HANDLERS[operator](self, *args, **kwargs)
        if operator is torch.ops.aten.index.Tensor and masked_writes.applies(args[1]):
            with self._inside(operator):
                return masked_writes.values_gradient(*args)
        if schema.is_composite and (
            schema.is_view or schema.written or not has_rule(operator, args, kwargs)
        ):
            with self._inside(operator):
                return operator.decompose(*args, **kwargs)
        if schema.written:
            return mutation.record_write(self, operator, named)
        result, guessed = self.shapes(operator, args, kwargs)
        if result is not None and not isinstance(result, (torch.Tensor, list, tuple)):
            return result  # A question about shapes or strides.
        if schema.is_view:
            return mutation.record_view(self, operator, args, kwargs, result)
        if not self._decomposing:
            special.require_normal_scalars(self, args, result)
        if has_rule(operator, args, kwargs):
            return self.record(operator, args, kwargs, result, guessed)
        decomposed = self.decompose(operator, args, kwargs)
        if decomposed is NotImplemented:
            return self.record(operator, args, kwargs, result, guessed, host=True)
        return self._conform(decomposed, result)

    def record(
        self, operator: Any, args: Any, kwargs: Any, result: Any, guessed: bool = False, **meta: Any
    ) -> Any:
        """Append one node, and bind `result` to it."""
        recorder = self.recorder
        if isinstance(operator, torch._ops.OpOverload) and schema_of(operator).is_seeded:
            named = schema_of(operator).bind(args, kwargs)
            if draws_numbers(operator, named):
                meta.setdefault("stream", recorder.stream())
        args, kwargs = recorder.nodes((args, kwargs))
        node = recorder.emit(operator, args, kwargs, spec_of(result), **meta)
        if guessed and node.meta["varies"]:
            node.meta["guess"] = True
            recorder.guesses.append(recorder.here["where"])
        return recorder.bind(result, node)

    def shapes(self, operator: Any, args: Any, kwargs: Any) -> tuple[Any, bool]:
        """Unbound results for a call, and whether their shapes depend on the values."""
        try:
            result, guessed = operator(*args, **kwargs), False
        except BridgeError:
            raise
        except Exception as error:
            guessed = isinstance(error, _NEEDS_VALUES)
            result = self._real_shapes(operator, args, kwargs, error)
        for tensor in tensors_in(result):
            if tensor.layout is not torch.strided or tensor.is_quantized:
                raise Untraceable(f"{operator} gives a sparse or quantized tensor")
        return result, guessed

    def _real_shapes(self, operator: Any, args: Any, kwargs: Any, error: Exception) -> Any:
        """Run the real kernel: it has no shape function, or it gives a better error than that."""
        recorder = self.recorder
        try:
            args, kwargs = recorder.evaluate(recorder.nodes((args, kwargs)), recorder.here["where"])
        except Untraceable:
            if isinstance(error, _NEEDS_VALUES):
                raise
            if not isinstance(error, fake_tensor.UnsupportedOperatorException):
                raise error from None
            with really():
                args, kwargs = map_tensors(
                    lambda t: torch.zeros(t.shape, dtype=t.dtype), (args, kwargs)
                )
        with really():
            real = operator(*args, **kwargs)
            if real is not None and not isinstance(real, (torch.Tensor, list, tuple)):
                raise Untraceable(f"{operator} reads the values of a tensor into Python")
            if any(t.layout is not torch.strided or t.is_quantized for t in tensors_in(real)):
                raise Untraceable(f"{operator} gives a sparse or quantized tensor")
            return map_tensors(recorder.blank_like, real)

    def decompose(self, operator: Any, args: Any, kwargs: Any) -> Any:
        """Record an operator as others, or return NotImplemented."""
        if operator in self._decomposing:
            return NotImplemented
        schema = schema_of(operator)
        for function in (own_decomposition(operator), decomposition_table.get(operator)):
            if function is None:
                continue
            own = function is own_decomposition(operator)
            given = {
                k: v
                for (k, default), v in zip(schema.keywords, kwargs.values())
                if own or v is not default
            }
            try:
                with self._inside(operator):
                    result = function(*args, **given)
            except BridgeError:
                raise
            except (NotImplementedError, AssertionError, TypeError, RuntimeError):
                if own:
                    raise
                continue  # PyTorch's decompositions cover fewer cases than its kernels.
            if result is not NotImplemented:
                return result
        return NotImplemented

    @contextlib.contextmanager
    def _inside(self, operator: Any) -> Iterator[None]:
        self._decomposing.append(operator)
        try:
            with self:
                yield
        finally:
            self._decomposing.pop()

    def _conform(self, decomposed: Any, result: Any) -> Any:
        """Give a decomposition's values the dtypes, strides and separate memory of the kernel's."""
        if isinstance(decomposed, (list, tuple)) and isinstance(result, (list, tuple)):
            parts = [self._conform(*pair) for pair in zip(decomposed, result)]
            return parts if isinstance(result, list) else tuple(parts)
        if not isinstance(decomposed, torch.Tensor) or result is None:
            return None
        if decomposed.shape != result.shape:
            result = self.recorder.blank(decomposed.shape, None, result.dtype, result.device)
        return self.recorder.bind(result, mutation.cast(self, decomposed, result.dtype))
