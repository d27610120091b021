"""From a graph to a lowered function: the Computation, and the Program that a driver builds."""

import dataclasses
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, Sharding
from torch import fx

from torch_bridge import native
from torch_bridge.ir.graph import Spec, inputs_of, is_random
from torch_bridge.mends import mended
from torch_bridge.ops.lowering import Lowering, key_from_seed
from torch_bridge.targets import Kernel, Target
from torch_bridge.xla.executable import Kept, Lowered
from torch_bridge.xla.jaxprs import rewritten
from torch_bridge.xla.loops import has_models_loop
from torch_bridge.xla.narrowing import narrowed
from torch_bridge.xla.status import Status


def fitted(function: Callable[..., Any], target: Target, replaced: int = 0) -> Callable[..., Any]:
    """A function of arrays in the target's widths and kernels, and clear of its compiler's faults.

    So many of its first results take the buffers of its first inputs.
    """
    widths = target.index_bits == 32, target.float_bits == 32

    def rewrite(jaxpr: Any) -> Any:
        if Kernel.NATIVE in target.kernels:
            jaxpr = native.with_kernels(jaxpr, replaced)
        return mended(narrowed(jaxpr, *widths), target.faults)

    return rewritten(function, rewrite)


class Computation:
    """An optimised graph as a pure function `(arrays by source, key, status) -> outputs`."""

    def __init__(self, graph: fx.Graph, target: Target) -> None:
        self.graph, self.target, self.random = graph, target, is_random(graph)
        self.inputs: dict[Any, Spec] = {n.meta["source"]: n.meta["spec"] for n in inputs_of(graph)}

    def __call__(self, arrays: Any, key: Any, status: Status, dimension: Any = None) -> list[Any]:
        return Lowering(self.target, key, dimension).run(self.graph, arrays, status)


@dataclasses.dataclass(frozen=True)
class Donation:
    """An input whose buffer the program may reuse, and the output that replaces it, if one does."""

    source: Any
    position: int | None = None
    # Whether the input's old value is that output when a condition fails. Otherwise the caller
    # has another way back.
    rolls_back: bool = False


@dataclasses.dataclass(eq=False)
class Program(Kept):
    """A computation, or a function like one that is built around it, with its inputs' places.

    It takes an array or a tree of them for each of `sources`, then a seed if it is `random`.
    """

    function: Callable[[dict[Any, Any], Any, Status], list[Any]]
    target: Target
    inputs: Mapping[Any, Any]  # ShapeDtypeStructs, or trees of them, by source.
    whole: Sharding | None  # The layout of a value that is not split.
    random: bool = False
    donations: Sequence[Donation] = ()
    in_place: bool = False  # Whether it overwrites large inputs whose old values it also reads.
    donates: bool = True  # If not, the old state stays valid beside the new.
    name: str = "program"
    # Options for XLA that go with the lowered program, so that a caller's `compile()` has them.
    tuning: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        # JAX gives each donated buffer to the first free output of its shape. So donated inputs
        # come first, and their replacements come first among the outputs, in the same order.
        self.replaced = {d.source: d for d in self.donations if d.position is not None}
        self.donated = dict.fromkeys([*self.replaced, *(d.source for d in self.donations)])
        self.sources = list(dict.fromkeys([*self.donated, *self.inputs]))
        self.constants: dict[Any, Any] = {}  # By derived source, its latest result.
        self.making = threading.RLock()  # Threads that need it at the same time compile it once.

    @property
    def structs(self) -> list[Any]:
        """What it takes, in order."""
        seed = jax.ShapeDtypeStruct((2,), np.uint32, sharding=self.whole)
        return [self.inputs[source] for source in self.sources] + [seed] * self.random

    def evaluate(self, status: Status, arrays: Sequence[Any]) -> tuple[list[Any], list[Any], Any]:
        """The new state, the outputs with None in its places, and the status if there is one."""
        given = dict(zip(self.sources, arrays))
        outputs = self.function(given, key_from_seed(arrays[-1]) if self.random else None, status)
        code = status.array() if status.conditions else None
        state = []
        for source, donation in self.replaced.items():
            assert donation.position is not None
            value, outputs[donation.position] = outputs[donation.position], None
            if donation.rolls_back and code is not None:
                value = jax.tree.map(lambda *v: jnp.where(code[0] < 0, *v), value, given[source])
            state.append(value)
        return state, outputs, code

    def lower(self) -> Lowered:
        """The program before XLA has seen it. It needs x64, and neither values nor devices."""
        target = self.target
        status = Status(in_words=target.float_bits == 32)

        def function(*arrays: Any) -> Any:
            return self.evaluate(status, arrays)

        function.__name__ = self.name
        state = jax.tree.map(lambda x: x.sharding, [self.inputs[s] for s in self.replaced])
        replaced = len(jax.tree.leaves([self.inputs[s] for s in self.replaced])) * self.donates
        jitted = jax.jit(
            fitted(function, target, replaced),
            donate_argnums=range(len(self.donated) if self.donates else 0),
            out_shardings=(state, self.whole if target.mesh is None else None, self.whole),
            keep_unused=True,
            compiler_options=dict(self.tuning),
        )
        platforms = (target.name,) if isinstance(target.mesh, AbstractMesh) else None
        traced = jitted.trace(*self.structs)
        staged = traced.lower(lowering_platforms=platforms)
        in_place = self.in_place and not has_models_loop(traced.jaxpr)
        more = target.in_place_options if in_place else {}
        return Lowered(staged, status.conditions, {**target.xla_options, **more})
