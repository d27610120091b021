"""Which of a module's tensors a step trains, and which a checkpoint holds."""

import jax

from torch_bridge.errors import BridgeError
from torch_bridge.ir.dtypes import exact_dtype
from torch_bridge.state.slot import Slot
from torch_bridge.state.store import BUFFERS, PARAMS, Store


def trained(store: Store) -> dict[str, Slot]:
    """The parameters that require a gradient."""
    slots = store.slots(PARAMS, once=True)
    trainable = {name: slot for name, slot in slots.items() if slot.tensor.requires_grad}
    if not trainable:
        raise BridgeError("no parameter of the model requires a gradient, so none can be trained")
    return trainable


def saved(store: Store) -> dict[str, Slot]:
    """All parameters and buffers, under their names in a checkpoint."""
    params = {f"params[{name!r}]": slot for name, slot in store.slots(PARAMS, once=True).items()}
    buffers, taken = store.slots(BUFFERS, once=True).items(), set(params.values())
    return params | {f"buffers[{name!r}]": slot for name, slot in buffers if slot not in taken}


def structs(slots: dict[str, Slot]) -> dict[str, jax.ShapeDtypeStruct]:
    """The shape, dtype and layout of each."""
    return {
        name: jax.ShapeDtypeStruct(s.tensor.shape, exact_dtype(s.tensor.dtype), sharding=s.sharding)
        for name, s in slots.items()
    }
