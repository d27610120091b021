"""`create_graph=True`: the backward pass as a compiled call of its own, with its own backward.

That call runs the model's forward again, and takes the gradient inside.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from torch_bridge.capture.trace import Trace, is_capturing
from torch_bridge.errors import BridgeError
from torch_bridge.ir.graph import is_random
from torch_bridge.signature.template import KNOWN, Flattener, leaves
from torch_bridge.stages import Call, resolve
from torch_bridge.stages.key import modes
from torch_bridge.stages.scan import Scan

_functions: weakref.WeakKeyDictionary[Scan, Callable[..., Any]] = weakref.WeakKeyDictionary()


def _refusal(reason: str) -> BridgeError:
    return BridgeError(
        f"create_graph=True has to repeat the call, but {reason}. Call the original module here"
    )


def _obstacle(call: Call, trace: Trace) -> str | None:
    if trace.writes or trace.effects:
        return "it changes state"
    if is_random(trace.graph):
        return "it draws random numbers"
    if modes() != call.key.modes or not call.scan.is_current():
        return "the model or autocast has changed since"
    known = any(type(leaf) is tuple and leaf[0] == KNOWN for _, leaf in leaves(trace.template))
    if known or any(tensor.requires_grad for tensor in trace.strays):
        return "it shares objects or tensors with code outside the model"
    return None


def _pullback(state: Sequence[torch.Tensor]) -> Callable[..., Any]:
    def pullback(model: Any, method: Any, arguments: Any, cotangents: Any, wanted: Any) -> Any:
        if not is_capturing():  # On real tensors, a gradient would run on into the arguments' past.
            raise _refusal("its backward pass cannot be compiled for a second derivative")
        given, returned = Flattener(), Flattener(arrays=torch.Tensor)
        given.describe(arguments)
        returned.describe(resolve(model, method)(*arguments[0], **arguments[1]))
        inputs = [*given.tensors, *state, *reversed(returned.tensors)]
        return torch.autograd.grad(
            [returned.tensors[number] for number in cotangents],
            [inputs[number] for number in wanted],
            list(cotangents.values()),
            create_graph=True,
            allow_unused=True,
        )

    return pullback


def gradients(
    call: Call, trace: Trace, given: dict[int, torch.Tensor], wanted: Sequence[Any],
    again: Callable[..., Any],
) -> dict[Any, Any]:  # fmt: skip
    """What `Gradients.run` gives, with a history."""
    if reason := _obstacle(call, trace):
        raise _refusal(reason)
    numbers = {result.position: number for number, result in enumerate(trace.results)}
    cotangents = {numbers[position]: tensor for position, tensor in given.items()}
    # The results count back from the end of the inputs.
    places = [n if type(n) is int else ~numbers[n[1]] for n in wanted]
    arguments = call.arguments.in_full().rebuild(call.arguments.tensors)[:2]
    pullback = _functions.setdefault(call.scan, _pullback(call.scan.tensors))
    found = again(call.core, pullback, (call.method, arguments, cotangents, places), {})
    return dict(zip(wanted, found))
