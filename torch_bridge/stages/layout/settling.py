"""Fixes an automatic layout at the first trace, before any program is built for it."""

from torch_bridge.capture.trace import Trace
from torch_bridge.ir.graph import inputs_of
from torch_bridge.stages.call import Call
from torch_bridge.stages.layout.weights import split_axes
from torch_bridge.state.automatic import AutoPlacement
from torch_bridge.state.store import PARAMS
from torch_bridge.xla.mode import program_mode


def settle(call: Call, trace: Trace) -> None:
    """Choose from this graph, and move the arrays that exist. After a failure, it can be repeated.

    A trace without the module's parameters, as of `functional_call`, leaves that to the next.
    """
    store, placement = call.core.store, call.core.placement
    if not isinstance(placement, AutoPlacement) or placement.is_settled:
        return
    slots = store.slots(PARAMS, once=True)
    named = {slot: name for name, slot in slots.items()}
    inputs = {node: node.meta["source"] for node in inputs_of(trace.graph)}
    state = {node: call.slot(source) for node, source in inputs.items() if call.is_state(source)}
    names = {node: named[slot] for node, slot in state.items() if slot in named}
    written = (call.slot(write.source) for write in trace.writes if call.is_state(write.source))
    if not names and named.keys().isdisjoint(written):
        return
    arguments = inputs.keys() - state.keys()
    placement.follow(split_axes(trace.graph, arguments, names, placement.planned, placement.shards))
    with program_mode():  # The caller may be inside jax.jit.
        for slot in slots.values():
            slot.move()
    placement.is_settled = True
