"""The ways to call a module from JAX: as a function of its state, or as it is."""

import warnings
from collections.abc import Callable
from typing import Any

import jax
import torch

from torch_bridge.drivers.functional import pure, state
from torch_bridge.errors import BridgeError, BridgeWarning
from torch_bridge.ir.dtypes import jax_dtype
from torch_bridge.stages import Core, Method
from torch_bridge.state.store import BUFFERS, PARAMS

Arrays = dict[str, jax.Array]


def as_function(core: Core) -> tuple[Callable[..., tuple[Any, Arrays]], Arrays, Arrays]:
    """What `to_jax` returns."""
    store, placement = core.store, core.placement

    def copy_of(name: str, tensor: torch.Tensor) -> Any:
        slot = store.slot(tensor)
        if placement.is_absent and (tensor.is_meta or placement.mesh is not None):
            dtype = jax_dtype(tensor.dtype)
            return jax.ShapeDtypeStruct(tensor.shape, dtype, sharding=slot.sharding)
        if slot.ahead or placement.mesh is not None:
            return state.current(store, tensor).copy()
        return state.to_array(tensor, name)

    with core.lock:
        others = state.unregistered(core)
        owners = {kind: store.slots(kind) for kind in (PARAMS, BUFFERS)}
        params = {name: copy_of(name, slot.tensor) for name, slot in owners[PARAMS].items()}
        buffers = {name: copy_of(name, slot.tensor) for name, slot in owners[BUFFERS].items()}
        buffers |= {name: copy_of(name, tensor) for name, tensor in others.items()}

    def apply(
        params: Arrays, buffers: Arrays, /, *args: Any, rng: Any = None, **kwargs: Any
    ) -> tuple[Any, Arrays]:
        """The model's output on this state, and the buffers as the call leaves them."""
        with core.lock:
            weights, kept = store.tensors(PARAMS), store.tensors(BUFFERS)
            if others:
                kept |= state.unregistered(core)
        given = [
            (tensors[name], array)
            for tensors, arrays, kind in ((kept, buffers, BUFFERS), (weights, params, PARAMS))
            for name, array in state.by_tensor(tensors, arrays, kind, kind == PARAMS).items()
        ]
        output, changed = pure.make_pure_call(core, "forward", given, args, kwargs, rng)
        returned = {id(kept[name]) for name in buffers}
        for name, tensor in (weights | kept).items() if changed else ():
            if id(tensor) in changed and id(tensor) not in returned:
                warnings.warn(
                    f"the model changes {name}, which is not among the buffers that were passed, "
                    "so the new value is lost",
                    BridgeWarning,
                    stacklevel=2,
                )
        return output, {name: changed.get(id(kept[name]), old) for name, old in buffers.items()}

    return apply, params, buffers


def call_under_transformation(core: Core, method: Method, args: Any, kwargs: Any) -> Any:
    """A call of the wrapper on tracers. Its state is a constant to the transformation."""
    output, changed = pure.make_pure_call(core, method, [], args, kwargs)
    if changed:
        named = core.store.tensors(PARAMS) | core.store.tensors(BUFFERS)
        name = next((name for name, t in named.items() if id(t) in changed), "one of its tensors")
        raise BridgeError(
            f"the model changes {name}, which the wrapper cannot keep from inside a JAX "
            "transformation. Use torch_bridge.to_jax, which returns the new buffers, or eval()"
        )
    return output
