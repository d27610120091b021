"""Has transformers rename, merge and split a checkpoint's tensors for a model that exists."""

from collections.abc import Mapping
from typing import Any

import torch

from torch_bridge.compat import torch_private, transformers_private
from torch_bridge.errors import BridgeError
from torch_bridge.pretrained.deferred import Deferred, holding


def converted(model: Any, stored: Mapping[str, Deferred]) -> tuple[dict[str, Deferred], set[str]]:
    """The values under the model's names, and the keys that it has no use for."""
    twin = _skeleton(model)
    settings = transformers_private.LoadConfig(
        weight_mapping=transformers_private.conversions_of(twin)
    )
    with torch.inference_mode(False):
        report, _ = transformers_private.convert_and_load(twin, dict(stored), settings)
    for name, shape, wanted in sorted(report.mismatched_keys):
        raise BridgeError(
            f"{name!r} has the shape {list(shape)} in the checkpoint, but {list(wanted)} in the "
            "model. Build the model as the saved one was built"
        )
    for name, error in report.conversion_errors.items():
        raise BridgeError(
            f"transformers cannot make {name!r} from the checkpoint's tensors. Build the model as "
            f"the saved one was built.\n{error}"
        )
    values: dict[str, Any] = {
        name: tensor.detach() if isinstance(tensor, Deferred) else holding(tensor.detach())
        for name, tensor in twin.state_dict(keep_vars=True).items()
        if isinstance(tensor, torch.Tensor) and not tensor.is_meta
    }
    return values, set(stored).difference(*(value.memory.sources for value in values.values()))


def _skeleton(module: torch.nn.Module) -> Any:
    """A copy on the meta device, in which no two names share a tensor or a module."""
    twin = object.__new__(type(module))
    for name, value in vars(module).items():
        vars(twin)[name] = value.copy() if type(value) in (dict, list, set) else value
    vars(twin).update({name: vars(module)[name].copy() for name in torch_private.TABLES})
    for table in (torch_private.parameters_of(twin), torch_private.buffers_of(twin)):
        for name, tensor in table.items():
            if tensor is not None:
                blank = torch.empty_like(tensor, device="meta")
                is_parameter = isinstance(tensor, torch.nn.Parameter)
                table[name] = torch.nn.Parameter(blank, False) if is_parameter else blank
    children = torch_private.children_of(twin)
    children.update({name: _skeleton(m) for name, m in children.items() if m is not None})
    return twin
