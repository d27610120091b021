"""CUDA's attention and recurrent kernels, as the whole operators that they implement.

`whole.py` catches those before PyTorch picks a kernel, except in TorchScript, in C++, and where a
kernel is called by name. A backward kernel becomes the pullback of the whole operator.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_bridge.capture import whole
from torch_bridge.capture.tracer import Tracer
from torch_bridge.errors import Untraceable
from torch_bridge.ir.graph import pullback
from torch_bridge.ir.schemas import map_tensors, schema_of, tensors_in

aten = torch.ops.aten
_ATTENTION = aten.scaled_dot_product_attention.default
_FLASH = (
    aten._scaled_dot_product_flash_attention.default,
    aten._scaled_dot_product_flash_attention_backward.default,
)
_MODES = (aten.rnn_relu, aten.rnn_tanh, aten.lstm, aten.gru)  # By cuDNN's numbers.
Named = dict[str, Any]
Whole = tuple[Any, list[Any], Named]  # An operator with its arguments.


def _as_attention(tracer: Tracer, kernel: Any, named: Named) -> Whole:
    query, key, value = named["query"], named["key"], named["value"]
    mask, causal = named.get("attn_bias"), named["is_causal"]
    # The flash kernel alone aligns its triangle with the last key.
    shift = key.shape[-2] - query.shape[-2] if kernel in _FLASH else 0
    if causal and (shift != 0 or mask is not None):
        with tracer:
            seen, causal = _triangle(query, key, shift), False
            mask = seen if mask is None else mask.masked_fill(~seen, -torch.inf)
    options = {"scale": named["scale"], "enable_gqa": bool(query.shape[1] != key.shape[1])}
    return _ATTENTION, [query, key, value, mask, named["dropout_p"], causal], options


def _triangle(query: Tensor, key: Tensor, shift: int = 0) -> Tensor:
    return query.new_ones(query.shape[-2], key.shape[-2], dtype=torch.bool).tril(shift)


def _log_sums(args: list[Any], scale: float | None, like: Tensor) -> Tensor:
    """The kernels' second result, which few read. Some pad it."""
    query, key, _, mask, _, causal = args
    key = key.repeat_interleave(query.shape[1] // key.shape[1], 1)
    scores = query.float() @ key.float().mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    mask = _triangle(query, key) if causal else mask
    if mask is not None:
        scores = scores + mask if mask.is_floating_point() else scores.where(mask, -torch.inf)
    room = 0, like.shape[2] - query.shape[2]
    return aten.constant_pad_nd(scores.logsumexp(-1), room, torch.inf).reshape(like.shape)


def _attention(tracer: Tracer, kernel: Any, named: Named) -> Any:
    if named.get("return_debug_mask"):
        raise Untraceable(f"the code at {tracer.recorder.here['where']} asks for a debug mask")
    (out, sums, *rest), _ = tracer.shapes(kernel, *schema_of(kernel).arrange(named))
    operator, args, kwargs = _as_attention(tracer, kernel, named)
    out = tracer.record(operator, args, kwargs, out)
    with tracer:
        sizes = [(x.shape, x.dtype) for x in tensors_in(rest)]  # For the backward kernel alone.
        zeros = (out.new_zeros(shape, dtype=dtype) for shape, dtype in sizes)
        return out, _log_sums(args, named["scale"], sums), *map_tensors(lambda _: next(zeros), rest)


def _attention_backward(tracer: Tracer, kernel: Any, named: Named) -> Any:
    call, grad = _as_attention(tracer, kernel, named), next(iter(named.values()))
    if "grad_input_mask" not in named:
        return tuple(_gradients(tracer, call, named["out"], [grad], range(3)))
    of_bias = named["grad_input_mask"][3] and named["attn_bias"] is not None
    return (*_gradients(tracer, call, named["out"], [grad], range(3 + of_bias)), None)[:4]


def _as_layer(tracer: Tracer, named: Named) -> Whole:
    packet, x = _MODES[named["mode"]], named["input"]
    state = [named["hx"], named["cx"]] if packet is aten.lstm else named["hx"]
    options = [named[name] for name in ("num_layers", "dropout", "train", "bidirectional")]
    args = [state, named["weight"], named["weight_stride0"] >= 4, *options]
    if not named["batch_sizes"]:
        return packet.input, [x, *args, named["batch_first"]], {}
    with tracer:
        return packet.data, [x, torch.tensor(named["batch_sizes"], device="cpu"), *args], {}


def _layer(tracer: Tracer, kernel: Any, named: Named) -> Any:
    operator, args, kwargs = _as_layer(tracer, named)
    blanks = whole.results(tracer.recorder, operator, args, kwargs)
    found = tracer.record(operator, args, kwargs, blanks)
    with tracer:
        return *found, *(named["input"].new_zeros(0) for _ in range(5 - len(found)))


def _layer_backward(tracer: Tracer, kernel: Any, named: Named) -> Any:
    call = operator, args, kwargs = _as_layer(tracer, named)
    likes = whole.results(tracer.recorder, operator, args, kwargs)
    with tracer:
        cotangents = [
            named["input"].new_zeros(like.shape) if named[name] is None else named[name]
            for name, like in zip(("grad_output", "grad_hy", "grad_cy"), likes)
        ]
    wanted = [n for n, tensor in enumerate(tensors_in(args)) if tensor.is_floating_point()]
    x, hidden, *rest = _gradients(tracer, call, named["output"], cotangents, wanted)
    return (x, hidden, rest[0], rest[1:]) if len(likes) == 3 else (x, hidden, None, rest)


def _gradients(tracer: Tracer, call: Whole, out: Tensor, cotangents: Any, wanted: Any) -> Any:
    """`out` is the forward kernel's first result. It leads to the numbers that dropout drew."""
    (operator, args, kwargs), recorder = call, tracer.recorder
    named, meta = schema_of(operator).bind(args, kwargs), {}
    if named.get("dropout_p") or (named.get("dropout") and named["train"]):
        node = recorder.node(out)
        made = [n for n in (node, *node.all_input_nodes) if n.target is operator]
        if not made:
            raise Untraceable(f"the backward kernel at {recorder.here['where']} has no forward")
        meta["stream"] = made[0].meta["stream"]
    inputs = map(tensors_in(args).__getitem__, wanted)
    blanks = [recorder.blank(x.shape, None, x.dtype, x.device) for x in inputs]
    return tracer.record(pullback, (*call, cotangents, list(wanted)), {}, blanks, **meta)


HANDLERS: dict[Any, Callable[[Tracer, Any, Named], Any]] = {
    _FLASH[0]: _attention,
    _FLASH[1]: _attention_backward,
    aten._scaled_dot_product_efficient_attention.default: _attention,
    aten._scaled_dot_product_efficient_attention_backward.default: _attention_backward,
    aten._scaled_dot_product_cudnn_attention.default: _attention,
    aten._scaled_dot_product_cudnn_attention_backward.default: _attention_backward,
    aten._cudnn_rnn.default: _layer,
    aten._cudnn_rnn_backward.default: _layer_backward,
}
