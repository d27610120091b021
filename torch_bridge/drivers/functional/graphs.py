"""The graphs behind a model's derivatives, and how JAX runs them."""

import dataclasses
from collections.abc import Callable, Collection, Mapping
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax.interpreters import ad
from torch import fx

from torch_bridge.capture.backward import COTANGENT, Backward
from torch_bridge.capture.repeated import Slots, Vector
from torch_bridge.capture.trace import Trace
from torch_bridge.drivers.functional.derivatives import Named
from torch_bridge.drivers.functional.transposing import transpose
from torch_bridge.errors import BridgeError
from torch_bridge.ir.graph import outputs_of
from torch_bridge.mends import mended
from torch_bridge.passes import partition
from torch_bridge.passes.pipeline import PASSES, before_partition
from torch_bridge.stages.compiler import Compiler
from torch_bridge.targets import Target
from torch_bridge.xla import residents
from torch_bridge.xla.jaxprs import rewritten
from torch_bridge.xla.status import Status
from torch_bridge.xla.varying import vary, varying

KEY = "key"  # The source of the random key.


class Captures(Protocol):
    """Traces a call again."""

    def with_gradients(self, wanted: Collection[int]) -> tuple[Trace, Mapping[int, int]]:
        """With these inputs requiring one. It also gives the input of each leaf, for ties."""

    def repeated(self, slots: Slots) -> tuple[fx.Graph, list[Any]]:
        """As `capture.repeated.record` does."""


def positions(trace: Trace) -> list[int]:
    """Those of a trace's results and written values, which are the outputs of its function."""
    writes = sorted(trace.writes, key=lambda write: write.source)
    return [result.position for result in trace.results] + [write.position for write in writes]


def carriers(trace: Trace) -> list[int]:
    """For each of those, the position of the value that takes its gradient."""
    history = {w.position: w.with_history for w in trace.writes if w.with_history is not None}
    return [history.get(position, position) for position in positions(trace)]


class Runner:
    """Lowers the graphs of one call inside the caller's JAX program."""

    def __init__(self, compiler: Compiler, admit: Callable[[], None]) -> None:
        self.compiler, self._admit = compiler, admit
        self.target = _target(compiler)
        # Fused attention has one derivative, and a kernel has no transpose.
        passes = tuple(name for name in self.target.passes if name != "attention")
        self.plain_target = dataclasses.replace(self.target, passes=passes, kernels=())
        self.status = Status()  # It has the conditions of every forward pass lowered so far.

    def function(
        self, graph: fx.Graph, sources: Collection[Any], target: Target
    ) -> Callable[[Named, Status], list[Any]]:
        """The graph after the passes. It has to be called inside `mended`."""
        computation = self.compiler.computation(graph, target=target)
        if computation.inputs.keys() - sources:
            raise _differs()
        residents.make_room(lambda: len(computation.graph.nodes))  # JAX is about to compile it.
        self._admit()
        return lambda inputs, status: computation(inputs, inputs.get(KEY), status)

    def mended(self, run: Callable[[], Any]) -> Any:
        """`run()`, around the faults of the target's compiler."""
        return rewritten(run, lambda jaxpr: mended(jaxpr, self.target.faults))()

    def forward(self, graph: fx.Graph, inputs: Named) -> tuple[list[Any], Any]:
        """The outputs of a forward pass, and its status."""
        function, status = self.function(graph, inputs, self.target), self.status.inner()
        return self.mended(lambda: (function(inputs, status), status.array()))


class TracedPasses:
    """The `Passes` of a call, from its trace in grad mode."""

    def __init__(
        self, runner: Runner, captures: Captures, plain: Trace, wanted: Collection[int]
    ) -> None:
        self._runner, self._captures = runner, captures
        self._trace, self._sources = trace, _ = captures.with_gradients(wanted)
        if _specs(trace) != _specs(plain):
            raise _differs()
        self.outputs: list[int] = []
        if trace.backward is not None:
            if trace.backward.error is not None:
                raise trace.backward.error
            self._whole = trace.backward
            self._cut = before_partition(self._whole, runner.target, runner.compiler.options)
            self._kept = partition.residuals(self._cut, ())  # Arrays keep their old values.
            self.outputs = [n for n, at in enumerate(carriers(trace)) if at in self._cut.outputs]

    def forward(self, inputs: Named) -> tuple[list[Any], Named]:
        trace = self._trace
        graph = partition.forward_graph(self._cut, self._kept) if self.outputs else trace.graph
        outputs, status = self._runner.forward(graph, inputs)
        kept = enumerate(outputs[len(outputs_of(trace.graph)) :])
        results = [*(outputs[position] for position in positions(trace)), status]
        return results, {(partition.RESIDUAL, number): array for number, array in kept}

    def gradient(self, inputs: Named, slots: Slots) -> Named:
        if len(slots) == 2:
            function = self._first(inputs, slots, self._cut, self._kept, self._runner.target)
        else:
            self._require_no_padding()
            function = self._repeated(inputs, slots)
        # As a pytree, a dict has to have keys of one kind.
        found = self._runner.mended(lambda: list(map(function(inputs).get, slots[-1])))
        return {key: x for key, x in zip(slots[-1], found) if x is not None}

    def transposed(self, inputs: Named, slots: Slots, slot: int, types: Named) -> Named:
        self._require_no_padding()
        zeros = {Vector(slot, key): ad.zeros_like_aval(kind) for key, kind in types.items()}
        if len(slots) == 2:
            function = self._first(
                inputs | zeros, slots, self._whole, [], self._runner.plain_target
            )
        else:
            function = self._repeated(inputs | zeros, slots)
        vectors = [inputs[Vector(len(slots) - 1, key)] for key in slots[-1]]

        def linear(*given: Any) -> list[Any]:
            found = function(inputs | dict(zip(zeros, given)))
            return [found.get(key, jnp.zeros_like(x)) for key, x in zip(slots[-1], vectors)]

        results = self._runner.mended(lambda: transpose(linear, list(zeros.values()), vectors))
        return dict(zip(types, results))

    def _require_no_padding(self) -> None:
        if self._trace.sizes is not None:
            raise BridgeError(
                "this call is padded, and so has only a first derivative in reverse mode. Where a "
                "size depends on values, as that of x[mask] does, use torch.where. Where the "
                "arguments' sizes vary, pass buckets=False"
            )

    def _first(
        self, inputs: Named, slots: Slots, backward: Backward, kept: Any, target: Target
    ) -> Callable[[Named], Named]:
        places = carriers(self._trace)
        given = {(COTANGENT, places[number]): Vector(0, number) for number in slots[0]}
        leaves = [n for n in backward.inputs if self._sources.get(n, n) in slots[1]]
        graph, numbers = partition.backward_graph(backward, kept, [p for _, p in given], leaves)
        function = self._runner.function(graph, {*inputs, *given}, target)

        def gradients(inputs: Named) -> Named:
            # For complex numbers, PyTorch's gradient is the conjugate of JAX's.
            cotangents = {source: jnp.conj(inputs[vector]) for source, vector in given.items()}
            found: Named = {}
            for leaf, gradient in zip(numbers, function(inputs | cotangents, Status())):
                number = self._sources.get(leaf, leaf)
                gradient = _like(jnp.conj(gradient), inputs[number])
                found[number] = found[number] + gradient if number in found else gradient
            return found

        return gradients

    def _repeated(self, inputs: Named, slots: Slots) -> Callable[[Named], Named]:
        graph, keys = self._captures.repeated(slots)
        function = self._runner.function(graph, inputs, self._runner.plain_target)
        return lambda inputs: {
            key: _like(gradient, inputs[key])
            for key, gradient in zip(keys, function(inputs, Status()))
        }


def _like(gradient: Any, array: Any) -> Any:
    return vary(gradient.astype(array.dtype), varying([array]))


def _target(compiler: Compiler) -> Target:
    """The caller may split a program over several devices, and XLA cannot split a kernel."""
    target, place = compiler.target().without_options(), compiler.placement
    # The caller's arrays may lie on another mesh than the wrapper's, or inside a shard_map.
    passes = tuple(name for name in target.passes if PASSES[name].alone)
    target = dataclasses.replace(target, passes=passes)
    alone = place.is_absent or jax.device_count() == 1
    whole = alone or place.mesh is not None or compiler.options.kernels == "pallas"
    return target if whole else target.within_xla()


def _differs() -> BridgeError:
    return BridgeError(
        "the model reads or returns other tensors in grad mode than under torch.no_grad(), so JAX "
        "cannot differentiate it. Make its inputs and outputs the same in both"
    )


def _specs(trace: Trace) -> list[Any]:
    outputs = outputs_of(trace.graph)
    return [outputs[position].meta["spec"] for position in positions(trace)]
