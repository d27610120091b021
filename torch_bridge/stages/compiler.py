"""Takes graphs through the passes, and programs through XLA, each once."""

import collections
import dataclasses
import warnings
import weakref
from typing import Any

import jax
from torch import fx

from torch_bridge import native
from torch_bridge.errors import BridgeError, BridgeWarning
from torch_bridge.ir.graph import fingerprint, subgraphs
from torch_bridge.ir.schemas import name_of
from torch_bridge.ops.registry import revision
from torch_bridge.options import Options
from torch_bridge.passes.lacking import with_lacking_on_host
from torch_bridge.passes.pipeline import optimize, require_known
from torch_bridge.stages.key import matmul_precision, precision
from torch_bridge.stages.program import Computation, Program
from torch_bridge.state.placement import Placement
from torch_bridge.targets import Kernel, Target
from torch_bridge.xla import passing
from torch_bridge.xla.executable import Executable, Lowered
from torch_bridge.xla.stats import Stats
from torch_bridge.xla.tuning import accepted


def host_operators(graph: fx.Graph) -> dict[str, list[str]]:
    """The operators of a graph that have no rule, each with the lines that use it."""
    found: dict[str, dict[str, None]] = collections.defaultdict(dict)
    for node in graph.nodes:
        if node.meta.get("host"):
            name = name_of(node.target)
            found[name][node.meta["where"]] = None
        for inner in subgraphs(node):
            for name, lines in host_operators(inner).items():
                found[name].update(dict.fromkeys(lines))
    return {name: list(lines) for name, lines in found.items()}


def refuse_host_operators(graph: fx.Graph, because: str) -> None:
    """Raise one error that lists every operator without a rule."""
    if missing := host_operators(graph):
        listing = "".join(f"\n  {name}, at {', '.join(at[:3])}" for name, at in missing.items())
        raise BridgeError(
            f"these operators have no JAX rule for this device, and {because}:{listing}\n"
            "Give each one a rule with torch_bridge.register_rule"
        )


class Compiler:
    """Holds what all the programs of a module share: options, placement and counters."""

    def __init__(self, options: Options, placement: Placement, stats: Stats) -> None:
        require_known(options)
        self.options, self.placement, self.stats = options, placement, stats
        self._programs: weakref.WeakValueDictionary[Any, Program] = weakref.WeakValueDictionary()

    def target(self) -> Target:
        """What to lower for, under torch's present settings."""
        place, backend = self.placement, self.placement.target.switches
        target = place.target.under(
            self.options, matmul_precision(backend), place.mesh, place.batch_axes
        )
        if Kernel.NATIVE in target.kernels and not native.is_available():
            target = target.without(Kernel.NATIVE)
        return dataclasses.replace(
            target,
            convolution_precision=precision(backend, "conv"),
            recurrent_precision=precision(backend, "rnn"),
            expert_axis=place.expert_axis,
        )

    def tuning(self) -> dict[str, Any]:
        """XLA's options for a train step on these devices. The user's own come after them."""
        if not (devices := self.placement.devices):
            return {}
        return accepted(self.placement.target.tunings_for(devices[0].device_kind), devices[0])

    def _admit(self, graph: fx.Graph) -> None:
        """Warn once of each operator that runs on the host, or refuse them all if strict."""
        if self.options.strict:
            refuse_host_operators(graph, "strict=True forbids running them on the host")
        for name, lines in host_operators(graph).items():
            if name not in self.stats.host_operators:
                self.stats.host_operators.append(name)
                warnings.warn(
                    f"{name} (at {lines[0]}) has no JAX rule for this device, and runs in PyTorch "
                    "on the host. Each use stops the program and copies its operands there and "
                    "back. torch_bridge.register_rule adds a rule; strict=True makes this an error",
                    BridgeWarning,
                    stacklevel=2,
                )

    def computation(
        self, graph: fx.Graph, weights: Any = (), target: Target | None = None, added: Any = ()
    ) -> Computation:
        """A graph after the passes, which `optimize` describes."""
        target = target or self.target()
        graph = with_lacking_on_host(graph, target)
        self._admit(graph)
        with passing.aside():
            return Computation(optimize(graph, target, self.options, weights, added), target)

    def shared(self, program: Program, computation: Computation, *settings: Any) -> Program:
        """An earlier program that computes the same under the same settings, or else this one."""
        # A struct cannot be hashed while Python shuts down, when an entry may still be removed.
        structs = jax.tree.leaves(list(program.inputs.values()))
        forms = tuple((x.shape, x.dtype, x.weak_type, x.sharding) for x in structs)
        inputs = tuple(program.inputs), forms
        form = program.name, program.target, tuple(program.donations), inputs, settings
        return self._programs.setdefault(
            (fingerprint(computation.graph), revision(), form), program
        )

    def compile(self, lowered: Lowered) -> Executable:
        """Every compilation goes through here."""
        return lowered.compile(self.options.cache_dir, self.stats)

    def executable(self, program: Program) -> Executable:
        """The program, compiled once, and again if it has been released."""
        if (executable := program.executable) is None:
            with passing.aside(), program.making:
                executable = program.get(lambda: self.compile(program.lower()))
        return executable
