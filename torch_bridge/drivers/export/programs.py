"""Captures a call at one choice of symbols, and turns it into a serialised JAX program."""

import dataclasses
import functools
import os
from collections.abc import Sequence
from typing import Any

import jax
import torch

from torch_bridge.capture.inputs import Form
from torch_bridge.capture.trace import Trace
from torch_bridge.compat import jax_private
from torch_bridge.drivers.export.changes import changed_state
from torch_bridge.drivers.export.describe import describe
from torch_bridge.drivers.export.dimensions import Shapes
from torch_bridge.drivers.export.scope import Scope
from torch_bridge.drivers.export.structure import Node
from torch_bridge.drivers.export.symbols import Symbols
from torch_bridge.errors import BridgeError, BridgeIndexError
from torch_bridge.ir.dtypes import exact_dtype
from torch_bridge.ir.expressions import Expression, evaluate
from torch_bridge.ir.graph import SYMBOLIC, Spec, extract, has_condition, outputs_of
from torch_bridge.signature.template import Builder
from torch_bridge.stages import Call, Computation, Donation, Program, trace
from torch_bridge.stages.compiler import refuse_host_operators
from torch_bridge.stages.key import matmul_precision
from torch_bridge.stages.overlap import OverlapCheck
from torch_bridge.stages.program import fitted
from torch_bridge.targets import PORTABLE
from torch_bridge.xla.stats import log
from torch_bridge.xla.status import Condition, Status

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
    """Makes the programs of one call. The caller has locked the core."""

    def __init__(self, call: Call, shapes: Shapes, platforms: Sequence[str]) -> None:
        self._call, self._shapes, self._platforms = call, shapes, platforms
        self._target = PORTABLE.under(call.core.options, matmul_precision())

    def __call__(self, symbols: Symbols) -> ExportedProgram:
        call = self._call
        log.info("compiling: the export has no program yet for the sizes %s", symbols.point)
        specs = [
            Spec(tuple(evaluate(axis, symbols.sizes) for axis in shape), dtype)
            for shape, (_, dtype, _) in zip(self._shapes.axes, call.arguments.specs)
        ]
        trace, result = self._capture(symbols, specs)
        changes, dropped = changed_state(call, trace)
        returned = Builder(trace.results).build(trace.template)
        outputs = outputs_of(trace.graph)
        wanted = [outputs[p] for p in (*changes.values(), *(r.position for r in returned))]
        graph = extract(trace.graph, wanted, filter(has_condition, trace.graph.nodes))
        refuse_host_operators(graph, "an export runs without PyTorch")
        computation = call.core.compiler.computation(graph, target=self._target)
        reads = [n for n in computation.inputs if n >= call.given and n not in changes]
        inputs = {n: call.spec(n) for n in (*changes, *reads)} | dict(enumerate(specs))
        # The old state is donated, so a call that fails has to hand it back.
        donations = [Donation(source, at, rolls_back=True) for at, source in enumerate(changes)]
        serialized, conditions, assumed = self._serialize(computation, inputs, donations, symbols)
        return ExportedProgram(
            serialized,
            [*symbols.guards(), *assumed],
            [call.tensor(source) for source in changes],
            [call.tensor(source) for source in reads],
            [call.tensor(source) for source in dropped],
            computation.random,
            result,
            [_condition_entry(condition) for condition in conditions],
        )

    def _capture(self, symbols: Symbols, specs: list[Spec]) -> tuple[Trace, Node]:
        """The trace of a function that returns a list of tensors, and the result's structure."""
        call, described = self._call, []

        def flat_call(model: Any, /, *args: Any, **kwargs: Any) -> list[torch.Tensor]:
            tensors: list[torch.Tensor] = []

            def leaf(value: Any) -> Node | None:
                if isinstance(value, SYMBOLIC):
                    return {"type": "size", "value": symbols.expression(value)}
                if not isinstance(value, torch.Tensor):
                    return None
                tensors.append(value)
                return {"type": "array", "index": len(tensors) - 1}

            described.append(describe(model(*args, **kwargs), "the result", leaf))
            return tensors

        forms = {number: Form(*spec, device=call.scan.device) for number, spec in enumerate(specs)}
        found = trace(call, forms, method=flat_call, symbols=symbols)
        if found.writes:
            OverlapCheck(found)(call)
        return found, described[0]

    def _serialize(
        self, computation: Computation, inputs: dict[int, Spec], donations: Any, symbols: Symbols
    ) -> tuple[bytes, list[Condition], list[Expression]]:
        """The program, its run-time conditions, and the guards that JAX needed beyond torch's."""
        assumed: list[Expression] = []
        while True:
            scope = Scope(symbols, assumed)
            try:
                exported, conditions = self._export(computation, inputs, donations, scope)
                return bytes(exported.serialize()), conditions, assumed
            except Exception as error:
                guard = scope.assumption_for(error)
                if guard is not None and guard not in assumed and len(assumed) < _MOST_ASSUMPTIONS:
                    assumed.append(guard)
                    continue
                ways = ["fewer dynamic axes"] * bool(symbols.point)
                ways += ["fewer platforms"] * (len(self._platforms) > 1)
                advice = f". It may work with {' or '.join(ways)}" if ways else ""
                raise BridgeError(f"JAX cannot export this call: {error}{advice}") from error

    def _export(
        self, computation: Computation, inputs: dict[int, Spec], donations: Any, scope: Scope
    ) -> tuple[jax.export.Exported, list[Condition]]:
        structs = {
            source: jax.ShapeDtypeStruct(tuple(map(scope.dimension, shape)), exact_dtype(dtype))
            for source, (shape, dtype) in inputs.items()
        }
        function, status = functools.partial(computation, dimension=scope.dimension), Status()
        staged = Program(function, self._target, structs, None, computation.random, donations)

        def program(*arrays: Any) -> list[Any]:
            return jax.tree.leaves(staged.evaluate(status, arrays))

        jitted = jax.jit(fitted(program, self._target), keep_unused=True)
        export = jax.export.export(jitted, platforms=self._platforms)
        # Tracebacks would put this machine's paths into the program. These contexts are per thread.
        with jax_private.full_tracebacks(True), jax_private.traceback_limit(0):
            return export(*staged.structs), status.conditions


def _condition_entry(condition: Condition) -> dict[str, str]:
    kind = "index" if condition.error is BridgeIndexError else "check"
    return {
        "kind": "guard" if condition.error is None else kind,
        "message": condition.message,
        "where": os.path.basename(condition.where),
    }
