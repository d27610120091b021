"""Sees the operators that reach PyTorch's dispatcher, below autograd and autocast."""

from typing import Any

import torch

from torch_bridge.capture import (
    counts,
    cuda_layers,
    masked_writes,
    mutation,
    picks,
    special,
    subclass_code,
)
from torch_bridge.capture.tracer import Tracer
from torch_bridge.capture.witness import LookingAway
from torch_bridge.compat import torch_private
from torch_bridge.errors import Untraceable
from torch_bridge.ir.schemas import map_tensors, schema_of
from torch_bridge.ops import cuda_kernels
from torch_bridge.ops.registry import has_rule
from torch_bridge.signature.subclasses import can_have_parts
from torch_bridge.xla import passing, signals

_UNRECORDED = ("prim", "profiler")
_CAST = torch.ops.aten._to_copy.default
_DETACH = torch.ops.aten.detach.default
_SQUEEZES = (torch.ops.aten.squeeze, torch.ops.aten.squeeze_copy)


def _guard_squeezed(x: torch.Tensor, dims: Any = None) -> None:
    """Here alone, torch's short cut for a size of 1 is another result."""
    dims = range(x.ndim) if dims is None else [dims] if isinstance(dims, int) else dims
    for dim in dims if x.ndim else ():
        bool(x.size(dim) == 1)


class Dispatcher(Tracer):
    """Gives each operator a rule if it has one, else a decomposition, else a place on the host."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._paused or func.namespace in _UNRECORDED:
            return func(*args, **kwargs)
        if any(map(can_have_parts, types)):
            return subclass_code.call_operator(self, func, types, args, kwargs)
        with LookingAway(), torch_private.no_function_modes():
            if not self._decomposing:
                if func is not _DETACH:  # Autograd detaches in places that cannot take an error.
                    signals.stop_point()
                    passing.pause()
                self.recorder.here = self.recorder.origin()
            if not isinstance(func, torch_private.Overload):
                raise Untraceable(f"the higher-order operator {func} has no rule")
            if func in special.CONSTANTS:
                return special.lift(self, args[0])
            named = map_tensors(self.inputs.stand_in, schema_of(func).bind(args, kwargs))
            try:
                return self.call(func, named)
            except Exception as error:
                self.failed_at = error, self.recorder.here["where"]
                raise

    def call(self, operator: Any, named: dict[str, Any]) -> Any:
        schema = schema_of(operator)
        if named.get("generator") is not None:
            raise Untraceable(
                f"the code at {self.recorder.here['where']} draws from a torch.Generator of its "
                "own. Draw the numbers outside the model, or use the global generator"
            )
        if str(named.get("device")) == "meta":
            named["device"] = torch.device("cpu")
        args, kwargs = schema.arrange(named)
        # vmap casts a Python number as if it were a tensor.
        if (schema.is_view or operator is _CAST) and not isinstance(args[0], torch.Tensor):
            args[0] = special.lift_number(self, args[0])
        if operator in special.HANDLERS:
            return special.HANDLERS[operator](self, *args, **kwargs)
        if operator in cuda_layers.HANDLERS and not has_rule(operator, args, kwargs):
            return cuda_layers.HANDLERS[operator](self, operator, named)
        if operator in cuda_kernels.OPERATORS and not has_rule(operator, args, kwargs):
            return self.decompose(operator, args, kwargs)
        if operator is torch.ops.aten.index.Tensor and masked_writes.applies(args[1]):
            with self._inside(operator):
                return masked_writes.values_gradient(*args)
        if operator is torch.ops.aten.index.Tensor and picks.are_mixed(args[1]):
            with self._inside(operator):
                return picks.at_mixed(*args)
        if self.recorder.pads and operator in counts.HANDLERS and operator not in self._decomposing:
            with self._inside(operator):
                counted = counts.HANDLERS[operator](self, *args, **kwargs)
            if counted is not NotImplemented:
                return counted
        if self.recorder.pads and operator.overloadpacket in _SQUEEZES:
            _guard_squeezed(*args)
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
        if has_rule(operator, args, kwargs):
            return self.record(operator, args, kwargs, result, guessed)
        decomposed = self.decompose(operator, args, kwargs)
        if decomposed is NotImplemented:
            return self.record(operator, args, kwargs, result, guessed, host=True)
        return self._conform(decomposed, result)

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
