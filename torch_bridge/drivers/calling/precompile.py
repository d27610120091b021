"""Compiles the forward ahead of its calls, for every bucket up to the sizes of some arguments."""

import itertools
from typing import Any

import torch
from tqdm.auto import tqdm

from torch_bridge.drivers.calling.calls import prepare
from torch_bridge.signature.arguments import Arguments
from torch_bridge.stages import Core
from torch_bridge.stages.varying.option import named_tensors
from torch_bridge.state.convert import as_tensor, host_view


def precompile(core: Core, args: Any, kwargs: Any) -> None:
    """Without axes that `buckets=` names, it compiles one program."""
    arguments = Arguments(args, kwargs)
    labels = core.buckets.labelled(arguments, named_tensors(core.model, "forward", arguments))
    sizes = {label: arguments.specs[n][0][axis] for (n, axis), label in labels.items()}
    ladders = [core.buckets.sizes_up_to(label, size) for label, size in sizes.items()]
    combinations = list(itertools.product(*ladders))
    for combination in tqdm(combinations, "Compiling", unit="shape", disable=not labels):
        wanted, tensors = dict(zip(sizes, combination)), list(arguments.tensors)
        for (number, axis), label in labels.items():
            tensors[number] = _resized(tensors[number], axis, wanted[label])
        own = arguments.rebuild(tensors)[:2]
        prepare(core, "forward", *own, lambda call, v: core.compiler.executable(v.plain(call)))


def _resized(array: Any, axis: int, size: int) -> Any:
    """It is cut or repeated, so that its values are ones that the model takes."""
    tensor = as_tensor(array)
    tensor = tensor.index_select(
        axis, torch.arange(size, device=tensor.device) % tensor.shape[axis]
    )
    return tensor if isinstance(array, torch.Tensor) else host_view(tensor)
