"""For `Fault.SPLIT_WINDOWS`: some operations stay whole along the axes that they slide on.

If a convolution is split there, and along its channels too, XLA adds the partial sums of all
devices, copies included. It does the same for the weight's gradient of a grouped convolution.
If a grouped one of width 1 is split along its channels, it is wrong or ends the process.
With gaps between elements, or a stride longer than a part, it may size or fill the parts wrongly.
"""

from collections.abc import Container, Sequence
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

from torch_bridge.mends.flow import Flow


def mend(flow: Flow) -> None:
    """Keep those axes whole, and leave the others to XLA."""
    if not flow.is_split:
        return
    for equation in flow.equations:
        # XLA takes a layout from either side, so operands and result all need one.
        layouts = _layouts(flow.mesh, equation)
        for place, parts in enumerate(layouts[:-1]):
            flow.mark_operand(equation, place, _laid_out(flow.mesh, equation.invars[place], parts))
        if layouts:
            flow.mark(equation.outvars[0], _laid_out(flow.mesh, equation.outvars[0], layouts[-1]))


def _layouts(mesh: Any, equation: Any) -> list[list[Any]]:
    """Those of the first operands and then of the result, or none if XLA may choose."""
    if equation.primitive.name != "conv_general_dilated":
        axes = _with_gaps(equation.params)
        return [_whole(equation.invars[0].aval.ndim, axes)] * 2 if axes else []
    left, right, result = equation.params["dimension_numbers"]
    if equation.params["feature_group_count"] > 1:  # Only the examples may be split.
        return [_whole(len(left), left[1:]), [None] * len(right), _whole(len(result), result[1:])]
    if equation.params["batch_group_count"] == 1:
        return [_whole(len(axes), axes[2:]) for axes in (left, right, result)]
    # The examples, which are summed over, go to all devices or to none: then there are no copies.
    examples = equation.invars[0].aval.shape[left[1]]
    part = mesh.axis_names if examples % mesh.size == 0 else None
    operands = [[part if a == axes[1] else None for a in sorted(axes)] for axes in (left, right)]
    return [*operands, [None] * len(result)]


def _with_gaps(params: Any) -> Sequence[int]:
    """The axes along which the operand is spread out, or pooled with a stride."""
    if "padding_config" in params:
        return [axis for axis, (*_, gap) in enumerate(params["padding_config"]) if gap]
    pairs = zip(params.get("base_dilation", ()), params.get("window_strides", ()))
    return [axis for axis, steps in enumerate(pairs) if steps != (1, 1)]


def _whole(ndim: int, axes: Container[int]) -> list[Any]:
    return [None if axis in axes else PartitionSpec.UNCONSTRAINED for axis in range(ndim)]


def _laid_out(mesh: Any, atom: Any, parts: Sequence[Any]) -> Any:
    """An equation that gives a value this layout."""
    constrain = jax.make_jaxpr(jax.lax.with_sharding_constraint, static_argnums=1)
    return constrain(atom.aval, NamedSharding(mesh, PartitionSpec(*parts))).eqns[0]
