"""The arguments of one call, as a part of its key."""

import copy
from collections.abc import Callable, Mapping
from typing import Any, Self

import jax
import torch

from torch_bridge.errors import Untraceable
from torch_bridge.ir.dtypes import torch_dtype
from torch_bridge.signature.objects import public_attributes
from torch_bridge.signature.template import Builder, Flattener, Template, leaves, with_numbers

_PLAIN = (torch.Tensor, torch.nn.Parameter)


def require_plain(tensor: torch.Tensor) -> None:
    """Refuse a tensor whose meaning is not just its numbers."""
    kind = type(tensor)
    is_plain = kind in _PLAIN or getattr(kind, "is_resident", False)  # It only lies elsewhere.
    custom = not is_plain and (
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
        "tensors", "traced", "withheld",
    )  # fmt: skip

    def __init__(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], withholds: bool = False
    ) -> None:
        flat = Flattener()
        self.withheld = flat.withheld = [] if withholds else None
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

    def in_full(self) -> "Arguments":
        """The same with nothing withheld, as `rebuild` needs them outside a capture."""
        return Arguments(self.args, self.kwargs) if self.withheld else self

    def with_numbers(self, replace: Callable[[Any], str | None]) -> Self:
        """A copy with a symbol for each int and float that `replace` names. It has the old key."""
        twin = copy.copy(self)
        twin.positional = tuple([with_numbers(value, replace) for value in self.positional])
        twin.keywords = tuple([(name, with_numbers(v, replace)) for name, v in self.keywords])
        return twin

    def rebuild(
        self, tensors: list[Any], point: Mapping[str, Any] | None = None
    ) -> tuple[list[Any], dict[str, Any], list[Any]]:
        """The args and kwargs around other tensors, and their objects in the order of `objects`."""
        builder = Builder(tensors, self.code, originals=self.objects, point=point)
        args = [builder.build(template) for template in self.positional]
        kwargs = {name: builder.build(template) for name, template in self.keywords}
        return args, kwargs, builder.objects

    def leaves(self) -> list[tuple[int | str, str, Template]]:
        """Every leaf with the position or keyword of its argument, and its path inside that."""
        named: list[tuple[int | str, Template]] = [*enumerate(self.positional), *self.keywords]
        return [(name, *leaf) for name, template in named for leaf in leaves(template)]
