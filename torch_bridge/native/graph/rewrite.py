"""Puts the kernels into a traced program, after JAX has differentiated and batched it."""

import collections
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from jax.extend import core

from torch_bridge.mends.flow import Flow, variables
from torch_bridge.mends.marks import Mark, mark_p
from torch_bridge.native.graph import convolutions, scans
from torch_bridge.native.graph.contractions import head_of, is_candidate, is_depthwise
from torch_bridge.native.graph.fusion import Fusion
from torch_bridge.native.graph.heads import Head
from torch_bridge.native.graph.program import live, traced
from torch_bridge.native.graph.updates import with_updates
from torch_bridge.native.graph.views import Views
from torch_bridge.native.graph.workspace import with_workspace
from torch_bridge.xla.jaxprs import with_inner

_TO_TRANSPOSE = 2  # Cycles for each element, in XLA.


def _with_its_padding(equation: Any, maker: Any) -> Any:
    """A convolution that pads by itself, if `maker` only puts zeros around its input."""
    params = equation.params
    if maker is None or maker.primitive.name != "pad" or max(params["lhs_dilation"]) > 1:
        return equation
    (source, fill), edges = maker.invars, maker.params["padding_config"]
    batch, channels, *space = (edges[axis] for axis in params["dimension_numbers"].lhs_spec)
    is_zero = isinstance(fill, core.Literal) and fill.val == 0
    if not is_zero or any(batch + channels) or any(x < 0 for edge in space for x in edge):
        return equation
    if any(within for *_, within in space) or min(map(min, params["padding"])) < 0:
        return equation
    padding = tuple((a + c, b + d) for (a, b), (c, d, _) in zip(params["padding"], space))
    return equation.replace(
        invars=[source, equation.invars[1]], params=params | {"padding": padding}
    )


def _prepared(flow: Flow) -> Iterator[tuple[Any, bool]]:
    """The equations, each with whether a head may take it."""
    for equation in live(flow.equations, flow.results):
        if not is_candidate(equation) or equation.primitive.name == "dot_general":
            yield equation, is_candidate(equation)
            continue
        for source in variables(equation.invars[:1]):
            equation = _with_its_padding(equation, flow.makers.get(source))
        params, (result,) = equation.params, equation.outvars
        if is_depthwise(equation) or not convolutions.needs_rewriting(params):
            yield equation, True
        elif convolutions.can_rewrite(params):
            plain = functools.partial(convolutions.plain, params=params, shape=result.aval.shape)
            parts = traced(plain, equation.invars, result, equation)
            yield from ((part, is_candidate(part)) for part in parts)
        else:
            yield equation, False


def _wanted_order(var: Any, readers: dict[Any, list[Any]]) -> list[int]:
    """The order of an array's axes after the transposes that alone read it."""
    order = list(range(var.aval.ndim))
    while len(readers[var]) == 1 and (reader := readers[var][0]) is not None:
        if reader.primitive.name == "transpose":
            order = [order[axis] for axis in reader.params["permutation"]]
        elif reader.primitive.name != "stop_gradient":
            break
        (var,) = reader.outvars
    return order


def _with_head(equation: Any, views: Views, order: Sequence[int]) -> tuple[list[Any], Head | None]:
    """Equations in the place of a candidate, and the head of the first if it has one."""
    (result,), plain = equation.outvars, head_of(equation, views, sorted(order))
    if plain is None or list(order) == sorted(order):
        return [equation], plain
    head, back = head_of(equation, views, order), np.argsort(order).tolist()
    if head is not None and head.cycles <= plain.cycles + _TO_TRANSPOSE * result.aval.size:
        raw = core.Var(result.aval.update(shape=tuple(result.aval.shape[x] for x in order)))
        rest = traced(lambda x: x.transpose(back), [raw], result, equation)
        return [equation.replace(outvars=[raw]), *rest], head
    if equation.primitive.name == "dot_general" or is_depthwise(equation):
        return [equation], plain
    # A weight's gradient. Each loop of an optimizer would transpose it again.
    raw = core.Var(result.aval)
    rest = traced(
        lambda x: mark_p.bind(x.transpose(order), how=Mark.STORED).transpose(back),
        [raw], result, equation,
    )  # fmt: skip
    return [equation.replace(outvars=[raw]), *rest], plain


def _rewritten(jaxpr: Any, done: dict[Any, Any], replaced: int = 0) -> Any:
    if not isinstance(jaxpr, core.Jaxpr):  # A closed one.
        return jaxpr.replace(jaxpr=_rewritten(jaxpr.jaxpr, done, replaced))
    flow = Flow(jaxpr)
    prepared, readers = list(_prepared(flow)), collections.defaultdict(list)
    for reader, atoms in [*((x, x.invars) for x, _ in prepared), (None, flow.results)]:
        for var in variables(atoms):
            readers[var].append(reader)
    views, heads, equations = Views(), {}, []
    for equation, is_wanted in prepared:
        if equation.primitive.name != "shard_map":  # Its arrays' types say how they are split.
            equation = with_inner(equation, lambda inner: _rewritten(inner, done), done)
        parts = scans.in_one_call(equation) if equation.primitive.name == "scan" else [equation]
        head = None
        if is_wanted:
            parts, head = _with_head(equation, views, _wanted_order(equation.outvars[0], readers))
        if head is not None:
            heads[id(parts[0])] = head
        for part in parts:
            views.add(part)
        equations += parts
    equations = live(equations, flow.results)
    if replaced:
        pairs = zip(flow.results[:replaced], jaxpr.invars)
        state = {new: old for new, old in pairs if variables([new])}
        equations = with_updates(equations, flow.results, views, state)
    fused = Fusion(equations, flow.results, views, heads).run()
    return jaxpr.replace(eqns=live(fused, flow.results), outvars=flow.results)


def with_kernels(closed: Any, replaced: int) -> Any:
    """A closed jaxpr with the same values, up to rounding."""
    return closed.replace(jaxpr=with_workspace(_rewritten(closed.jaxpr, {}, replaced), replaced))
