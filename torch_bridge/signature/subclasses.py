"""Tensor subclasses that hold no data of their own, only other tensors, such as quantised weights.

Their parts are what a program takes. Their own code runs at capture, as the model's does.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from torch_bridge.compat import torch_private
from torch_bridge.signature import objects


class Shell(NamedTuple):
    """What such a tensor is apart from its attributes."""

    kind: type
    shape: torch.Size
    strides: tuple[int, ...]
    offset: Any
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Shell":
        """A tensor's own."""
        with torch_private.no_function_modes():
            layout = tensor.shape, tensor.stride(), tensor.storage_offset()
            return cls(type(tensor), *layout, tensor.dtype, tensor.device, tensor.requires_grad)

    def around(self, attributes: Mapping[str, Any]) -> torch.Tensor:
        """A new tensor, made as `pickle` makes it: without the class's constructor."""
        with torch_private.no_function_modes():
            tensor = torch_private.wrapper_tensor(
                self.kind, self.shape, strides=self.strides, storage_offset=self.offset,
                dtype=self.dtype, device=self.device, requires_grad=self.requires_grad,
            )  # fmt: skip
        for name, member in attributes.items():
            objects.set_attribute(tensor, name, member)
        return tensor


def can_have_parts(kind: type) -> bool:
    """Whether PyTorch can trace a class of tensors. Distributed ones stand for more than parts."""
    return (
        hasattr(kind, "__tensor_flatten__")
        and kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__  # type: ignore[attr-defined]
        and not any(base.__module__.startswith("torch.distributed") for base in kind.__mro__)
    )


def has_parts(tensor: torch.Tensor) -> bool:
    """Whether a tensor is nothing but its attributes."""
    if not can_have_parts(type(tensor)):
        return False
    with torch_private.no_function_modes():
        if tensor.layout is not torch.strided or tensor.is_nested:
            return False
        return not (tensor.is_conj() or tensor.is_neg() or torch_private.data_address(tensor))


def code_of(kind: type) -> list[Any]:
    """What decides how a class of tensors behaves."""
    hooks = (getattr(kind, name) for name in ("__torch_dispatch__", "__torch_function__"))
    return [kind, *(getattr(hook, "__func__", hook) for hook in hooks)]


def parts_of(tensor: torch.Tensor) -> dict[str, torch.Tensor]:
    """The attributes that are tensors."""
    members = objects.attributes(tensor).items()
    return {name: member for name, member in members if isinstance(member, torch.Tensor)}


def is_traced(tensor: torch.Tensor) -> bool:
    """Whether a tensor, or any of its parts, has no data since a capture has made it."""
    if type(tensor) is torch_private.FakeTensor:
        return True
    return has_parts(tensor) and any(map(is_traced, parts_of(tensor).values()))


def taken_apart(named: Iterable[tuple[str, torch.Tensor]]) -> Iterator[tuple[str, torch.Tensor]]:
    """Named tensors, with "weight.steps" and "weight.scale" in the place of such a "weight"."""
    for name, tensor in named:
        if has_parts(tensor):
            yield from taken_apart((f"{name}.{key}", x) for key, x in parts_of(tensor).items())
        else:
            yield name, tensor


def with_parts(
    name: str, tensor: torch.Tensor, replace: Callable[[str, torch.Tensor], torch.Tensor]
) -> torch.Tensor:
    """The tensor, or one like it, with `replace(name, part)` for all that `taken_apart` gives."""
    if not has_parts(tensor):
        return replace(name, tensor)
    old, shell = parts_of(tensor), Shell.of(tensor)
    new = {key: with_parts(f"{name}.{key}", part, replace) for key, part in old.items()}
    if all(new[key] is part for key, part in old.items()):
        return tensor
    if shell.device.type == "meta" and not any(part.is_meta for part in new.values()):
        shell = shell._replace(device=torch.device("cpu"))
    return shell.around(objects.attributes(tensor) | new)
