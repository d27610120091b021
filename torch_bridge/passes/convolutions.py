"""Chooses the form of a channels-last convolution on the CPU, and stores its kernel for it."""

import math
from typing import Any

from torch import fx

from torch_bridge import native
from torch_bridge.ir.graph import Spec
from torch_bridge.ops.channels_last import convolution, patches, sum_of_taps
from torch_bridge.ops.linear import linear
from torch_bridge.ops.windows import per_axis
from torch_bridge.passes.editing import Editor, dtype, shape

_FEW_PLACES = 256  # Up to here XLA's convolution spends its time on packing the kernel.
_MANY_PLACES = 24  # With fewer, our kernels do better to read the weights a row at a time.


def _prepared(edit: Editor, weight: fx.Node, order: list[int]) -> fx.Node:
    weight = edit.permute(weight, order)
    weight.meta["prepare"] = True
    return weight


def _product(edit: Editor, x: fx.Node, weight: fx.Node, bias: Any) -> fx.Node:
    weight = edit.reshape(weight, (math.prod(shape(weight)) // shape(x)[1], shape(x)[1]))
    return edit.add(linear, Spec((shape(x)[0], shape(weight)[0]), dtype(x)), x, weight, bias, True)


def convolve(
    edit: Editor, spec: Spec, x: fx.Node, weight: fx.Node, bias: Any, *rest: Any
) -> fx.Node:
    """The nodes for the arguments of `aten.convolution`, with channels last in x and the result."""
    outputs, channels, *sizes = shape(weight)
    geometry, groups = [per_axis(values, len(sizes)) for values in rest[:3]], rest[-1]
    space, taps = list(range(2, len(spec.shape))), math.prod(sizes)
    places, sources = math.prod(spec.shape[:-1]), math.prod(shape(x)[:-1])
    dense = groups == 1 and spec.dtype.is_floating_point
    # Narrow floats would be rounded between the product and the sum.
    by_taps = dense and 1 < taps <= 9 and max(geometry[0]) == 1 and spec.dtype.itemsize >= 4
    if by_taps and places == sources <= _FEW_PLACES:
        flat = edit.reshape(x, (sources, channels))
        terms = _product(edit, flat, _prepared(edit, weight, [*space, 0, 1]), None)
        terms = edit.reshape(terms, (*shape(x)[:-1], taps * outputs))
        return edit.add(sum_of_taps, spec, terms, bias, sizes, *geometry[1:])
    if dense and (taps == 1 or (taps <= 9 and places <= _FEW_PLACES // 4)):
        x = edit.add(patches, Spec((places, taps * channels), dtype(x)), x, sizes, *geometry)
        weight = _prepared(edit, weight, [0, *space, 1])
        return edit.reshape(_product(edit, x, weight, bias), spec.shape)
    kernel = _prepared(edit, weight, [*space, 1, 0])
    return edit.add(convolution, spec, x, kernel, bias, *geometry, groups)


def convolve_natively(
    edit: Editor, is_fixed: bool, spec: Spec, x: fx.Node, weight: fx.Node, bias: Any, *rest: Any
) -> fx.Node:
    """The same for `native/`, whose kernels see through views to the layout that is stored."""
    outputs, channels, *sizes = shape(weight)
    space, last, width = range(2, len(spec.shape)), len(sizes) + 1, native.panel_width()
    places, groups = math.prod(spec.shape[:-1]), rest[-1]
    if is_fixed and groups == 1 and places >= _MANY_PLACES and outputs % width == 0:
        panels = edit.reshape(weight, (outputs // width, width, channels, *sizes))
        panels = _prepared(edit, panels, [0, *(axis + 1 for axis in space), 2, 1])
        kernel = edit.permute(panels, [*range(1, last + 1), 0, last + 1])
        kernel = edit.reshape(kernel, (*sizes, channels, outputs))
    elif channels == 1:
        kernel = _prepared(edit, weight, [*space, 1, 0])
    else:  # Each output's terms side by side, as in a linear layer.
        is_ready = math.prod(sizes) == 1 and weight.op == "placeholder"
        kernel = (Editor.permute if is_ready else _prepared)(edit, weight, [0, *space, 1])
        kernel = edit.permute(kernel, [*range(1, last + 1), 0])
    return edit.add(convolution, spec, x, kernel, bias, *rest[:3], groups)
