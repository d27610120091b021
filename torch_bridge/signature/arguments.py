"""The arguments of one call, and torch's modes around it, as parts of a key."""

from typing import Any

import jax
import torch
from torch.autograd import forward_ad

from torch_bridge.compat import torch_private
from torch_bridge.errors import Untraceable
from torch_bridge.ir.dtypes import torch_dtype
from torch_bridge.ops.registry import revision
from torch_bridge.signature.objects import public_attributes
from torch_bridge.signature.template import Builder, Flattener, Template, leaves

_PLAIN = (torch.Tensor, torch.nn.Parameter)
_AUTOCAST_DEVICES = ("cpu", "cuda")


def require_plain(tensor: torch.Tensor) -> None:
    """Refuse a tensor whose meaning is not just its numbers."""
    kind = type(tensor)
    custom = kind not in _PLAIN and (
        kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
        or not issubclass(kind, torch.nn.Parameter)
        or torch.nn.parameter.is_lazy(tensor)
    )
    if custom:
        raise Untraceable(f"{kind.__name__} is a tensor subclass with behaviour of its own")
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
        raise Untraceable("sparse, nested and quantized tensors have no form in JAX")


class Donated(tuple[Any, ...]):
    """A keyword argument whose JAX arrays the caller gives up to the program."""


class Arguments:
    """Arguments taken apart. `key` is the same for torch tensors and for JAX arrays."""

    __slots__ = (
        "args", "code", "from_jax", "key", "keywords", "kwargs", "objects", "positional", "specs",
        "tensors", "traced",
    )  # fmt: skip

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        flat = Flattener()
        self.args, self.kwargs = args, kwargs
        self.positional = tuple([flat.describe(value) for value in args])
        self.keywords = tuple([(name, flat.describe(value)) for name, value in kwargs.items()])
        flat.require_transparent()
        self.tensors, self.objects, self.code = flat.tensors, flat.objects, flat.code
        self.traced = False  # Whether a JAX transformation is calling.
        specs, from_torch = [], False
        for tensor in flat.tensors:
            if isinstance(tensor, torch.Tensor):
                require_plain(tensor)
                if vars(tensor) and (named := public_attributes(tensor)):
                    raise Untraceable(f"a tensor argument has the attribute {min(named)!r}")
                from_torch = True
                needs_grad = tensor.requires_grad and torch.is_grad_enabled()
                specs.append((tensor.shape, tensor.dtype, needs_grad))
            else:
                self.traced |= isinstance(tensor, jax.core.Tracer)
                specs.append((tensor.shape, torch_dtype(tensor.dtype.newbyteorder("=")), False))
        self.specs = tuple(specs)
        self.from_jax = bool(specs) and not from_torch
        self.key = self.positional, self.keywords, self.specs

    def rebuild(self, tensors: list[Any]) -> tuple[list[Any], dict[str, Any], list[Any]]:
        """The args and kwargs around other tensors, and their objects in the order of `objects`."""
        builder = Builder(tensors, self.code, originals=self.objects)
        args = [builder.build(template) for template in self.positional]
        kwargs = {name: builder.build(template) for name, template in self.keywords}
        return args, kwargs, builder.objects

    def leaves(self) -> list[tuple[int | str, str, Template]]:
        """Every leaf with the position or keyword of its argument, and its path inside that."""
        named: list[tuple[int | str, Template]] = [*enumerate(self.positional), *self.keywords]
        return [(name, *leaf) for name, template in named for leaf in leaves(template)]


def matmul_precision() -> str:
    """torch's setting for float32 products, by whichever of its two interfaces it was made."""
    try:
        return torch.get_float32_matmul_precision()
    except RuntimeError:
        return "high" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "highest"


def _only_places(mode: Any) -> bool:
    """Whether a function mode does no more than choose devices."""
    return (
        type(mode) is torch_private.DeviceContext or type(mode).__module__ == "torch_bridge.interop"
    )


def is_intercepted() -> bool:
    """Whether something around the call has to see each of PyTorch's operators."""
    return bool(
        torch_private.dispatch_depth()
        or torch_private.in_transform()
        or torch_private.dual_level(forward_ad) >= 0
        or (
            torch_private.function_depth()
            and not all(map(_only_places, torch_private.function_modes()))
        )
    )


MODE_NAMES = ("grad mode", "autocast", "the default dtype", "matmul precision", "the set of rules")


def modes() -> tuple[Any, ...]:
    """The settings outside the model that change what it computes, in the order of MODE_NAMES."""
    autocast = torch_private.any_autocast() and tuple(
        torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device)
        for device in _AUTOCAST_DEVICES
    )
    grad = torch.is_grad_enabled()
    return grad, autocast, torch.get_default_dtype(), matmul_precision(), revision()
