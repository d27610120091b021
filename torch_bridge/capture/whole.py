"""Keeps composite functions whole, which PyTorch would take apart above the tracer.

Such a function becomes one node, and its gradient is that of its JAX rule.
"""

import functools
import types
import warnings
from collections.abc import Sequence
from typing import Any

import torch

from torch_bridge.capture import transforms
from torch_bridge.capture.recorder import Recorder, alias_of
from torch_bridge.capture.tracer import Tracer
from torch_bridge.capture.values import really
from torch_bridge.capture.whole_shapes import FROM_VALUES, RECURRENT, SHAPES
from torch_bridge.compat import torch_private
from torch_bridge.errors import Untraceable
from torch_bridge.ir.graph import Spec, pullback
from torch_bridge.ir.schemas import map_tensors, schema_of, tensors_in
from torch_bridge.ops.grouped import grouped_mm_transposed
from torch_bridge.ops.registry import has_rule

aten = torch.ops.aten
FUNCTIONS: dict[Any, Any] = {
    torch.nn.functional.scaled_dot_product_attention: aten.scaled_dot_product_attention,
    torch.lstm: aten.lstm,
    torch.gru: aten.gru,
    torch.rnn_tanh: aten.rnn_tanh,
    torch.rnn_relu: aten.rnn_relu,
    torch_private.pack_padded: aten._pack_padded_sequence,
    torch_private.pad_packed: aten._pad_packed_sequence,
    torch.ctc_loss: aten.ctc_loss,
    torch.nn.functional.ctc_loss: aten.ctc_loss,
    torch_private.grouped_mm: aten._grouped_mm,
    # As the graphs of torch.export call them.
    aten.scaled_dot_product_attention.default: aten.scaled_dot_product_attention,
    **{form: packet for packet in RECURRENT for form in (packet.input, packet.data)},
}
_ONCE = (aten.ctc_loss.Tensor, aten.ctc_loss.IntList)  # As in PyTorch.
_GATES = {aten.lstm: 4, aten.gru: 3}


def call(tracer: Tracer, function: Any, args: Any, kwargs: Any) -> Any:
    """Record a function of FUNCTIONS as one node if a rule takes it, or else just run it."""
    packet = FUNCTIONS[function]
    if function is torch.nn.functional.ctc_loss:
        function, args, kwargs = torch.ctc_loss, _ctc_arguments(*args, **kwargs), {}
    name = torch_private.resolve_packet(torch_private.qualified_name(packet), *args, **kwargs)
    operator = getattr(packet, name or "default")
    schema = schema_of(operator)
    positional, keywords = schema.arrange(schema.bind(args, kwargs))
    if not has_rule(operator, positional, keywords):
        return function(*args, **kwargs)
    if (positional := _autocast(packet, positional)) is None:
        return function(*args, **kwargs)
    if transforms.are_active():
        in_steps = transforms.IN_STEPS.get(operator)
        return in_steps(*positional, **keywords) if in_steps else function(*args, **kwargs)
    if packet is aten._grouped_mm and positional[1].stride(-2) == 1:
        left, right, ends, *_ = positional
        operator, positional = grouped_mm_transposed, [left, right.mT, ends]
    return _Whole.apply(tracer, operator, (positional, keywords), *tensors_in(positional))


def _ctc_arguments(
    log_probs: Any, targets: Any, input_lengths: Any, target_lengths: Any, blank: int = 0,
    reduction: str = "mean", zero_infinity: bool = False,
) -> tuple[Any, ...]:  # fmt: skip
    lengths = [input_lengths, target_lengths]
    if tensors_in(lengths):
        lengths = [
            torch.stack([*map(torch.as_tensor, n)]) if isinstance(n, (list, tuple)) else n
            for n in lengths
        ]
    number = torch_private.reduction_number(reduction)
    return log_probs, targets, *lengths, blank, number, zero_infinity


def _autocast(packet: Any, args: list[Any]) -> Any:
    """The casts that autocast would have made on the way to the kernel, if there is one kernel."""
    device = args[0].device.type
    if not torch.is_autocast_enabled(device):
        return args
    if packet is aten.ctc_loss:
        dtype = torch.float32
    elif packet is aten.scaled_dot_product_attention:
        dtype = torch.get_autocast_dtype(device)
    elif packet in RECURRENT:
        # PyTorch can go through the CPU's kernels without data, but not through cuDNN's.
        if args[0].is_cpu or len(dtypes := recurrent_dtypes(packet, args)) > 1:
            return None
        (dtype,) = dtypes
    else:
        return args
    return map_tensors(
        lambda t: t.to(dtype) if t.is_floating_point() and t.itemsize < 8 else t, args
    )


def recurrent_dtypes(packet: Any, args: list[Any]) -> set[torch.dtype]:
    """Those of a layer's results under autocast. The kernel decides, so a tiny layer runs."""
    x, *others = (tensor for tensor in tensors_in(args) if tensor.is_floating_point())
    device, dtypes = x.device, (x.dtype, others[0].dtype, others[-1].dtype)
    autocast = torch.autocast(device.type, torch.get_autocast_dtype(device.type))
    with really(), autocast, warnings.catch_warnings(action="ignore"):  # Of scattered weights.
        x, state, weight = (torch.zeros(1, 1, 1, dtype=dtype, device=device) for dtype in dtypes)
        weights = [weight.new_zeros(_GATES.get(packet, 1), 1) for _ in range(2)]
        states = [state, state] if packet is aten.lstm else state
        found = packet.input(x, states, weights, False, 1, 0.0, False, False, False)
    return {result.dtype for result in found}


@functools.cache
def body_of(function: Any) -> Any:
    """A function of torch's that is written in Python, without its detour to the function modes."""
    names = function.__globals__ | {"has_torch_function": lambda _: False}
    body = types.FunctionType(function.__code__, names, None, function.__defaults__)
    body.__kwdefaults__ = function.__kwdefaults__
    return body


def results(recorder: Recorder, operator: Any, args: Any, kwargs: Any) -> Any:
    """Unbound tensors for the operator's results, none of them a view."""
    if operator not in SHAPES:
        return map_tensors(recorder.blank_like, operator(*args, **kwargs))
    specs = SHAPES[operator](recorder, *args)
    if isinstance(specs, Spec):
        return recorder.blank(specs.shape, None, specs.dtype, args[0].device)
    return tuple(recorder.blank(spec.shape, None, spec.dtype, args[0].device) for spec in specs)


class _Whole(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tracer: Tracer, operator: Any, call: Any, *tensors: Any) -> Any:
        args, kwargs = call
        recorder = tracer.recorder
        with tracer.paused():
            recorder.here = recorder.origin()
            result = results(recorder, operator, args, kwargs)
            guessed = operator in FROM_VALUES and recorder.node(args[1]).meta["varies"]
            result = tracer.record(operator, args, kwargs, result, guessed)
        node = alias_of(tensors_in(result)[0]).node
        _remember(ctx, tracer, node if node.target is operator else node.args[0], tensors)
        return result

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> Any:
        needed = ctx.needs_input_grad[3:]
        if torch.is_grad_enabled() and ctx.node.target in _ONCE:
            raise Untraceable(f"create_graph=True reaches ctc_loss at {ctx.node.meta['where']}")
        gradients = iter(_Pullback.apply(ctx, needed, cotangents, *ctx.histories, *cotangents))
        return None, None, None, *(next(gradients) if need else None for need in needed)


class _Pullback(_Whole):
    """The gradient of a whole operator is one too, and so has a gradient of its own."""

    @staticmethod
    def forward(ctx: Any, of: Any, needed: Any, cotangents: Any, *tensors: Any) -> Any:  # type: ignore[override]
        tracer, node, recorder = of.tracer, of.node, of.tracer.recorder
        wanted = [number for number, need in enumerate(needed) if need]
        meta = {"stream": node.meta["stream"]} if "stream" in node.meta else {}
        with tracer.paused():
            recorder.here = {name: node.meta[name] for name in ("where", "scope")}
            blanks = tuple(recorder.blank_like(tensors[number]) for number in wanted)
            args = node.target, node.args, node.kwargs, list(cotangents), wanted
            gradients = tracer.record(pullback, args, {}, blanks, **meta)
        _remember(ctx, tracer, alias_of(gradients[0]).node.args[0], tensors)
        return gradients


class _History(torch.autograd.Function):
    """A tensor's present history without its value, which a checkpoint would compute again."""

    @staticmethod
    def forward(ctx: Any, recorder: Recorder, tensor: torch.Tensor) -> Any:
        return recorder.blank(tensor.shape, None, tensor.dtype, tensor.device)

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> Any:
        return None, gradient


def _remember(ctx: Any, tracer: Tracer, node: Any, tensors: Sequence[torch.Tensor]) -> None:
    ctx.tracer, ctx.node = tracer, node
    with torch_private.no_function_modes(), torch.enable_grad():
        ctx.histories = [_History.apply(tracer.recorder, tensor) for tensor in tensors]
