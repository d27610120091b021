"""Weights that are tensor subclasses: one written here, and torchao's."""

import torch
from torch import nn

aten = torch.ops.aten


class Steps(torch.Tensor):
    """`steps * scale * gain`, below autograd. An update goes to `scale`."""

    gain = 1.0

    @staticmethod
    def __new__(cls, steps, scale):
        return torch.Tensor._make_wrapper_subclass(
            cls, steps.shape, dtype=scale.dtype, device=steps.device
        )

    def __init__(self, steps, scale):
        self.steps, self.scale = steps, scale

    def __tensor_flatten__(self):
        return ["steps", "scale"], None

    @staticmethod
    def __tensor_unflatten__(parts, *_):
        return Steps(parts["steps"], parts["scale"])

    @classmethod
    def __torch_dispatch__(cls, func, types, args, kwargs=None):
        first, kwargs = args[0], kwargs or {}
        if func in (aten.detach.default, aten.clone.default):
            return cls(func(first.steps), func(first.scale))
        if func is aten._to_copy.default:
            return cls(first.steps, func(first.scale, **kwargs))
        if func is aten.mul_.Tensor:
            first.scale.mul_(args[1])
            return first
        if func is aten.copy_.default:
            first.steps.copy_(args[1].steps)
            first.scale.copy_(args[1].scale)
            return first
        plain = [x.steps * x.scale * x.gain if isinstance(x, cls) else x for x in args]
        return func(*plain, **kwargs)


def steps_of(weight):
    scale = weight.detach().abs().amax(1, keepdim=True) / 127
    return Steps((weight.detach() / scale).round().to(torch.int8), scale)


def _float8(weight, granularity):
    """torchao's config for this asks for a card, though a CPU has the kernel."""
    from torchao import quantization as q
    from torchao.float8.inference import Float8MMConfig
    from torchao.quantization.quantize_.workflows import QuantizeTensorToFloat8Kwargs

    by = getattr(q, granularity)()
    activations = QuantizeTensorToFloat8Kwargs(granularity=by)
    return q.Float8Tensor.from_hp(
        weight, granularity=by, mm_config=Float8MMConfig(), act_quant_kwargs=activations
    )


def _nf4(weight):
    from torchao.quantization.quantize_.workflows.nf4.nf4_tensor import to_nf4

    return to_nf4(weight, 64, min(256, weight.numel() // 64))


def _config(form):
    from torchao import quantization as q
    from torchao.prototype.quantization.int4 import PrototypeInt4WeightOnlyConfig

    return {
        "int8": q.Int8WeightOnlyConfig(),
        "int8 groups": q.Int8WeightOnlyConfig(granularity=q.PerGroup(32)),
        "int8 activations": q.Int8DynamicActivationInt8WeightConfig(),
        "intx": q.IntxWeightOnlyConfig(torch.int4, q.PerGroup(32)),
        "int4": PrototypeInt4WeightOnlyConfig(32),
        "float8": q.Float8WeightOnlyConfig(),
    }[form]


_MAKERS = {
    "steps": steps_of,
    "nf4": _nf4,
    "float8 tensors": lambda weight: _float8(weight, "PerTensor"),
    "float8 rows": lambda weight: _float8(weight, "PerRow"),
}
FORMS = ["int8", "int8 groups", "int8 activations", "intx", "int4", "float8", *list(_MAKERS)[1:]]


def quantised(model, form="steps"):
    """The model, with its linear layers' weights in this form and frozen."""
    if form not in _MAKERS:
        from torchao.quantization import quantize_

        quantize_(model, _config(form))
        return model
    for layer in model.modules():
        if isinstance(layer, nn.Linear):
            layer.weight = nn.Parameter(_MAKERS[form](layer.weight.detach()), requires_grad=False)
    return model
