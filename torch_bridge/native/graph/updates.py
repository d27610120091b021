"""Writes a weight and its optimizer's state in one pass. XLA makes a loop for each of them."""

import collections
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from torch_bridge.native.graph.program import users, with_calls
from torch_bridge.native.graph.tails import Tail, plain_space, step_name
from torch_bridge.native.graph.views import Views


def _last_steps(equations: Sequence[Any], read_by: Any, replaced: Mapping[Any, Any]) -> list[Any]:
    """The elementwise equations that lead to nothing but the new state, in groups that meet."""
    groups: dict[int, list[Any]] = {}  # For each of them, its group, the last equation first.
    for equation in reversed(equations):
        if step_name(equation) is None or plain_space((var := equation.outvars[0]).aval) is None:
            continue
        readers = read_by[var] - ({0} if var in replaced else set())
        if all(x in groups and groups[x][0].outvars[0].aval.size == var.aval.size for x in readers):
            met = {id(groups[reader]): groups[reader] for reader in readers}
            group = [*(member for part in met.values() for member in part), equation]
            groups.update(dict.fromkeys(map(id, group), group))
    ordered = collections.defaultdict(list)
    for equation in equations:
        if id(equation) in groups:
            ordered[id(groups[id(equation)])].append(equation)
    return list(ordered.values())


def with_updates(
    equations: Sequence[Any], results: Sequence[Any], views: Views, replaced: Mapping[Any, Any]
) -> list[Any]:
    """`replaced` has, for some results, the input whose buffer they take."""
    members, calls = [], []
    for group in _last_steps(equations, users(equations, results, views), replaced):
        written = [x.outvars[0] for x in group if x.outvars[0] in replaced]
        if len(written) < 2 or any(var.aval.dtype != np.float32 for var in written):
            continue
        tail = Tail(plain_space(written[0].aval), views, None)  # type: ignore[arg-type]
        if tail.add(group):
            written.sort(key=lambda var: not tail.can_overwrite(replaced[var]))
            members += group
            calls += tail.equations(written, group[-1], [replaced[var] for var in written])
    return with_calls(equations, members, calls)
