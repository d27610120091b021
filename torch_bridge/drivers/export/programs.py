"""Captures a call at one choice of symbols, and turns it into a serialised JAX program."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch import fx

from torch_bridge.capture.inputs import Form
from torch_bridge.capture.trace import ModelError, Request, Trace, capture
from torch_bridge.compat import jax_private
from torch_bridge.compat.torch_symbolic import python_dispatcher
from torch_bridge.drivers.calling.eager import located
from torch_bridge.drivers.export.changes import changed_state
from torch_bridge.drivers.export.describe import describe
from torch_bridge.drivers.export.dimensions import Shapes
from torch_bridge.drivers.export.expressions import Expression, evaluate
from torch_bridge.drivers.export.scope import Scope
from torch_bridge.drivers.export.structure import Node
from torch_bridge.drivers.export.symbols import Symbols
from torch_bridge.errors import BridgeError, BridgeIndexError
from torch_bridge.ir.dtypes import exact_dtype
from torch_bridge.ir.graph import (
    SYMBOLIC,
    Spec,
    extract,
    has_condition,
    inputs_of,
    is_random,
    outputs_of,
)
from torch_bridge.ops.context import Condition
from torch_bridge.ops.lowering import Lowering, key_from_seed
from torch_bridge.passes.pipeline import optimize
from torch_bridge.signature.template import Builder
from torch_bridge.stages.compiler import refuse_host_operators
from torch_bridge.stages.engine import Engine
from torch_bridge.stages.frame import Frame
from torch_bridge.stages.overlap import OverlapCheck
from torch_bridge.state.convert import copy_to_torch
from torch_bridge.targets import PORTABLE

_MOST_ASSUMPTIONS = 32


@dataclasses.dataclass
class ExportedProgram:
    """`(written state, read state, inputs, seed?) -> (written state, results, status?)`, flat."""

    serialized: bytes
    guards: list[Expression]
    writes: list[torch.Tensor]
    reads: list[torch.Tensor]
    dropped: list[torch.Tensor]  # The call replaces them, and the program does not.
    random: bool
    result: Node
    conditions: list[dict[str, str]]


class Exporter:
    """Makes the programs of one call. The caller holds the engine's lock, with x64 on."""

    def __init__(
        self, engine: Engine, frame: Frame, shapes: Shapes, platforms: Sequence[str]
    ) -> None:
        self._engine, self._frame, self._shapes, self._platforms = engine, frame, shapes, platforms
        precision = engine.compiler.target().matmul_precision
        self._target = PORTABLE.under(engine.options, precision)

    def __call__(self, symbols: Symbols) -> ExportedProgram:
        frame = self._frame
        specs = [
            Spec(tuple(evaluate(axis, symbols.sizes) for axis in shape), dtype)
            for shape, (_, dtype, _) in zip(self._shapes.axes, frame.arguments.specs)
        ]
        trace, result = self._capture(symbols, specs)
        changes, dropped = changed_state(frame, trace)
        returned = Builder(trace.results).build(trace.template)
        outputs = outputs_of(trace.graph)
        wanted = [outputs[p] for p in (*changes.values(), *(r.position for r in returned))]
        graph = extract(trace.graph, wanted, filter(has_condition, trace.graph.nodes))
        refuse_host_operators(graph, "an export runs without PyTorch")
        graph = optimize(graph, self._target, (), self._engine.options.precision)
        used = (node.meta["source"] for node in inputs_of(graph))
        reads = [source for source in used if source >= frame.given and source not in changes]
        state = {source: frame.tensor(source) for source in (*changes, *reads)}
        inputs = {n: Spec(tuple(t.shape), t.dtype) for n, t in state.items()} | dict(
            enumerate(specs)
        )
        serialized, conditions, assumed = self._serialize(graph, inputs, len(changes), symbols)
        return ExportedProgram(
            serialized,
            [*symbols.guards(), *assumed],
            [state[source] for source in changes],
            [state[source] for source in reads],
            [frame.tensor(source) for source in dropped],
            is_random(graph),
            result,
            [_condition_entry(condition) for condition in conditions],
        )

    def _capture(self, symbols: Symbols, specs: list[Spec]) -> tuple[Trace, Node]:
        """The trace of a function that returns a list of tensors, and the result's structure."""
        engine, frame = self._engine, self._frame
        device = next((tensor.device for tensor in frame.scan.tensors), torch.device("cpu"))
        described = []

        def flat_call(*args: Any, **kwargs: Any) -> list[torch.Tensor]:
            tensors: list[torch.Tensor] = []

            def leaf(value: Any) -> Node | None:
                if isinstance(value, SYMBOLIC):
                    return {"type": "size", "value": symbols.expression(value)}
                if not isinstance(value, torch.Tensor):
                    return None
                tensors.append(value)
                return {"type": "array", "index": len(tensors) - 1}

            # Some composite operators take symbolic sizes only in their Python form.
            with python_dispatcher() if symbols.shape_env else contextlib.nullcontext():
                returned = engine.model(*args, **kwargs)
            described.append(describe(returned, "the result", leaf))
            return tensors

        forms = [Form(*spec, device=device) for spec in specs]
        value_of = functools.partial(self._example_value, symbols, device)
        surroundings = frame.scan.surroundings
        request = Request(
            flat_call, frame.arguments, forms, surroundings, engine.model, {}, value_of
        )
        engine.stats.traces += 1
        try:
            trace = capture(dataclasses.replace(request, shape_env=symbols.shape_env))
        except ModelError as failure:
            raise located(failure.__cause__ or failure, failure) from failure.__cause__
        if trace.guesses and engine.options.strict:
            raise BridgeError(
                f"the code at {trace.guesses[0]} depends on the value of a tensor, and strict=True "
                "forbids an export that is specialised to it. Use torch.where or torch.cond there"
            )
        frame.strays = trace.strays
        if trace.writes:
            OverlapCheck(trace)(frame)
        return trace, described[0]

    def _example_value(self, symbols: Symbols, device: torch.device, tensor: Any) -> torch.Tensor:
        """For code that reads values. An argument is cut or repeated to the captured sizes."""
        if isinstance(tensor, jax.ShapeDtypeStruct):
            raise BridgeError("the model reads the values of its input. Export with real arrays")
        if isinstance(tensor, torch.Tensor):
            value = self._engine.store.slot(tensor).value()
        else:
            value = copy_to_torch(tensor, device)
        given = zip(self._frame.arguments.tensors, self._shapes.axes)
        for axis, size in enumerate(next((shape for t, shape in given if t is tensor), ())):
            if (wanted := evaluate(size, symbols.point)) != value.shape[axis]:
                positions = torch.arange(wanted, device=value.device) % value.shape[axis]
                value = value.index_select(axis, positions)
        return value

    def _serialize(
        self, graph: fx.Graph, inputs: dict[int, Spec], written: int, symbols: Symbols
    ) -> tuple[bytes, list[Condition], list[Expression]]:
        """The program, its run-time conditions, and the guards that JAX needed beyond torch's."""
        assumed: list[Expression] = []
        while True:
            scope = Scope(symbols, assumed)
            try:
                exported, conditions = self._export(graph, inputs, written, scope)
                return bytes(exported.serialize()), conditions, assumed
            except Exception as error:
                guard = scope.assumption_for(error)
                if guard is not None and guard not in assumed and len(assumed) < _MOST_ASSUMPTIONS:
                    assumed.append(guard)
                    continue
                ways = ["fewer dynamic axes"] * bool(symbols.point)
                ways += ["fewer platforms"] * (list(self._platforms) != ["cpu"])
                advice = f". It may work with {' or '.join(ways)}" if ways else ""
                raise BridgeError(f"JAX cannot export this call: {error}{advice}") from error

    def _export(
        self, graph: fx.Graph, inputs: dict[int, Spec], written: int, scope: Scope
    ) -> tuple[jax.export.Exported, list[Condition]]:
        random = is_random(graph)
        conditions: list[Condition] = []

        def program(*arrays: Any) -> list[Any]:
            key = key_from_seed(arrays[-1]) if random else None
            lowering = Lowering(self._target, key, scope.dimension)
            given = dict(zip(inputs, arrays))
            outputs = lowering.run(graph, *(given[n.meta["source"]] for n in inputs_of(graph)))
            conditions[:] = [condition for condition, _, _ in lowering.conditions]
            if (status := lowering.status()) is None:
                return outputs
            # The old state is donated, so a call that fails has to hand it back.
            state = [jnp.where(status[0] < 0, *pair) for pair in zip(outputs[:written], arrays)]
            return [*state, *outputs[written:], status]

        structs = [
            jax.ShapeDtypeStruct(tuple(map(scope.dimension, shape)), exact_dtype(dtype))
            for shape, dtype in inputs.values()
        ]
        structs += [jax.ShapeDtypeStruct((2,), np.uint32)] * random
        jitted = jax.jit(program, keep_unused=True)
        # Tracebacks would put this machine's paths into the program. These contexts are per thread.
        with (
            jax_private.full_tracebacks(True),
            jax_private.traceback_limit(0),
        ):
            return jax.export.export(jitted, platforms=self._platforms)(*structs), conditions


def _condition_entry(condition: Condition) -> dict[str, str]:
    kind = "index" if condition.error is BridgeIndexError else "check"
    return {
        "kind": "guard" if condition.error is None else kind,
        "message": condition.message,
        "where": os.path.basename(condition.where),
    }
