"""Turns what a traced call returned and wrote into graph outputs, and instructions to use them."""

import collections
from typing import Any, NamedTuple

import torch
from torch import fx

from torch_bridge.capture import aliases
from torch_bridge.capture.aliases import Cell, Formula, Region, Step
from torch_bridge.capture.recorder import alias_of
from torch_bridge.capture.tracer import Tracer
from torch_bridge.errors import Untraceable
from torch_bridge.ir.graph import SYMBOLIC, Spec, region_of

_MOST_PATCHES = 64


class Result(NamedTuple):
    """A tensor that the call hands to its caller. It is output `position`, but for aliasing."""

    position: int
    device: torch.device
    same_as: int | None = None  # The input that it is, as an object.
    view_of_input: int | None = None
    view_of_output: int | None = None
    steps: tuple[Step, ...] = ()


class Patch(NamedTuple):
    """A region of a written input, with the positions of its indices, new values and old values."""

    steps: tuple[Step, ...]
    indices: tuple[int | None, ...]
    new: int
    old: int


class Write(NamedTuple):
    """An input that the call changed. With patches, it changed only those."""

    source: int
    position: int
    patches: tuple[Patch, ...] = ()
    with_history: int | None = None  # Another output of the same value, which carries a gradient.


def _has_history(stand_in: torch.Tensor, leaf: torch.Tensor | None) -> bool:
    """Whether autograd saw a write. An argument's stand-in begins as the one copy of its leaf."""
    if stand_in.grad_fn is None:
        return False
    edges = (node for node, _ in stand_in.grad_fn.next_functions)
    return leaf is None or not any(getattr(node, "variable", None) is leaf for node in edges)


class Outputs:
    """Collects the graph's outputs."""

    def __init__(self, tracer: Tracer, arguments: int) -> None:
        self._tracer, self._recorder, self._arguments = tracer, tracer.recorder, arguments
        self._is_pure = not tracer.recorder.has_values and torch.is_grad_enabled()
        self.nodes: list[fx.Node] = []
        self.differentiable: dict[int, torch.Tensor] = {}

    def _add(self, node: fx.Node, tensor: torch.Tensor | None = None) -> int:
        if tensor is not None and tensor.requires_grad and torch.is_grad_enabled():
            self.differentiable[len(self.nodes)] = tensor
        self.nodes.append(node)
        return len(self.nodes) - 1

    def results(self, tensors: list[torch.Tensor], stored: int) -> list[Result]:
        """The first `stored` tensors are assigned to objects; the others are only returned."""
        inputs, results = self._tracer.inputs, []
        sharing: dict[Cell, list[int]] = collections.defaultdict(list)
        for number, tensor in enumerate(map(inputs.stand_in, tensors)):
            source, alias = inputs.number(tensor), alias_of(tensor)
            if source is None and isinstance(tensor, torch.nn.Parameter):
                raise Untraceable("the call makes a new Parameter")
            # Returned state is copied, so that a later call cannot change this one's result.
            kept = source is not None and (source < self._arguments or number < stored)
            position = self._add(self._recorder.node(tensor), None if kept else tensor)
            result = Result(position, tensor.device, same_as=source if kept else None)
            if not kept and position not in self.differentiable:
                if alias.cell.source is None:
                    sharing[alias.cell].append(number)
                elif alias.cell.source < self._arguments or number < stored:
                    steps = self._lasting(alias.steps)
                    result = result._replace(view_of_input=alias.cell.source, steps=steps)
            results.append(result)
        for cell, numbers in sharing.items():
            if len(numbers) > 1:
                self._share(cell, {n: alias_of(tensors[n]).steps for n in numbers}, results)
        return results

    def _share(
        self, cell: Cell, chains: dict[int, tuple[Step, ...]], results: list[Result]
    ) -> None:
        """Results that are views of one tensor stay so."""
        common = 0
        for steps in zip(*chains.values()):
            if any(step is not steps[0] for step in steps):
                break
            common += 1
        base = next((results[n].position for n, c in chains.items() if len(c) == common), None)
        if base is None:
            prefix = next(iter(chains.values()))[:common]
            base = self._add(aliases.follow(self._recorder, cell.node, prefix)[-1])
        for number, chain in chains.items():
            if results[number].position != base:
                results[number] = results[number]._replace(
                    view_of_output=base, steps=self._lasting(chain[common:])
                )

    def _lasting(self, steps: tuple[Step, ...]) -> tuple[Step, ...]:
        """Steps for the real tensors of any call that the graph serves."""
        if not self._recorder.pads:
            return steps

        def formula(value: Any) -> Any:
            is_symbolic = isinstance(value, SYMBOLIC)
            return Formula(self._recorder.symbols.expression(value)) if is_symbolic else value

        return tuple(
            step._replace(args=fx.node.map_aggregate(step.args, formula), spec=None)
            for step in steps
        )

    def writes(self) -> list[Write]:
        """The changed inputs."""
        inputs, writes = self._tracer.inputs, {}
        inputs.require_same_subclasses()
        for number, tensor in inputs.stand_ins.items():
            is_state = number >= self._arguments and tensor.is_leaf
            if is_state and tensor.requires_grad != inputs.forms[number].requires_grad:
                raise Untraceable("the call changes requires_grad of one of the model's tensors")
            own = alias_of(tensor).cell
            cell = inputs.cells[inputs.source(number)]
            assert cell.source is not None
            if cell.source in writes or (own is cell and not cell.regions):
                continue
            final = self._recorder.node(tensor)
            patches = self._patches(cell, inputs.placeholders[cell.source]) if own is cell else ()
            history = torch.is_grad_enabled() and _has_history(tensor, inputs.leaves.get(number))
            # A pure function gives the new value in the place of its argument.
            history |= number < self._arguments and self._is_pure and tensor.requires_grad
            with_history = self._add(final, tensor) if history else None
            writes[cell.source] = Write(cell.source, self._add(final), patches, with_history)
        return list(writes.values())

    def _patches(self, cell: Cell, before: fx.Node) -> tuple[Patch, ...]:
        """Patches, if they are much smaller than the tensor, as they are for a KV cache."""
        if len(cell.regions) > _MOST_PATCHES or Region(()) in cell.regions:
            return ()
        if not all(type(size) is int for size in before.meta["spec"].shape):
            return ()
        pairs = [[self._read(base, part) for base in (cell.node, before)] for part in cell.regions]
        if any(isinstance(size, SYMBOLIC) for new, _ in pairs for size in new.meta["spec"].shape):
            return ()
        touched = sum(torch.Size(new.meta["spec"].shape).numel() for new, _ in pairs)
        if 4 * touched > torch.Size(before.meta["spec"].shape).numel():
            return ()
        return tuple(
            Patch(
                self._lasting(region.steps),
                tuple(None if index is None else self._add(index) for index in region.indices),
                self._add(new),
                self._add(old),
            )
            for region, (new, old) in zip(cell.regions, pairs)
        )

    def _read(self, base: fx.Node, region: Region) -> fx.Node:
        view = aliases.follow(self._recorder, base, region.steps)[-1]
        if not region.indices:
            return view

        def blank(node: fx.Node) -> torch.Tensor:
            spec: Spec = node.meta["spec"]
            return self._recorder.blank(spec.shape, None, spec.dtype, torch.device("cpu"))

        with self._tracer.paused():
            like = torch.ops.aten.index.Tensor(blank(view), fx.map_arg(list(region.indices), blank))
        spec = Spec(tuple(like.shape), like.dtype)
        return self._recorder.emit(region_of, (view, list(region.indices)), {}, spec)
