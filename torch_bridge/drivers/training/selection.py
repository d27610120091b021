"""Which of a module's tensors a step trains, and which a checkpoint holds."""

import jax

from torch_bridge.errors import BridgeError
from torch_bridge.ir.dtypes import exact_dtype
from torch_bridge.signature.subclasses import has_parts
from torch_bridge.state.slot import Slot
from torch_bridge.state.store import BUFFERS, PARAMS, Store


def trained(store: Store) -> dict[str, Slot]:
    """The parameters that require a gradient."""
    named = store.model.named_parameters(remove_duplicate=False)
    wanted = {name: tensor for name, tensor in named if tensor.requires_grad}
    if whole := next((name for name, tensor in wanted.items() if has_parts(tensor)), None):
        raise BridgeError(
            f"{whole} is a tensor subclass, which optax cannot update. Freeze it with "
            "requires_grad_(False), or train with backward() and an optimizer of PyTorch's"
        )
    trainable = {name: x for name, x in store.slots(PARAMS, once=True).items() if name in wanted}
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
