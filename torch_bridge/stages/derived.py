"""The results of work on weights alone: made once, shared, and made again after a change."""

import dataclasses
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax
import torch

from torch_bridge.capture.trace import draw_seed
from torch_bridge.capture.values import Evaluator
from torch_bridge.errors import Untraceable
from torch_bridge.ir.graph import outputs_of
from torch_bridge.passes.hoist import Derived
from torch_bridge.stages.program import Program
from torch_bridge.state.convert import host_copy, host_view
from torch_bridge.state.slot import Slot
from torch_bridge.state.store import Store


@dataclasses.dataclass
class _Result:
    versions: list[int]
    array: jax.Array
    users: weakref.WeakSet[Program]


def _compute(store: Store, derived: Derived, slots: Sequence[Slot]) -> jax.Array:
    """PyTorch does the work, since it needs no compiling."""
    (output,) = outputs_of(derived.graph)
    try:
        value = Evaluator(lambda position: slots[position].value(), draw_seed)(output, "")
    except (RuntimeError, IndexError) as error:  # The eager call raises it with its source line.
        raise Untraceable(f"{error}, at {output.meta.get('where')}") from error
    sharding = store.placement.argument_sharding(value.shape)
    fresh = output.target is torch.ops.aten.cat.default  # Then JAX can have its memory as it is.
    return jax.device_put(host_view(value) if fresh else host_copy(value), sharding)


def derive(
    store: Store, program: Program, derived: Derived, tensor: Callable[[int], torch.Tensor]
) -> Any:
    """The current array of a derived source."""
    if not derived.sources:
        if derived not in program.constants:
            program.constants[derived] = _compute(store, derived, ())
        return program.constants[derived]
    slots = [store.slot(tensor(source)) for source in derived.sources]
    for slot in slots:
        slot.refresh()
    versions = [slot.version for slot in slots]
    key = derived.digest, tuple(slot.serial for slot in slots)
    kept = slots[0].derived
    result = kept.get(key)
    if result is None or result.versions != versions:
        for unused in [name for name, other in kept.items() if other and not other.users]:
            del kept[unused]
        result = _Result(versions, _compute(store, derived, slots), weakref.WeakSet())
        for slot in reversed(slots):
            slot.remember(key, result if slot is slots[0] else None)
    result.users.add(program)
    return result.array
