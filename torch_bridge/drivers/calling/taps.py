"""Gives autograd the gradients of results that a call has computed its other results from.

The call's node takes all results at once, and knows nothing of the way from one to another. So each
such activation gets a node of its own, a tap, and one more serves all the final results. The taps
form a chain in the order of the backward pass. Each hands the call's node what came from outside.
If somebody looks at an activation further on, it also computes that one's share and sends it there.
"""

import dataclasses
import functools
import weakref
from typing import Any

import torch

from torch_bridge.capture.backward import Backward
from torch_bridge.compat import torch_private
from torch_bridge.errors import BridgeError
from torch_bridge.passes.partition import TOTAL


@dataclasses.dataclass
class Flow:
    """What the taps of a call have found in one backward pass, by the results' positions."""

    sent: dict[int, torch.Tensor] = dataclasses.field(default_factory=dict)
    # Those whose hooks have changed their gradients. The call's node gets these whole.
    replaced: set[int] = dataclasses.field(default_factory=set)


class Flows(dict[int, Flow]):
    """The flows of the backward passes that are under way. Threads may run several at once."""

    def current(self) -> Flow:
        """That of the pass which calls this."""
        task = torch_private.backward_task()
        if task not in self:
            self[task] = Flow()
            torch_private.after_backward(functools.partial(self.pop, task))
        return self[task]


class _Activation:
    """It holds no tensor or hook alive, since those hold the graph."""

    def __init__(self, result: torch.Tensor) -> None:
        result.register_hook(print).remove()  # Makes the dict of hooks, which outlives the tensor.
        self._result = weakref.ref(result)
        self._hooks = weakref.ref(torch_private.gradient_hooks(result))

    def has_hooks(self) -> bool:
        return bool(self._hooks())

    def is_observed(self) -> bool:
        """Autograd does not tell which tensors `torch.autograd.grad` has asked for."""
        result = self._result()
        asked = result is not None and (result.retains_grad or not torch_private.is_whole_pass())
        return asked or self.has_hooks()


class _Chain:
    def __init__(self, backward: Backward, node: Any) -> None:
        self.backward, self.node = backward, node
        self.activations: dict[int, _Activation] = {}  # The earliest first.

    def passed_on(self, arrived: dict[int, Any], earlier: int) -> tuple[dict[int, Any], Any]:
        """For the tap that follows this many: what goes to the call's node, and to the next tap."""
        past, positions = self.node.past, list(self.activations)[:earlier]
        observed = [position for position in positions if self.activations[position].is_observed()]
        if past is None or not (observed or past.flows):
            return arrived, None
        flow = past.flows.current()
        outside = {
            p: rest for p, g in arrived.items() if (rest := self._rest(flow, p, g)) is not None
        }
        if outside and observed:
            totals = past.differentiate(outside, [(TOTAL, position) for position in observed])
            for (_, position), total in totals.items():
                if total is not None:
                    total = total.to(self.backward.devices[self.backward.outputs.index(position)])
                    flow.sent[position] = flow.sent.get(position, 0) + total
        onward = flow.sent.get(positions[-1]) if positions else None
        if onward is not None and self.activations[positions[-1]].has_hooks():
            onward = onward.clone()  # A hook may write to it.
        return outside | {p: arrived[p] for p in arrived.keys() & flow.replaced}, onward

    def _rest(self, flow: Flow, position: int, gradient: torch.Tensor) -> torch.Tensor | None:
        """The part of a gradient that did not come from the other taps."""
        sent, with_history = flow.sent.pop(position, None), torch.is_grad_enabled()
        if sent is None:
            return gradient
        if gradient is sent or (not with_history and torch.equal(gradient, sent)):
            return None
        if self.backward.totals[position].meta.get("hooked"):
            raise BridgeError(
                "a result of the call has a gradient hook from inside forward, which would miss "
                "what reaches the result from outside. Register the hook after the call"
            )
        if self.activations[position].has_hooks() and not with_history:
            flow.replaced.add(position)
        return gradient - sent


class Tap(torch.autograd.Function):
    """Its inputs are its results as the call's node has them, and the next tap's result."""

    @staticmethod
    def forward(ctx: Any, chain: _Chain, results: dict[int, Any], *inputs: Any) -> Any:
        ctx.chain, ctx.positions, ctx.earlier = chain, list(results), len(chain.activations)
        ctx.set_materialize_grads(False)
        return tuple(result.detach() for result in results.values())

    @staticmethod
    def backward(ctx: Any, *cotangents: torch.Tensor | None) -> Any:
        arrived = {p: tensor for p, tensor in zip(ctx.positions, cotangents) if tensor is not None}
        given, onward = ctx.chain.passed_on(arrived, ctx.earlier)
        return None, None, *map(given.get, ctx.positions), onward


def follow(result: torch.Tensor) -> None:
    """For a result whose contents have moved into another Python object."""
    if isinstance(chain := getattr(result.grad_fn, "chain", None), _Chain):
        for position in chain.activations.keys() & result.grad_fn.positions:  # type: ignore[union-attr]
            chain.activations[position] = _Activation(result)


def tapped(backward: Backward, made: dict[int, torch.Tensor]) -> dict[int, torch.Tensor]:
    """The results of a call's node, by position, each behind its tap."""
    chain, results, last = _Chain(backward, made[backward.outputs[0]].grad_fn), {}, None
    for position, total in reversed(backward.totals.items()):
        (last,) = Tap.apply(chain, {position: made[position]}, made[position], last)
        results[position], chain.activations[position] = last, _Activation(last)
        if total.meta.get("leaf"):
            last.retain_grad()
    if final := {position: made[position] for position in made if position not in results}:
        results.update(zip(final, Tap.apply(chain, final, *final.values(), last)))
    return results
