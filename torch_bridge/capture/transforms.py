"""Lets `torch.vmap` and the other transforms of `torch.func` run inside a capture.

They work above the tracer, which records the plain operators that they come to. Their tensors are
wrappers, one for each level, around a traced tensor or around a real one of the model's.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from torch_bridge.capture.inputs import Inputs
from torch_bridge.compat import torch_private, torch_transforms
from torch_bridge.errors import Untraceable


def are_active() -> bool:
    """Whether a transform or forward-mode autograd is at work."""
    return torch_private.in_transform() or torch_private.dual_level(forward_ad) >= 0


def innermost(tensor: Tensor) -> Tensor:
    """The tensor inside all wrappers, with the axes that are mapped over."""
    while torch_transforms.is_wrapper(tensor):
        tensor = torch_transforms.unwrapped(tensor)
    return tensor


def untracked(tensor: Tensor) -> Tensor:
    """A tensor without the wrappers that only follow its derivatives."""
    while torch_transforms.is_tracked(tensor):
        tensor = torch_transforms.unwrapped(tensor)
    return tensor


def outside_transforms(tensor: Tensor) -> Tensor:
    """What a tensor that outlives the call is. Code inside a transform may have stored it."""
    if torch_transforms.is_wrapper(tensor := untracked(tensor)):
        raise Untraceable("the call keeps a tensor from inside torch.vmap, which has no one value")
    return tensor


class WrappedInputs(Inputs):
    """Inputs that a transform may have wrapped, which it does without a torch function."""

    def __init__(self, *args: Any) -> None:
        self._rewrapped: dict[int, tuple[Tensor, Tensor]] = {}  # The first keeps its id in use.
        super().__init__(*args)

    def stand_in(self, tensor: Tensor) -> Tensor:
        """For a wrapper of a real tensor, that is one like wrapper of its stand-in."""
        if self.is_traced(tensor) or torch_transforms.is_batched_by_autograd(tensor):
            return tensor
        if torch_transforms.is_wrapper(tensor):
            return self._rewrap(tensor)
        if not torch_private.in_transform():
            return super().stand_in(tensor)
        with torch_transforms.no_transforms():
            return super().stand_in(tensor)

    def _rewrap(self, wrapper: Tensor) -> Tensor:
        if id(wrapper) in self._rewrapped:
            return self._rewrapped[id(wrapper)][1]
        inner = torch_transforms.unwrapped(wrapper)
        if (stand_in := self.stand_in(inner)) is inner:
            return wrapper
        if torch_transforms.unwrap_if_dead(wrapper) is not wrapper:
            return stand_in
        level = torch_transforms.level_of(wrapper)
        with torch_private.no_function_modes():
            if torch_transforms.is_batched(wrapper):
                axis = torch_transforms.batch_dim(wrapper)
                new = torch_transforms.add_batch_dim(stand_in, axis, level)
            elif torch_transforms.is_tracked(wrapper) and not wrapper.requires_grad:
                new = torch_transforms.wrap_for_grad(stand_in, level)
            else:
                raise Untraceable("a transform of torch.func computes on a tensor out of sight")
        self._rewrapped[id(wrapper)] = wrapper, new
        return new


def _attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, *args: Any, **kwargs: Any
) -> Tensor:
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.where(mask, query.new_zeros(()), -torch.inf)
    with torch_private.no_autocast():
        return torch_transforms.attention_in_steps(query, key, value, mask, *args, **kwargs)[0]


def _lstm(x: Tensor, state: Any, weights: Any, *options: Any) -> tuple[Tensor, ...]:
    projects = state[0].shape[2] != state[1].shape[2]
    weights = torch_transforms.recurrent_weights(weights, options[0], projects)
    output, last = torch_transforms.recurrent_layers(
        x, list(zip(*state)), weights, *options, torch_transforms.lstm_layer
    )
    return output, *map(torch.stack, zip(*last))


# Operators that PyTorch would give to a kernel, in steps that every transform takes, to any order.
IN_STEPS: dict[Any, Callable[..., Any]] = {
    torch.ops.aten.scaled_dot_product_attention.default: _attention,
    torch.ops.aten.lstm.input: _lstm,
}
