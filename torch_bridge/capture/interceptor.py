"""Sees calls of torch's functions, to swap in stand-ins and catch what skips the dispatcher."""

import dataclasses
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from torch_bridge.capture import (
    averaging,
    backward,
    control_flow,
    padded_encoder,
    parallel,
    rewritten,
    skipped_mask,
    subclass_code,
    transforms,
    whole,
)
from torch_bridge.capture.counts import MOST_LISTED
from torch_bridge.capture.disguise import disguised, undisguised
from torch_bridge.capture.recorder import alias_of
from torch_bridge.capture.tracer import Tracer
from torch_bridge.capture.values import concrete, really
from torch_bridge.compat import torch_private, torch_transforms
from torch_bridge.errors import Untraceable
from torch_bridge.ir.graph import SYMBOLIC
from torch_bridge.ir.schemas import map_tensors, tensors_in

_Tensor: Any = Tensor
_REFUSED = {
    Tensor.numpy: "converts a tensor to NumPy",
    Tensor.__array__: "converts a tensor to NumPy",
    Tensor.__dlpack__: "hands a tensor to another library",
    Tensor.data_ptr: "reads the address of a tensor",
    Tensor.untyped_storage: "reads the storage of a tensor",
    Tensor.__repr__: "prints a tensor",
    Tensor.retain_grad: "keeps the gradient of an intermediate tensor",
}
_REFUSED_IN_FORWARD = {
    Tensor.backward: "calls backward()",
    torch.autograd.backward: "calls backward()",
    _Tensor.grad.__get__: "reads .grad",
    _Tensor.grad.__set__: "sets .grad",
}
_RESHAPES = (
    Tensor.contiguous, Tensor.flatten, Tensor.reshape, Tensor.reshape_as, torch.flatten,
    torch.reshape, torch.nn.functional.linear,
)  # fmt: skip
_FROM_DATA = {torch.tensor: 0, torch.as_tensor: 0, torch.asarray: 0, Tensor.new_tensor: 1}


class Interceptor(TorchFunctionMode):
    """The model's code keeps its real tensors; every torch function gets their stand-ins."""

    def __init__(self, tracer: Tracer) -> None:
        super().__init__()
        self.tracer = tracer
        self.in_backward = False
        self._averages = averaging.Averages()
        self.refusal: Untraceable | None = None  # Kept, in case the model's code swallows it.

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        inputs, pads = self.tracer.inputs, self.tracer.recorder.pads
        try:
            args = map_tensors(inputs.stand_in, args)
            kwargs = map_tensors(inputs.stand_in, kwargs) if kwargs else {}
            if pads:
                args, kwargs = undisguised((args, kwargs))
            handler = _HANDLERS.get(func)
            if handler in (None, Interceptor._reshape) and subclass_code.has_say(types):
                result = subclass_code.call_function(self.tracer, func, types, args, kwargs)
            else:
                result = handler(self, func, args, kwargs) if handler else func(*args, **kwargs)
        except Untraceable as error:
            self.refusal = self.refusal or type(error)(*error.args)
            raise
        return inputs.original(disguised(result) if pads else result)

    def _refuse(self, func: Any, args: Any, kwargs: Any) -> Any:
        if self.in_backward and func in _REFUSED_IN_FORWARD:
            return func(*args, **kwargs)
        action = _REFUSED.get(func) or _REFUSED_IN_FORWARD[func]
        raise Untraceable(f"the code at {self.tracer.recorder.origin()['where']} {action}")

    def _get_grad(self, func: Any, args: Any, kwargs: Any) -> Any:
        """`module.to()` converts gradients too, but `_set_data` allows it to convert nothing."""
        if sys._getframe(2).f_code is torch_private.apply_to_tensors.__code__:
            return None
        return self._refuse(func, args, kwargs)

    def _dim(self, func: Any, args: Any, kwargs: Any) -> Any:
        padded_encoder.follow_nested_path(sys._getframe(2))
        return func(*args, **kwargs)

    def _expand(self, func: Any, args: Any, kwargs: Any) -> Any:
        return skipped_mask.as_in_eager(sys._getframe(2), func(*args, **kwargs))

    def _inner_gradient(self, func: Any, args: Any, kwargs: Any) -> Any:
        outputs, inputs = map(tensors_in, args[:2])
        if not any(map(torch_transforms.is_wrapper, outputs)):
            original = self.tracer.inputs.original
            backward.require_reached_through_stand_ins(self.tracer, outputs, map(original, inputs))
        with torch.autograd.set_multithreading_enabled(False), self:
            return whole.body_of(func)(*args, **kwargs)

    def _custom_function(self, func: Any, args: Any, kwargs: Any) -> Any:
        """An `autograd.Function` inside a transform. Its methods are the model's code too."""
        with self:
            return torch_transforms.dispatch(func, args, kwargs)

    def _open_range(self, func: Any, args: Any, kwargs: Any) -> Any:
        parallel.require_no_reducer()
        return func(*args, **kwargs)

    def _whole(self, func: Any, args: Any, kwargs: Any) -> Any:
        return whole.call(self.tracer, func, args, kwargs)

    def _multi_head_attention(self, func: Any, args: Any, kwargs: Any) -> Any:
        """A mode is off inside a function that it has seen, and this one calls attention."""
        switches = torch.backends.cuda
        if not (switches.flash_sdp_enabled() or switches.mem_efficient_sdp_enabled()):
            return func(*args, **kwargs)  # The way to ask for a second derivative.
        with self:
            return whole.body_of(func)(*args, **kwargs)

    def _address(self, func: Any, args: Any, kwargs: Any) -> Any:
        """`flatten_parameters` arranges memory for cuDNN, unless the weights share an address."""
        if sys._getframe(2).f_code.co_qualname.startswith("RNNBase.flatten_parameters"):
            return 0
        return self._refuse(func, args, kwargs)

    def _on_value(self, func: Any, args: Any, kwargs: Any) -> Any:
        recorder = self.tracer.recorder
        recorder.here = recorder.origin()
        with torch_transforms.no_transforms():
            value = recorder.read_value(transforms.untracked(args[0]))
            with really():
                return func(value, *args[1:], **kwargs)

    def _format(self, func: Any, args: Any, kwargs: Any) -> Any:
        """A float in a text is a log. It would be another program for each call."""
        node = self.tracer.recorder.node(transforms.innermost(args[0]))
        if args[0].is_floating_point() and node.meta["varies"]:
            return self._refuse(Tensor.__repr__, args, kwargs)
        return self._on_value(func, args, kwargs)

    def _to_list(self, func: Any, args: Any, kwargs: Any) -> Any:
        recorder, (tensor,) = self.tracer.recorder, args
        as_symbols = recorder.pads and recorder.symbols.items and tensor.ndim == 1
        if as_symbols and tensor.shape[0] <= MOST_LISTED:
            return [entry.item() for entry in tensor.unbind()]
        return self._on_value(func, args, kwargs)

    def _rewritten(self, func: Any, args: Any, kwargs: Any) -> Any:
        if self.tracer.recorder.pads:
            return rewritten.FUNCTIONS[func](func, *args, **kwargs)
        return func(*args, **kwargs)

    def _reshape(self, func: Any, args: Any, kwargs: Any) -> Any:
        """`LenientShapeEnv` knows this frame."""
        return func(*args, **kwargs)

    def _layout(self, func: Any, args: Any, kwargs: Any) -> Any:
        package = str(sys._getframe(2).f_globals.get("__name__")).partition(".")[0]
        if self.tracer.recorder.pads and package not in ("torch", "torch_bridge"):
            self.tracer.recorder.symbols.reads_layouts = True
        return func(*args, **kwargs)

    def _to_float(self, func: Any, args: Any, kwargs: Any) -> Any:
        return self._averages.note(sys._getframe(2), *args) or func(*args, **kwargs)

    def _batch_norm(self, func: Any, args: Any, kwargs: Any) -> Any:
        return self._averages.batch_norm(func, *args, **kwargs)

    def _numpy(self, func: Any, args: Any, kwargs: Any) -> Any:
        varies = self.tracer.recorder.node(args[0]).meta["varies"]
        exact = not (args[0].is_floating_point() or args[0].is_complex())
        if varies and not exact:
            return self._refuse(func, args, kwargs)
        array = self._on_value(func, args, kwargs).copy()
        array.flags.writeable = False  # A write would have to reach the tensor.
        return array

    def _from_data(self, func: Any, args: Any, kwargs: Any) -> Any:
        """`torch.tensor([a, b])` reads the memory of a and b directly."""
        position = _FROM_DATA[func]
        data = args[position] if len(args) > position else kwargs.get("data")
        computed = (Tensor, *SYMBOLIC)
        members = torch_private.pytree.tree_leaves(data) if self.tracer.recorder.is_symbolic else ()
        is_plain = not (tensors_in(data) or any(isinstance(x, computed) for x in members))
        if isinstance(data, Tensor) or is_plain:
            return func(*args, **kwargs)

        device = kwargs.get("device")
        if device is None:
            device = args[0].device if position else torch.get_default_device()

        def stack(item: Any) -> Tensor:
            if isinstance(item, (list, tuple)):
                return torch.stack([stack(part) for part in item])
            if isinstance(item, SYMBOLIC):
                like = torch.tensor(concrete(item), dtype=dtype)
                return torch.full((), item, dtype=like.dtype, device=device)  # type: ignore[call-overload]
            if isinstance(item, Tensor):
                return item.detach().reshape(()).to(device)
            return torch.tensor(item, dtype=dtype).to(device)

        dtype = kwargs.get("dtype") or (args[0].dtype if position else None)
        result = stack(data).to(dtype=dtype)
        return result.requires_grad_() if kwargs.get("requires_grad") else result

    def _set_data(self, func: Any, args: Any, kwargs: Any) -> None:
        tensor, value = args
        if (tensor.shape, tensor.dtype) != (value.shape, value.dtype):
            where = self.tracer.recorder.origin()["where"]
            raise Untraceable(f"the code at {where} sets .data to another shape or dtype")
        self.tracer.recorder.attach(tensor, dataclasses.replace(alias_of(value)))

    def _one_hot(self, func: Any, args: Any, kwargs: Any) -> Tensor:
        """Under a dispatch mode, PyTorch skips its check of the classes."""
        result, classes = func(*args, **kwargs), args[0] if args else kwargs["input"]
        if torch_private.in_transform():
            return result  # So it does there in eager PyTorch.
        valid = ((classes >= 0) & (classes < result.shape[-1])).all()
        torch_private.assert_async(valid, "one_hot: a class is negative or not below num_classes")
        return result

    def _tensor_split(self, func: Any, args: Any, kwargs: Any) -> Any:
        """It reads the memory of a tensor of indices directly."""
        if len(args) > 1 and isinstance(args[1], Tensor):
            args = args[0], self._on_value(Tensor.tolist, args[1:2], {}), *args[2:]
        return func(*args, **kwargs)

    def _deep_copy(self, func: Any, args: Any, kwargs: Any) -> Tensor:
        return args[0].detach().clone().requires_grad_(args[0].requires_grad)


_HANDLERS: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys([*_REFUSED, *_REFUSED_IN_FORWARD], Interceptor._refuse),
    **dict.fromkeys(whole.FUNCTIONS, Interceptor._whole),
    **dict.fromkeys(control_flow.FUNCTIONS, control_flow.call),  # type: ignore[arg-type]
    **dict.fromkeys(_FROM_DATA, Interceptor._from_data),
    **dict.fromkeys([Tensor.stride, Tensor.is_contiguous], Interceptor._layout),
    **dict.fromkeys(rewritten.FUNCTIONS, Interceptor._rewritten),
    **dict.fromkeys(_RESHAPES, Interceptor._reshape),
    Tensor.tolist: Interceptor._to_list,
    Tensor.__format__: Interceptor._format,
    Tensor.__float__: Interceptor._to_float,
    torch.nn.functional.batch_norm: Interceptor._batch_norm,
    **dict.fromkeys([Tensor.numpy, Tensor.__array__], Interceptor._numpy),
    torch_private.open_range: Interceptor._open_range,
    Tensor.dim: Interceptor._dim,
    Tensor.expand: Interceptor._expand,
    Tensor.data_ptr: Interceptor._address,
    torch.nn.functional.multi_head_attention_forward: Interceptor._multi_head_attention,
    torch.autograd.grad: Interceptor._inner_gradient,
    torch_transforms.custom_function_call: Interceptor._custom_function,
    _Tensor.grad.__get__: Interceptor._get_grad,
    _Tensor.data.__set__: Interceptor._set_data,
    **dict.fromkeys([torch.tensor_split, Tensor.tensor_split], Interceptor._tensor_split),
    torch.nn.functional.one_hot: Interceptor._one_hot,
    Tensor.__deepcopy__: Interceptor._deep_copy,
}
