"""How a batch is divided among accumulated parts, devices and processes."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from torch_bridge.errors import BridgeError
from torch_bridge.stages import Call
from torch_bridge.state import watch
from torch_bridge.state.convert import as_tensor
from torch_bridge.state.placement import Placement


def examples(call: Call, parts: int, placement: Placement) -> list[int]:
    """The arguments that hold examples: those as long as the first that has an axis."""
    lengths = {n: shape[0] for n, (shape, _, _) in enumerate(call.arguments.specs) if shape}
    tops = {n: call.varying.tops[name] for (n, axis), name in call.varying.axes.items() if not axis}
    size = next(iter(lengths.values()), 0)
    if parts > 1 and (not size or size % parts):
        raise BridgeError(
            f"accumulate={parts} cannot cut a batch of {size} into equal parts. The batch's size "
            "is the length of the first tensor among the arguments"
        )
    shards = placement.batch_shards
    if lengths and all(length % shards for length in (lengths | tops).values()):
        raise BridgeError(
            f"a batch of {size} does not divide among {shards} devices. Use a multiple of "
            f"{shards}, and drop or pad the last batch of an epoch"
        )
    return [number for number, length in lengths.items() if length == size]


def require_same_everywhere(call: Call, sources: Iterable[Any]) -> None:
    """Each process sends its devices their parts of a host's tensor, so all need the same one."""
    if not call.core.placement.spans_processes:
        return
    from jax.experimental import multihost_utils

    slots = {number: call.slot(number) for number in sources if call.is_state(number)}
    values = {f"argument {n}": x for n, x in enumerate(call.arguments.tensors)}
    values |= {s.name or f"tensor {n}": s.tensor for n, s in slots.items() if not s.ahead}
    local = {k: as_tensor(x) for k, x in values.items() if getattr(x, "is_fully_addressable", True)}
    sums = np.array([0] + [watch.checksum(tensor) for tensor in local.values()], np.int64)
    everyone = multihost_utils.process_allgather(sums)
    for name, column in zip(local, everyone.T[1:]):
        if len(set(column.tolist())) > 1:
            raise BridgeError(
                f"{name} differs between the processes. Build the model from one seed or file, and "
                "pass each process the whole batch, or a global array from "
                "jax.make_array_from_process_local_data"
            )
