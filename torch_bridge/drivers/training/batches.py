"""How a batch is divided among accumulated parts, devices and processes."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
import torch

from torch_bridge.errors import BridgeError
from torch_bridge.ir.dtypes import exact_dtype
from torch_bridge.signature.arguments import Arguments
from torch_bridge.state import watch
from torch_bridge.state.convert import copy_to_torch
from torch_bridge.state.placement import Placement


def examples(arguments: Arguments, parts: int, placement: Placement) -> list[int]:
    """The arguments that hold examples: those as long as the first that has an axis."""
    lengths = {n: shape[0] for n, (shape, _, _) in enumerate(arguments.specs) if shape}
    size = next(iter(lengths.values()), 0)
    if parts > 1 and (not size or size % parts):
        raise BridgeError(
            f"accumulate={parts} cannot cut a batch of {size} into equal parts. The batch's size "
            "is the length of the first tensor among the arguments"
        )
    shards = getattr(placement, "batch_shards", 1)
    if lengths and all(length % shards for length in lengths.values()):
        raise BridgeError(
            f"a batch of {size} does not divide among {shards} devices. Use a multiple of "
            f"{shards}, and drop or pad the last batch of an epoch"
        )
    return [number for number, length in lengths.items() if length == size]


def first_part(
    arguments: Arguments, split: list[int], parts: int, dtypes: Mapping[Any, Any]
) -> Arguments:
    """The arguments that one pass sees, with the `dtypes` of arrays replaced."""
    cut = []
    shape: tuple[int, ...]
    for number, (tensor, (shape, dtype, _)) in enumerate(zip(arguments.tensors, arguments.specs)):
        if parts > 1 and number in split:
            shape = (shape[0] // parts, *shape[1:])
        if not isinstance(tensor, torch.Tensor):
            dtype = dtypes.get(dtype, dtype)
        if isinstance(tensor, jax.ShapeDtypeStruct):
            tensor = jax.ShapeDtypeStruct(shape, exact_dtype(dtype))
        else:
            tensor = tensor if shape == tensor.shape else tensor[: shape[0]]
            same = dtype == arguments.specs[number][1]
            tensor = tensor if same else tensor.astype(exact_dtype(dtype))
        cut.append(tensor)
    args, kwargs, _ = arguments.rebuild(cut)
    return Arguments(tuple(args), kwargs)


def spans_processes(placement: Placement) -> bool:
    """Whether other processes run the same programs."""
    return isinstance(placement.mesh, jax.sharding.Mesh) and placement.mesh.is_multi_process


def require_same_everywhere(values: Mapping[str, Any]) -> None:
    """Each process sends its devices their parts of a host's tensor, so all need the same one."""
    from jax.experimental import multihost_utils

    local = {
        name: value if isinstance(value, torch.Tensor) else copy_to_torch(value)
        for name, value in values.items()
        if getattr(value, "is_fully_addressable", True)
    }
    sums = np.array([0] + [watch.checksum(tensor) for tensor in local.values()], np.int64)
    everyone = multihost_utils.process_allgather(sums)
    for name, column in zip(local, everyone.T[1:]):
        if len(set(column.tolist())) > 1:
            raise BridgeError(
                f"{name} differs between the processes. Build the model from one seed or file, and "
                "pass each process the whole batch, or a global array from "
                "jax.make_array_from_process_local_data"
            )
