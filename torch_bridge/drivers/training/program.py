"""One captured loss as the program `(state, inputs) -> (next state, results, status)`."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh
from torch import fx

from torch_bridge.capture.backward import COTANGENT
from torch_bridge.capture.trace import Trace
from torch_bridge.drivers.functional import state
from torch_bridge.drivers.training.optimizer import Optimizer
from torch_bridge.drivers.training.remat import rematerialize
from torch_bridge.errors import BridgeError
from torch_bridge.ir.dtypes import exact_dtype
from torch_bridge.ir.graph import inputs_of, is_random, outputs_of
from torch_bridge.ops.context import Condition
from torch_bridge.ops.lowering import Lowering, key_from_seed
from torch_bridge.passes.partition import joint_graph
from torch_bridge.passes.pipeline import optimize
from torch_bridge.signature.template import TENSOR, Builder
from torch_bridge.stages.compiler import Compiler
from torch_bridge.stages.frame import Frame


@dataclasses.dataclass(frozen=True)
class Settings:
    """The options of a train step that shape its program."""

    accumulate: int
    blocks: Collection[str]
    autocast: bool
    donate: bool


class State(NamedTuple):
    """What a step is donated, and returns."""

    params: dict[str, Any]
    optimizer: dict[str, Any]
    written: dict[int, Any]  # The other tensors that the loss changes, by the input's number.


class StepProgram:
    """Takes a `State`, the inputs that are only `read`, and a seed. Expects x64 to be on.

    `trained` gives the input's number for each parameter's name. The arguments that are `split`
    come whole, and the trace saw one part of them.
    """

    def __init__(
        self,
        trace: Trace,
        frame: Frame,
        trained: Mapping[str, int],
        split: Collection[int],
        optimizer: Optimizer,
        compiler: Compiler,
        settings: Settings,
    ) -> None:
        self.trace, self.trained = trace, trained
        self._split, self._optimizer, self._settings = split, optimizer, settings
        self._target, self._placement = compiler.target(), compiler.placement
        self._loss = _loss_position(trace)
        assert trace.backward is not None
        sources = state.sources(frame)
        names = {number: name for name, number in trained.items()}
        owners = {
            leaf: names[source]
            for leaf in trace.backward.inputs
            if (source := sources.get(id(frame.tensor(leaf)), leaf)) in names
        }
        graph, leaves = joint_graph(trace.backward, [self._loss], owners)
        if not leaves:
            raise _no_gradient()
        self._owners = [owners[leaf] for leaf in leaves]  # Of each gradient. Ties have several.
        self._forward = len(trace.backward.forward)
        compiler.admit(graph)
        graph = optimize(graph, self._target, (), compiler.options.precision)
        if settings.blocks:
            graph = rematerialize(graph, self._forward, self._loss, settings.blocks)
        self.graph: fx.Graph = graph
        used = [node.meta["source"] for node in inputs_of(graph)]
        state.refuse_stale_views(frame, used, names)
        self.written = [w.source for w in trace.writes if w.source not in names]
        self.read = [n for n in used if type(n) is int and n not in names and n not in self.written]
        self.conditions: list[Condition] = []
        self.layouts: dict[int, jax.ShapeDtypeStruct] = {}
        for number in (*names, *self.written, *self.read):
            if number < frame.given:
                shape, dtype, _ = frame.arguments.specs[number]
            else:
                shape, dtype = frame.tensor(number).shape, frame.tensor(number).dtype
            sharding = frame.sharding_of(number, tuple(shape))
            self.layouts[number] = jax.ShapeDtypeStruct(
                shape, exact_dtype(dtype), sharding=sharding
            )

    def lower(self) -> jax.stages.Lowered:
        """The program before XLA has seen it. Nothing is allocated."""
        whole = self._placement.state_sharding(None, ())
        changing = State(
            {name: self.layouts[number] for name, number in self.trained.items()},
            dict(self._optimizer.structs),
            {number: self.layouts[number] for number in self.written},
        )
        outputs, parts = outputs_of(self.graph), self._settings.accumulate
        shapes = [outputs[result.position].meta["spec"].shape for result in self.trace.results]
        results = [whole if parts > 1 else self._placement.argument_sharding(s) for s in shapes]

        def train_step(*arguments: Any) -> Any:
            return self._function(*arguments)

        function = jax.jit(
            train_step,
            donate_argnums=(0,) if self._settings.donate else (),
            out_shardings=(jax.tree.map(lambda x: x.sharding, changing), results, whole),
            keep_unused=True,
        )
        read = {number: self.layouts[number] for number in self.read}
        traced = function.trace(
            changing, read, jax.ShapeDtypeStruct((2,), np.uint32, sharding=whole)
        )
        absent = isinstance(self._target.mesh, AbstractMesh)
        return traced.lower(lowering_platforms=(self._target.name,) if absent else None)

    def _function(self, before: State, read: dict[int, Any], seed: Any) -> Any:
        arrays = (
            read | before.written | {n: before.params[name] for name, n in self.trained.items()}
        )
        key = key_from_seed(seed) if is_random(self.graph) else None
        passes = self._accumulated if self._settings.accumulate > 1 else self._passes
        changed, gradients, results, status = passes(arrays, key)
        arrays |= changed
        params = {name: arrays[number] for name, number in self.trained.items()}
        positions = [result.position for result in self.trace.results]
        loss = results[positions.index(self._loss)].reshape(())
        params, optimizer = self._optimizer.update(params, gradients, before.optimizer, loss)
        after = State(params, optimizer, {number: arrays[number] for number in self.written})
        if self.conditions:
            after = jax.tree.map(
                lambda new, old: jax.lax.select(status[0] < 0, new, old), after, before
            )
        return after, results, status

    def _passes(self, arrays: Mapping[int, Any], key: Any) -> tuple[Any, ...]:
        """The changed inputs, the gradients, the results and the status, for one batch."""
        shape = outputs_of(self.graph)[self._loss].meta["spec"].shape
        given: dict[Any, Any] = {**arrays, (COTANGENT, self._loss): jnp.ones(shape)}
        lowering = Lowering(self._target, key)
        outputs = lowering.run(
            self.graph, *(given[n.meta["source"]] for n in inputs_of(self.graph))
        )
        self.conditions = [condition for condition, _, _ in lowering.conditions]
        gradients: dict[str, Any] = {}
        for name, gradient in zip(self._owners, outputs[self._forward :], strict=True):
            gradient = self._placed(gradient, self.layouts[self.trained[name]].sharding)
            gradients[name] = gradients[name] + gradient if name in gradients else gradient
        changed = {write.source: outputs[write.position] for write in self.trace.writes}
        results = [outputs[result.position] for result in self.trace.results]
        status = lowering.status()
        return changed, gradients, results, jnp.array([-1.0, 0.0]) if status is None else status

    def _accumulated(self, arrays: dict[int, Any], key: Any) -> tuple[Any, ...]:
        """`_passes` over the parts of a batch in turn, with the mean loss and its gradients."""
        count = self._settings.accumulate
        parts = {
            n: x.reshape(count, -1, *x.shape[1:]) for n, x in arrays.items() if n in self._split
        }

        def one(carried: Any, inputs: Any) -> Any:
            (changed, total, status), (index, part) = carried, inputs
            layout = self._placement.argument_sharding
            part = {number: self._placed(x, layout(x.shape)) for number, x in part.items()}
            own = None if key is None else jax.random.fold_in(key, index)
            changed, gradients, results, latest = self._passes(arrays | part | changed, own)
            total = {name: total[name] + gradient / count for name, gradient in gradients.items()}
            return (changed, total, jnp.where(status[0] < 0, latest, status)), results

        start = (
            {write.source: arrays[write.source] for write in self.trace.writes},
            {name: jnp.zeros_like(arrays[self.trained[name]]) for name in self._owners},
            jnp.array([-1.0, 0.0]),
        )
        steps = jnp.arange(count, dtype=np.uint32), parts
        (changed, gradients, status), stacked = jax.lax.scan(one, start, steps)
        results = [
            values.mean(0) if result.position == self._loss else values
            for result, values in zip(self.trace.results, stacked)
        ]
        return changed, gradients, results, status

    def _placed(self, array: Any, sharding: Any) -> Any:
        if self._target.mesh is None:
            return array
        return jax.lax.with_sharding_constraint(array, sharding)


def _loss_position(trace: Trace) -> int:
    """The output that is the loss: what is returned, its first item, or its entry "loss"."""
    markers = [(TENSOR, result) for result in trace.results]
    effects = Builder(markers, trace.code, lambda number: None)
    for effect in trace.effects:  # The returned value may refer to objects that they made.
        if type(effect.value) is tuple:
            effects.build(effect.value)
    found = effects.build(trace.template)
    if isinstance(found, (tuple, list)) and found and not any(found is m for m in markers):
        found = found[0]
    if isinstance(found, Mapping):
        found = found.get("loss")
    if not any(found is marker for marker in markers):
        raise BridgeError(
            "loss_fn has to return the loss as a tensor: alone, first in a tuple, or under the key "
            "'loss'. A Hugging Face model has a loss only if it is given labels"
        )
    position: int = found[1].position
    shape, dtype = outputs_of(trace.graph)[position].meta["spec"]
    if np.prod(shape) != 1 or not dtype.is_floating_point:
        raise BridgeError(
            f"the loss has the shape {list(shape)} and the dtype {dtype}, but has to be one real "
            "number. Reduce it with .mean() or .sum()"
        )
    if trace.backward is None or position not in trace.backward.outputs:
        raise _no_gradient()
    if trace.backward.error is not None:
        raise trace.backward.error
    return position


def _no_gradient() -> BridgeError:
    return BridgeError(
        "the loss depends on none of the model's parameters that require a gradient. Compute it "
        "from the model that loss_fn is given, outside torch.no_grad() and without detach()"
    )
