"""One traced loss as a function from the state and a batch to the next state and the results."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

import jax.numpy as jnp

from torch_bridge.capture.backward import COTANGENT
from torch_bridge.capture.results import Write
from torch_bridge.capture.trace import Trace
from torch_bridge.drivers.training.accumulation.parts import Parts
from torch_bridge.drivers.training.accumulation.rewriting import Whole
from torch_bridge.drivers.training.blocks import mark_blocks, require_blocks
from torch_bridge.drivers.training.loss import loss_position, no_gradient
from torch_bridge.drivers.training.optimizer import Optimizer
from torch_bridge.ir.graph import outputs_of
from torch_bridge.passes.partition import joint_graph
from torch_bridge.passes.pipeline import IN_STEPS
from torch_bridge.stages import Call
from torch_bridge.xla.status import Status

OPTIMIZER = "optimizer"  # The source of its state.


@dataclasses.dataclass(frozen=True)
class Settings:
    """The options of a train step that shape its program."""

    accumulate: int
    blocks: Collection[str]
    autocast: bool
    donate: bool
    offload: bool


class Update:
    """A program's function. It returns the trace's results, `writes`, and the optimizer's state.

    `trained` gives the input's number for each parameter's name. The arguments that are `split`
    come whole, and the trace saw one part of them.
    """

    def __init__(
        self, call: Call, trace: Trace, whole: Whole | None, trained: Mapping[str, int],
        split: Collection[int], optimizer: Optimizer, settings: Settings,
    ) -> None:  # fmt: skip
        self._trace, self._trained, self._optimizer = trace, trained, optimizer
        self._placement, self._loss = call.core.placement, loss_position(trace)
        assert trace.backward is not None
        sources, names = call.sources(), {number: name for name, number in trained.items()}
        owners = {
            leaf: names[source]
            for leaf in trace.backward.inputs
            if (source := sources.get(id(call.tensor(leaf)), leaf)) in names
        }
        totals = [total.node for total in whole.totals] if whole else []
        backward = dataclasses.replace(trace.backward, forward=[*trace.backward.forward, *totals])
        graph, leaves = joint_graph(backward, [self._loss], owners)
        if not leaves:
            raise no_gradient()
        self._owners = [owners[leaf] for leaf in leaves]  # Of each gradient. Ties have several.
        self._layouts = {name: call.slot(number).sharding for name, number in trained.items()}
        self._forward = len(backward.forward)
        self._kept = [result.position for result in trace.results]
        self._kept += trace.sizes.found.values() if trace.sizes else ()
        self._kept += range(self._forward - len(totals), self._forward)
        mark_blocks(graph, settings.blocks)
        if settings.offload:
            require_blocks(graph)
        offloads = settings.offload or any("offloads" in x.meta for x in backward.graph.nodes)
        self.computation = call.core.compiler.computation(
            graph, added=IN_STEPS + ["offload"] * offloads
        )
        read, self._count = self.computation.inputs, settings.accumulate
        self._parts = Parts(call.core, trace, whole, read, split, self._count) if whole else None
        others = [Write(w.source, w.position) for w in trace.writes if w.source not in names]
        self.writes = [Write(n, at) for at, n in enumerate(names, self._forward)] + others

    def __call__(self, given: dict[Any, Any], key: Any, status: Status) -> list[Any]:
        if self._parts is None:
            changed, gradients, results = self._passes(given, key, status)
        else:
            zeros = {name: jnp.zeros_like(given[self._trained[name]]) for name in self._owners}
            changed, gradients, results, loss = self._parts(self._passes, zeros, given, key, status)
            results[self._loss] = loss
        given = given | changed
        params = {name: given[number] for name, number in self._trained.items()}
        loss = results[self._loss].reshape(())
        params, optimizer = self._optimizer.update(params, gradients, given[OPTIMIZER], loss)
        layout = self._placement.argument_sharding
        outputs = {
            position: self._placement.constrain(x, layout(() if self._parts else x.shape))
            for position, x in results.items()
        }
        given |= {number: params[name] for name, number in self._trained.items()}
        outputs |= {write.position: given[write.source] for write in self.writes}
        return [*map(outputs.get, range(self._forward + len(params))), optimizer]

    def _passes(self, arrays: dict[Any, Any], key: Any, status: Status) -> tuple[Any, Any, Any]:
        """The changed inputs, the gradients, and the results by position, for one batch."""
        shape = outputs_of(self.computation.graph)[self._loss].meta["spec"].shape
        share = jnp.full(shape, 1 / self._count)
        outputs = self.computation(arrays | {(COTANGENT, self._loss): share}, key, status)
        gradients: dict[str, Any] = {}
        for name, gradient in zip(self._owners, outputs[self._forward :], strict=True):
            gradient = self._placement.constrain(gradient, self._layouts[name])
            gradients[name] = gradients[name] + gradient if name in gradients else gradient
        changed = {write.source: outputs[write.position] for write in self._trace.writes}
        return changed, gradients, {position: outputs[position] for position in self._kept}
