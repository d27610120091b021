"""One call's arguments, cut or padded to other sizes."""

import inspect
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import jax
import numpy as np
import torch

from torch_bridge.drivers.buckets.sizes import padded
from torch_bridge.drivers.buckets.spec import BATCH, Spec
from torch_bridge.errors import BridgeError
from torch_bridge.state.convert import as_tensor, host_view

Sizes = dict[Hashable, int]
_IGNORED_LABEL = -100
_ARRAYS = (torch.Tensor, jax.Array, np.ndarray)
_PADDING_MASKS = ("key_padding_mask", "padding_mask", "pad_mask")  # True hides, as in torch.nn.


class Padded:
    """The arguments that have varying axes, as tensors, and the way back to a call."""

    def __init__(
        self, spec: Spec, function: Callable[..., Any], config: Any, args: Any, kwargs: Any
    ) -> None:
        parameters = inspect.signature(function).parameters
        positional = [p.name for p in parameters.values() if p.kind <= p.POSITIONAL_OR_KEYWORD]
        self._args, self._kwargs, self._names = args, kwargs, positional[: len(args)]
        self._pad_token = getattr(config, "pad_token_id", None)
        self.given = dict(zip(positional, args)) | kwargs
        self.named = [name for name in spec.arguments if name in parameters or name in kwargs]
        arrays = {n: v for n in spec.arguments if isinstance(v := self.given.get(n), _ARRAYS)}
        self.traced = any(isinstance(value, jax.core.Tracer) for value in arrays.values())
        self._from_jax = not any(isinstance(value, torch.Tensor) for value in arrays.values())
        self.tensors = {
            name: as_tensor(value) for name, value in ({} if self.traced else arrays).items()
        }
        if spec.is_auto:
            self._add_mask(parameters)
        self.sizes: Sizes = {}
        self._axes = {name: self._axes_of(spec, name) for name in self.tensors}

    def _add_mask(self, parameters: Mapping[str, Any]) -> None:
        tokens = self.tensors.get("input_ids", self.tensors.get("inputs_embeds"))
        absent = "attention_mask" in parameters and self.given.get("attention_mask") is None
        # Without a mask, transformers reads positions that start again as packed sequences.
        if absent and tokens is not None and "position_ids" not in self.tensors:
            self.tensors["attention_mask"] = tokens.new_ones(tokens.shape[:2], dtype=torch.long)

    def _axes_of(self, spec: Spec, name: str) -> dict[int, Hashable]:
        shape, axes = self.tensors[name].shape, {}
        for axis, label in spec.arguments[name].items():
            exists = -len(shape) <= axis < len(shape)
            if exists and self.sizes.setdefault(label, shape[axis]) == shape[axis]:
                axes[axis] = label
            elif not exists and not spec.is_auto:
                raise BridgeError(f"buckets names axis {axis} of {name}, whose shape is {[*shape]}")
            elif not spec.is_auto and shape[axis] != 1:
                raise BridgeError(
                    f"axis {axis} of {name} has the size {shape[axis]}, but another axis that "
                    f"buckets calls {label!r} has {self.sizes[label]}. Give them different names"
                )
        return axes

    def has_leading_padding(self) -> bool:
        """Whether some position may see nothing, and so spreads its attention over everything."""
        mask = self.tensors.get("attention_mask")
        return mask is not None and mask.ndim == 2 and not bool(mask[:, 0].all())

    def resized(self, real: Sizes, sizes: Sizes, noisy: bool = False) -> dict[str, torch.Tensor]:
        """The tensors cut to `real` and padded to `sizes`; if `noisy`, with striking values."""
        tensors = {}
        for name, tensor in self.tensors.items():
            for axis, label in self._axes[name].items():
                tensor = tensor.narrow(axis, 0, min(real[label], tensor.shape[axis]))
            inside = tuple(map(slice, tensor.shape))
            for axis, label in self._axes[name].items():
                tensor = padded(tensor, axis, sizes[label], self._fill(name, label, tensor))
            if noisy and (noise := self._noise(name, tensor)) is not None:
                noise[inside] = tensor[inside]
                tensor = noise
            tensors[name] = tensor.contiguous()
        return tensors

    def _fill(self, name: str, label: Hashable, tensor: torch.Tensor) -> float | None:
        if name == "labels" and not tensor.is_floating_point():
            return _IGNORED_LABEL
        if label == BATCH or "position" in name:  # A row of nothing but padding may give NaN.
            return None
        if name.endswith(_PADDING_MASKS):
            return -np.inf if tensor.is_floating_point() else 1
        if name.endswith("input_ids") and isinstance(self._pad_token, int):
            return max(self._pad_token, 0)
        return 0

    def _noise(self, name: str, tensor: torch.Tensor) -> torch.Tensor | None:
        meaningful = any(word in name for word in ("mask", "labels", "position", "length"))
        if meaningful or (name.endswith("input_ids") and self._pad_token is not None):
            return None
        generator = torch.Generator().manual_seed(0)
        if tensor.is_floating_point():
            spread = 4 * float(tensor.detach().nan_to_num(0, 0, 0).abs().max()) + 1
            return (torch.randn(tensor.shape, generator=generator) * spread).to(tensor)
        if tensor.is_complex():
            return None
        low, high = int(tensor.min()), int(tensor.max())
        return torch.randint(low, high + 1, tensor.shape, generator=generator).to(tensor)

    def with_tensors(self, tensors: Mapping[str, Any], as_given: bool = True) -> tuple[Any, Any]:
        """The args and kwargs around other tensors: `as_given`, or else all as torch tensors."""
        if self._from_jax and as_given:
            tensors = {name: host_view(tensor) for name, tensor in tensors.items()}
        args = [tensors.get(name, value) for name, value in zip(self._names, self._args)]
        kwargs = self._kwargs | {n: t for n, t in tensors.items() if n not in self._names}
        return (*args, *self._args[len(args) :]), kwargs
