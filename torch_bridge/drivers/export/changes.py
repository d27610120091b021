"""Which of the model's tensors a captured call changes, by a write or by an assignment."""

from typing import Any

import torch

from torch_bridge.capture.trace import Trace
from torch_bridge.compat import torch_private
from torch_bridge.errors import BridgeError
from torch_bridge.ir.graph import inputs_of, outputs_of, spec_of
from torch_bridge.signature import objects
from torch_bridge.signature.effects import ATTRIBUTE, ENTRY, Effect
from torch_bridge.signature.objects import MISSING, Value
from torch_bridge.signature.template import TENSOR, TUPLE
from torch_bridge.stages import Call
from torch_bridge.state.store import BUFFERS, PARAMS

_OPERATORS = torch_private.Operator, torch_private.Packet  # They fill caches on first use.


def changed_state(call: Call, trace: Trace) -> tuple[dict[int, int], list[int]]:
    """For each input of the model's that the call changes, the output that is its next value.

    The list has the plain attributes that it assigns and does not read, such as a weight under
    `weight_norm`. They are not state.
    """
    store = call.core.store
    dropped: list[int] = []
    registered = {slot for kind in (PARAMS, BUFFERS) for slot in store.slots(kind).values()}
    changes = {w.source: w.position for w in trace.writes if w.source >= call.given}
    surroundings, given = call.scan.surroundings, len(call.arguments.objects)
    sources = call.sources()
    read = {node.meta["source"] for node in inputs_of(trace.graph)}
    outputs = outputs_of(trace.graph)

    def carried(old: Any, template: Any) -> bool:
        """Whether a program can stand for an assignment, which it then does."""
        if isinstance(template, Value):
            return objects.is_value(old) and Value(old) == template
        if type(template) is not tuple:
            return template is not MISSING and template.value is old
        if template[0] == TUPLE and type(old) is template[1] and len(old) == len(template[2]):
            return all(map(carried, old, template[2]))
        if template[0] != TENSOR or id(old) not in sources:
            return False
        source, result = sources[id(old)], trace.results[template[1]]
        if result.same_as == source:
            return True
        if source not in read and store.slot(old) not in registered:
            dropped.append(source)
            return True
        shape, dtype = outputs[result.position].meta["spec"]
        if (tuple(map(int, shape)), dtype) != spec_of(old) or _is_tied(call, old):
            return False
        changes[source] = result.position
        return True

    for effect in trace.effects:
        if effect.number >= given:
            owner = surroundings.objects[effect.number - given]
            if isinstance(owner, _OPERATORS):
                continue
            if not carried(_value_before(effect, owner), effect.value):
                what = "the contents" if effect.key is None else repr(effect.key)
                raise BridgeError(
                    f"the call changes {what} of a {type(owner).__name__}, and an export can keep "
                    "only tensors of a fixed shape as state. Keep it in a buffer; if only the "
                    "first call sets it, call the model once before exporting"
                )
    return changes, dropped


def _value_before(effect: Effect, owner: Any) -> Any:
    if effect.kind not in (ATTRIBUTE, ENTRY):
        return MISSING
    members: Any = objects.attributes(owner) if effect.kind == ATTRIBUTE else objects.items(owner)
    return members.get(effect.key, MISSING)


def _is_tied(call: Call, tensor: torch.Tensor) -> bool:
    """An assignment to one of a tensor's names would leave the others with the old value."""
    name = call.core.store.slot(tensor).name
    return any(name in names for names in call.core.store.ties())
