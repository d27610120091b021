"""A graph as a pure, jitted function `(seed, inputs) -> (changed state, outputs, status)`."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from torch import fx

from torch_bridge.ir.dtypes import exact_dtype
from torch_bridge.ir.graph import Spec, add_input, inputs_of, is_random, output_node, outputs_of
from torch_bridge.ops.context import Condition
from torch_bridge.ops.lowering import Lowering, key_from_seed
from torch_bridge.targets import Target


@dataclasses.dataclass(frozen=True)
class Donation:
    """An input whose buffer the program may reuse, and the output that replaces it, if one does."""

    source: Any
    spec: Spec
    position: int | None = None
    # Whether the input's old value is that output when a condition fails. Otherwise the caller
    # has another way back.
    rolls_back: bool = False


class Program:
    """Takes arrays for `sources`, then a seed if it is `random`. Expects x64 to be on."""

    def __init__(
        self,
        graph: fx.Graph,
        target: Target,
        donations: Sequence[Donation],
        sharding_of: Callable[[Any, tuple[int, ...]], Any],
        compiler_options: Mapping[str, Any],
    ) -> None:
        present = {node.meta["source"]: node for node in inputs_of(graph)}
        with graph.inserting_before(next(iter(graph.nodes))):
            for donation in donations:
                if donation.source not in present:
                    present[donation.source] = add_input(graph, donation.source, donation.spec)
        self.graph, self.target, self.donations = graph, target, donations
        # JAX gives each donated buffer to the first free output of its shape. So donated inputs
        # come first, and their replacements come first among the outputs, in the same order.
        order = sorted(donations, key=lambda donation: donation.position is None)
        self._replaced = [donation for donation in order if donation.position is not None]
        self._replaced_sources = {donation.source for donation in self._replaced}
        self.sources = list(dict.fromkeys([*(donation.source for donation in order), *present]))
        self.specs: list[Spec] = [present[source].meta["spec"] for source in self.sources]
        self.shardings = [sharding_of(s, spec.shape) for s, spec in zip(self.sources, self.specs)]
        self.random = is_random(graph)
        self.conditions: list[Condition] = []
        self.compiler_options = dict(compiler_options)
        self.executable: Any = None
        self.constants: dict[Any, Any] = {}  # The arrays of derived sources that read no tensor.
        first = [donation.position for donation in order if donation.position is not None]
        self._order = first + sorted(set(range(len(outputs_of(graph)))) - set(first))
        self._positions = sorted(range(len(self._order)), key=self._order.__getitem__)
        self._seed_sharding = sharding_of(None, ())

    def replaces(self, source: Any) -> bool:
        """Whether one of the outputs is this input's next value."""
        return source in self._replaced_sources

    def _function(self, *arrays: Any) -> tuple[list[Any], Any]:
        lowering = Lowering(self.target, key_from_seed(arrays[-1]) if self.random else None)
        given = dict(zip(self.sources, arrays))
        outputs = lowering.run(
            self.graph, *(given[n.meta["source"]] for n in inputs_of(self.graph))
        )
        self.conditions = [condition for condition, _, _ in lowering.conditions]
        status = lowering.status()
        for donation, sharding in zip(self._replaced, self.shardings):
            assert donation.position is not None
            value = outputs[donation.position]
            if donation.rolls_back and status is not None:
                value = jnp.where(status[0] < 0, value, given[donation.source])
            if self.target.mesh is not None:
                value = jax.lax.with_sharding_constraint(value, sharding)
            outputs[donation.position] = value
        return [outputs[position] for position in self._order], status

    def lower(self) -> jax.stages.Lowered:
        """The program before XLA has seen it."""
        structs = [
            jax.ShapeDtypeStruct(spec.shape, exact_dtype(spec.dtype), sharding=sharding)
            for spec, sharding in zip(self.specs, self.shardings)
        ]
        if self.random:
            structs.append(jax.ShapeDtypeStruct((2,), np.uint32, sharding=self._seed_sharding))

        def program(*arrays: Any) -> Any:
            return self._function(*arrays)

        donated = tuple(range(len(self.donations)))
        jit = functools.partial(jax.jit, donate_argnums=donated, keep_unused=True)
        if self.target.mesh is None:
            jit = functools.partial(jit, out_shardings=self._seed_sharding)
        return jit(program).lower(*structs)

    def run(self, arrays: Sequence[Any]) -> tuple[list[Any], tuple[int, float] | None]:
        """The outputs, once ready, and the first condition that failed with the value it saw."""
        outputs, status = self.executable(*arrays)
        if self._replaced:
            outputs = [outputs[position] for position in self._positions]
        if status is not None:
            failed, observed = np.asarray(
                status if self.target.mesh is None else status.addressable_data(0)
            ).tolist()
            if failed >= 0:
                return outputs, (int(failed), observed)
        elif outputs:  # Inputs may be in the caller's memory, which is theirs again after this.
            outputs[0].block_until_ready()
        return outputs, None


def pass_through(graph: fx.Graph, source: Any, spec: Spec) -> Donation:
    """Make an input an output as well, so that it survives its donation."""
    node = next((node for node in inputs_of(graph) if node.meta["source"] == source), None)
    if node is None:
        with graph.inserting_before(next(iter(graph.nodes))):
            node = add_input(graph, source, spec)
    outputs = outputs_of(graph)
    output_node(graph).args = ([*outputs, node],)
    return Donation(source, spec, len(outputs))
