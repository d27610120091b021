"""Reads `dot_general` and `conv_general_dilated` as work for a head."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from torch_bridge.native import machine
from torch_bridge.native.code import blocks, depthwise
from torch_bridge.native.graph.heads import Head, count, evenly, grid, sharing
from torch_bridge.native.graph.products import Contraction, planned
from torch_bridge.native.graph.views import Axis, View, Views, dense, divided, joined, zipped

SMALLEST = 2**14  # Products. XLA does fewer in line, with no call.
_CALL = 50_000  # Cycles in which XLA hands a product to its threads.


def _products(equation: Any) -> int:
    left, right = (atom.aval for atom in equation.invars)
    numbers = equation.params["dimension_numbers"]
    if equation.primitive.name == "dot_general":
        terms = math.prod(left.shape[axis] for axis in numbers[0][0])
    else:
        terms = right.size // right.shape[numbers.rhs_spec[0]]
    return terms * equation.outvars[0].aval.size


def is_candidate(equation: Any) -> bool:
    """Whether this is a product or a convolution in float32 that is worth a call."""
    if equation.primitive.name not in ("dot_general", "conv_general_dilated"):
        return False
    avals = [atom.aval for atom in (*equation.invars, *equation.outvars)]
    if any(aval.dtype != np.float32 or not aval.size for aval in avals):
        return False
    if equation.params.get("window_strides") == ():  # A convolution over no axis.
        return False
    return _products(equation) >= SMALLEST or is_depthwise(equation)


def is_depthwise(equation: Any) -> bool:
    """Whether each channel of a convolution has a kernel of its own, in a layout for that head."""
    params, (source, kernel) = equation.params, (atom.aval for atom in equation.invars)
    if equation.primitive.name == "dot_general" or kernel.ndim > 4:
        return False
    last, space = kernel.ndim - 1, tuple(range(kernel.ndim - 2))
    image = (0, last, *(axis + 1 for axis in space))
    return (
        tuple(params["dimension_numbers"]) == (image, (last, last - 1, *space), image)
        and 1 < params["feature_group_count"] == source.shape[-1] == kernel.shape[-1]
        and math.prod(kernel.shape[:-2]) <= depthwise.MOST_TAPS
        and max(params["lhs_dilation"]) == 1
    )


def _depthwise(equation: Any) -> Head:
    def planar(values: Sequence[Any], absent: Any) -> list[Any]:
        return [absent] * (2 - len(values)) + list(values)

    params, result = equation.params, equation.outvars[0].aval
    source, kernel = (atom.aval.shape for atom in equation.invars)
    lines = [
        [tap * gap - low for tap in range(size)]
        for size, gap, (low, _) in zip(kernel[:-2], params["rhs_dilation"], params["padding"])
    ]
    *_, width, channels = source
    pairs = itertools.product(*planar(lines, [0]))
    taps = [(y, x, (y * width + x) * channels * 4) for y, x in pairs]
    places = result.size // channels
    threads, wanted = sharing(result.size * len(taps) / machine.lanes())
    across = evenly(channels, blocks.MOST_COLUMNS, depthwise.VECTORS * machine.lanes())
    down = evenly(places, min(48, places * count(channels, across) // wanted), depthwise.PLACES)
    sizes = source[1:-1], result.shape[1:-1], params["window_strides"]
    geometry = [number for pair in sizes for number in planar(pair, 1)]
    tasks = grid((1, places, channels), down, across)
    plan = depthwise.Depthwise._make([threads, tasks, *geometry, taps])
    return Head("depthwise", plan, tuple(equation.invars), channels)


def _of_dot(equation: Any, left: View, right: View) -> tuple[Any, Any] | None:
    summed, batch = equation.params["dimension_numbers"]
    shared: Any = [
        [zipped(left.axes[i], right.axes[j]) for i, j in zip(*x)] for x in (batch, summed)
    ]
    if None in shared[0] + shared[1]:
        return None
    result = shared[0]
    for side, view in enumerate((left, right)):
        free = (x for at, x in enumerate(view.axes) if at not in (*summed[side], *batch[side]))
        result += [[(n, step * (1 - side), step * side) for n, step in axis] for axis in free]
    return result, [factor for axis in shared[1] for factor in axis]


def _of_convolution(equation: Any, source: View, kernel: View) -> tuple[Any, Any] | None:
    """It has neither padding nor a dilated input."""
    params, numbers = equation.params, equation.params["dimension_numbers"]
    groups = params["feature_group_count"] * params["batch_group_count"]
    outputs = equation.outvars[0].aval.shape[numbers.out_spec[1]]
    by_group = divided(kernel.axes[numbers.rhs_spec[0]], (groups, outputs // groups))
    others = (*source.axes, *(kernel.axes[at] for at in numbers.rhs_spec[1:]))
    if by_group is None or any(len(axis) > 1 for axis in (*others, by_group[0])):
        return None

    def in_order(view: View, order: Sequence[int]) -> list[Any]:
        return [(view.axes[at] or [(1, 0)])[0] for at in order]

    (_, example), (_, channel), *space = in_order(source, numbers.lhs_spec)
    (inputs, of_input), *taps = in_order(kernel, numbers.rhs_spec[1:])
    examples, _, *places = (equation.outvars[0].aval.shape[at] for at in numbers.out_spec)
    group = examples * example if params["batch_group_count"] > 1 else inputs * channel
    axes = [
        [(examples, example, 0)],
        [(n, group, x) for n, x in by_group[0]] + [(n, 0, x) for n, x in by_group[1]],
        *([(n, step * x[1], 0)] for n, step, x in zip(places, params["window_strides"], space)),
    ]
    terms = [
        (n, gap * x[1], step) for (n, step), gap, x in zip(taps, params["rhs_dilation"], space)
    ]
    return [axes[at] for at in np.argsort(numbers.out_spec)], [*terms, (inputs, channel, of_input)]


def _cycles_in_xla(equation: Any) -> float:
    """A generous estimate. XLA does better on some products of few terms, rows or columns."""
    if equation.primitive.name != "dot_general":
        return math.inf
    elements = sum(atom.aval.size for atom in (*equation.invars, *equation.outvars))
    return _products(equation) / 8 + elements * 1.5 + _CALL


def head_of(equation: Any, views: Views, order: Sequence[int]) -> Head | None:
    """The head for a candidate whose result is wanted with its axes in this order."""
    if is_depthwise(equation):
        return _depthwise(equation) if list(order) == sorted(order) else None
    read = _of_dot if equation.primitive.name == "dot_general" else _of_convolution
    for pair in itertools.product(*((views[atom], dense(atom)) for atom in equation.invars)):
        if found := read(equation, *pair):
            result: tuple[Axis, ...] = tuple(joined(found[0][at]) for at in order)
            bases, offsets, _ = zip(*pair)
            head = planned(Contraction(bases, offsets, result, joined(found[1])))
            return head if head and head.cycles <= _cycles_in_xla(equation) else None
    return None
