"""Turns graphs into compiled programs, each once."""

import collections
import warnings
import weakref
from collections.abc import Callable, Container, Sequence
from typing import Any

import jax
from torch import fx

from torch_bridge.errors import BridgeError, BridgeWarning
from torch_bridge.ir.graph import Spec, fingerprint, inputs_of
from torch_bridge.ir.schemas import name_of
from torch_bridge.ops.registry import revision
from torch_bridge.options import Options
from torch_bridge.passes.pipeline import optimize
from torch_bridge.signature.arguments import matmul_precision
from torch_bridge.stages.program import Donation, Program, pass_through
from torch_bridge.state.placement import Placement
from torch_bridge.targets import Target
from torch_bridge.xla.disk_cache import compile_or_load
from torch_bridge.xla.stats import Stats


def host_operators(graph: fx.Graph) -> dict[str, list[str]]:
    """The operators of a graph that have no rule, each with the lines that use it."""
    found: dict[str, dict[str, None]] = collections.defaultdict(dict)
    for node in graph.nodes:
        if node.meta.get("host"):
            name = name_of(node.target)
            found[name][node.meta["where"]] = None
        for inner in node.args:
            if isinstance(inner, fx.Graph):
                for name, lines in host_operators(inner).items():
                    found[name].update(dict.fromkeys(lines))
    return {name: list(lines) for name, lines in found.items()}


def refuse_host_operators(graph: fx.Graph, because: str) -> None:
    """Raise one error that lists every operator without a rule."""
    if missing := host_operators(graph):
        listing = "".join(f"\n  {name}, at {', '.join(at[:3])}" for name, at in missing.items())
        raise BridgeError(
            f"these operators have no JAX rule, and {because}:{listing}\n"
            "Give each one a rule with torch_bridge.register_rule"
        )


class Compiler:
    """Holds what all the programs of a module share: options, placement and counters."""

    def __init__(self, options: Options, placement: Placement, stats: Stats) -> None:
        self.options, self.placement, self.stats = options, placement, stats
        self._programs: weakref.WeakValueDictionary[Any, Program] = weakref.WeakValueDictionary()

    def target(self) -> Target:
        """What to lower for, under torch's present settings."""
        return self.placement.target.under(self.options, matmul_precision(), self.placement.mesh)

    def admit(self, graph: fx.Graph) -> None:
        """Warn once of each operator that runs on the host, or refuse them all if strict."""
        if self.options.strict:
            refuse_host_operators(graph, "strict=True forbids running them on the host")
        for name, lines in host_operators(graph).items():
            if name not in self.stats.host_operators:
                self.stats.host_operators.append(name)
                warnings.warn(
                    f"{name} (at {lines[0]}) has no JAX rule and runs in PyTorch on the host. Each "
                    "use stops the program and copies its operands there and back. "
                    "torch_bridge.register_rule adds a rule; strict=True makes this an error",
                    BridgeWarning,
                    stacklevel=2,
                )

    def program(
        self,
        graph: fx.Graph,
        sharding_of: Callable[[Any, tuple[int, ...]], Any],
        donations: Sequence[Donation] = (),
        passed_through: Sequence[tuple[Any, Spec]] = (),
        weights: Container[Any] = (),
    ) -> Program:
        """The program for a graph: an earlier one, if that computes the same. Not yet compiled."""
        self.admit(graph)
        target = self.target()
        inputs = [(node.meta["source"], node.meta["spec"].shape) for node in inputs_of(graph)]
        roles = [(source in weights, hash(sharding_of(source, shape))) for source, shape in inputs]
        key = fingerprint(graph), target, revision(), repr((donations, passed_through, roles))
        program = self._programs.get(key)
        if program is None:
            graph = optimize(graph, target, weights, self.options.precision)
            patches = any(d.position is not None and not d.rolls_back for d in donations)
            donations = [*donations, *(pass_through(graph, *entry) for entry in passed_through)]
            options = self.xla_options(graph, in_place=patches)
            program = self._programs[key] = Program(graph, target, donations, sharding_of, options)
        return program

    def xla_options(self, graph: fx.Graph, in_place: bool = False) -> dict[str, Any]:
        """The compiler options for an optimized graph. The user's have the last word.

        `in_place` is for a program that overwrites large inputs whose old values it also reads.
        """
        target = self.target()
        return {**target.xla_options, **(target.in_place_options if in_place else {})}

    def compile(self, lowered: jax.stages.Lowered, compiler_options: dict[str, Any]) -> Any:
        """The executable of a lowered program. Every compilation goes through here."""
        return compile_or_load(lowered, compiler_options, self.options.cache_dir, self.stats)

    def ready(self, program: Program) -> Program:
        """The program, compiled."""
        if program.executable is None:
            program.executable = self.compile(program.lower(), program.compiler_options)
        return program
