"""Turns writes through views into functional operators.

Tensors that share memory share a `Cell`, which holds the node of their base's present value. Each
tensor knows the chain of views that leads to it from the base. A write computes a new base by going
up the chain; a read after a write goes down the chain again.
"""

import dataclasses
import math
import operator
from typing import Any, NamedTuple

import torch
from torch import fx

from torch_bridge.errors import Untraceable
from torch_bridge.ir.expressions import Expression, evaluate
from torch_bridge.ir.graph import Spec, strided_read, strided_write
from torch_bridge.ir.sizes import Point

aten = torch.ops.aten


@dataclasses.dataclass(frozen=True)
class Formula:
    """A symbolic argument of a step that outlives its capture."""

    expression: Expression

    def __call__(self, point: Point) -> int:
        return round(evaluate(self.expression, point))


class Step(NamedTuple):
    """One view operator: its arguments after the tensor, and which of its results to take."""

    operator: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    spec: Any
    item: int | None = None

    @property
    def is_strided(self) -> bool:
        """Whether the view is defined by strides over the memory of its base."""
        return self.operator is strided_read

    def apply(self, tensor: torch.Tensor, point: Point) -> torch.Tensor:
        """Take this view of a real tensor. `point` has the values of the symbols."""
        args: Any = self.args
        if point:
            args = fx.node.map_aggregate(args, lambda x: x(point) if type(x) is Formula else x)
        if self.is_strided:
            return tensor.as_strided(*args[1:])
        view = self.operator(tensor, *args, **self.kwargs)
        return view if self.item is None else view[self.item]


class Region(NamedTuple):
    """The part of a base that one write touched: a view of it, and indices into that view."""

    steps: tuple[Step, ...]
    indices: tuple[fx.Node | None, ...] = ()


@dataclasses.dataclass(eq=False)
class Cell:
    """The memory that a tensor and its views share."""

    node: fx.Node
    strides: tuple[Any, ...]
    source: int | None = None  # The input that it belongs to, if any.
    regions: list[Region] = dataclasses.field(default_factory=list)
    is_reshaped: bool = False


@dataclasses.dataclass(eq=False)
class Alias:
    """A traced tensor's place in its cell, and its node as of `len(cell.regions) == writes`."""

    cell: Cell
    steps: tuple[Step, ...]
    node: fx.Node
    writes: int


def take_step(recorder: Any, node: fx.Node, step: Step) -> fx.Node:
    """Record a view."""
    view = recorder.emit(step.operator, (node, *step.args), step.kwargs, step.spec)
    if step.item is None:
        return view
    return recorder.emit(operator.getitem, (view, step.item), {}, step.spec[step.item])


def follow(recorder: Any, node: fx.Node, steps: tuple[Step, ...]) -> list[fx.Node]:
    """A base and each view along a chain from it."""
    nodes = [node]
    for step in steps:
        nodes.append(take_step(recorder, nodes[-1], step))
    return nodes


def read(recorder: Any, alias: Alias) -> fx.Node:
    """The node of a tensor's present value."""
    if alias.writes != len(alias.cell.regions):
        alias.node = follow(recorder, alias.cell.node, alias.steps)[-1]
        alias.writes = len(alias.cell.regions)
    return alias.node


def write(recorder: Any, alias: Alias, value: fx.Node, indices: tuple[Any, ...] = ()) -> None:
    """Give a tensor a new value, which differs from the old only at `indices`, if there are any."""
    cell = alias.cell
    alias.node = value
    for base, step in reversed(
        list(zip(follow(recorder, cell.node, alias.steps[:-1]), alias.steps))
    ):
        value = _put_back(recorder, base, step, value)
    cell.node = value
    cell.regions.append(Region(alias.steps, indices))
    alias.writes = len(cell.regions)


_RESHAPES = {"view", "_reshape_alias", "squeeze", "unsqueeze", "_unsafe_view"}
_OWN_INVERSE = {"t", "transpose", "_conj", "_neg_view"}
_SAME = {"alias", "detach", "lift_fresh"}
_SCATTERS = {
    "slice": aten.slice_scatter.default,
    "select": aten.select_scatter.default,
    "diagonal": aten.diagonal_scatter.default,
}


def _put_back(recorder: Any, base: fx.Node, step: Step, value: fx.Node) -> fx.Node:
    """`base` with `value` in the place of its view `step`."""
    spec: Spec = base.meta["spec"]
    name = step.operator.__name__.partition(".")[0]
    shapes = spec.shape, value.meta["spec"].shape

    def emit(target: Any, *args: Any) -> fx.Node:
        return recorder.emit(target, args, {}, spec)

    if name in _SAME:
        return value
    if step.operator is aten.view.dtype:
        return emit(aten.view.dtype, value, spec.dtype)
    if name in _RESHAPES or (name == "expand" and operator.eq(*map(math.prod, shapes))):
        return emit(aten.view.default, value, list(spec.shape))
    if name in _OWN_INVERSE:
        return emit(step.operator, value, *step.args)
    if name == "permute":
        order = [axis % len(spec.shape) for axis in step.args[0]]
        return emit(step.operator, value, [order.index(axis) for axis in range(len(order))])
    if name in _SCATTERS:
        return emit(_SCATTERS[name], base, value, *step.args)
    if name == "unbind":
        return emit(_SCATTERS["select"], base, value, step.args[0], step.item)
    if name in ("split", "split_with_sizes"):
        axis = step.args[1]
        start = sum(part.shape[axis] for part in step.spec[: step.item])
        stop = start + step.spec[step.item].shape[axis]
        return emit(_SCATTERS["slice"], base, value, axis, start, stop, 1)
    if name in ("view_as_real", "view_as_complex"):
        inverse = aten.view_as_complex if name == "view_as_real" else aten.view_as_real
        return emit(inverse.default, value)
    if step.is_strided:
        return emit(strided_write, base, value, *step.args)
    raise Untraceable(f"the model writes through {step.operator}, a view that may overlap itself")
