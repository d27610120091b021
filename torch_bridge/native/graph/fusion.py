"""Gives each head the elementwise work that follows it, and each reduction the work around it."""

import collections
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from torch_bridge.mends.flow import is_fusible, variables
from torch_bridge.native import machine
from torch_bridge.native.code import plans
from torch_bridge.native.code.tail import Store
from torch_bridge.native.graph.heads import Head
from torch_bridge.native.graph.program import users
from torch_bridge.native.graph.tails import Space, Tail, plain_space, reduced, step_name
from torch_bridge.native.graph.views import Views

SMALLEST = 2**9  # Elements of a reduction.
_CHEAP_COPY = 2**14  # Elements.
_REACH = 48  # Equations after the last that joined a tail, in which another may.
_LONGEST_ROW, _FEWEST_TO_SUM = 2**18, 16


def _space_of(equation: Any) -> Space | None:
    """The space in which a reduction is worth a kernel."""
    if (parts := reduced(equation)) is None or np.prod(parts) < SMALLEST:
        return None
    before, within, after = parts
    if after == 1:
        return Space(1, before, within) if machine.lanes() // 2 <= within <= _LONGEST_ROW else None
    is_sum = equation.primitive.name == "reduce_sum" and within >= _FEWEST_TO_SUM
    return Space(*parts) if is_sum and machine.lanes() // 2 <= after <= _LONGEST_ROW else None


class Fusion:
    """`heads` has those of the equations, by id, that a head computes."""

    def __init__(
        self, equations: Sequence[Any], results: Sequence[Any], views: Views, heads: dict[int, Head]
    ) -> None:
        self._views, self._heads = views, heads
        self._users = users(equations, results, views)
        self._makers = {var: equation for equation in equations for var in equation.outvars}
        self._pending = collections.deque(equations)
        self._done: dict[int, Any] = {}
        self._kept = list(equations)  # So that no new equation gets the id of an old one.
        self._settled: set[int] = set()  # The calls, and the equations that went into them.

    def run(self) -> list[Any]:
        """The equations with kernels in them. Some of the others are now unused."""
        while self._pending:
            first = self._pending[0]
            if id(first) in self._settled or not self._fuse(first):
                self._done[id(first)] = self._pending.popleft()
        return list(self._done.values())

    def _start(self, seed: Any) -> Tail | None:
        if head := self._heads.get(id(seed)):
            rows = seed.outvars[0].aval.size // head.columns
            return Tail(Space(1, rows, head.columns), self._views, head, seed.outvars[0])
        if step_name(seed) is None and reduced(seed) is None:
            return None
        size, reached = max(x.aval.size for x in (*seed.invars, *seed.outvars)), set(seed.outvars)
        for equation in itertools.islice(self._pending, _REACH) if size >= SMALLEST else ():
            if equation is seed or not reached.isdisjoint(variables(equation.invars)):
                if (space := _space_of(equation)) and np.prod(space) == size:
                    return Tail(space, self._views, None)
                if step_name(equation) or any(map(self._views.is_moved, equation.outvars)):
                    reached.update(equation.outvars)
        space = plain_space(seed.outvars[0].aval) if step_name(seed) else None
        return space and Tail(space, self._views, None)

    def _is_stored(self, atom: Any) -> bool:
        """Whether an array is in memory whatever reads it."""
        maker = self._makers.get(atom) if variables([atom]) else None
        return maker is None or id(maker) in self._settled or not is_fusible(maker)

    def _pays_alone(self, tail: Tail, results: Sequence[Any]) -> bool:
        """Whether elementwise work needs no more trips through memory here than in XLA's loops.

        Those can also write over an old state.
        """
        may_replace = any(0 in self._users[var] and var.aval.size > _CHEAP_COPY for var in results)
        return bool(tail.arrays) and all(map(self._is_stored, tail.arrays)) and not may_replace

    def _add(self, tail: Tail, equation: Any) -> bool:
        """Take an equation in, after the elementwise ones whose results only it reads."""
        for atom in variables(equation.invars):
            view = self._views[atom]
            maker = self._makers.get(view.base) if variables([view.base]) else None
            if maker is None or id(maker) in self._settled or tail.holds(atom):
                continue
            is_whole = view.is_whole and atom.aval.size == np.prod(tail.space)
            is_plain = step_name(maker) and not any(map(tail.holds, maker.invars))
            if is_whole and is_plain and self._users[view.base] == {id(equation)}:
                self._add(tail, maker)
        return tail.add(equation)

    def _grow(self, tail: Tail, seed: Any) -> None:
        behind: set[Any] = set()  # What depends on the tail, and is neither in it nor its view.
        idle = 0
        for equation in self._pending:
            given = variables(equation.invars)
            if equation.effects or (idle := idle + 1) > _REACH:
                return
            if not behind.isdisjoint(given):
                behind.update(equation.outvars)
            elif any(self._views.is_moved(var) or tail.holds(var) for var in equation.outvars):
                continue
            elif equation is seed or any(map(tail.holds, given)):
                is_open = id(equation) not in self._settled
                if (
                    is_open
                    and (step_name(equation) or reduced(equation))
                    and self._add(tail, equation)
                ):
                    idle = 0
                else:
                    behind.update(equation.outvars)

    def _results(self, values: Iterable[Any], members: Sequence[Any]) -> list[Any]:
        inside = set(map(id, members))
        return [var for var in values if self._users[var] - inside]

    def _best(self, tail: Tail, own: Sequence[Any]) -> list[Any] | None:
        """Its first members, so many that most is reduced, and then that least is stored."""
        best: Any = None
        reduces = any(map(reduced, tail.members))
        for length in range(not own, len(tail.members) + 1):
            members = tail.members[:length]
            results = self._results([*own, *(x.outvars[0] for x in members)], members)
            if any(var.aval.dtype != np.float32 for var in results):
                continue
            stored = sum(tail.values[var][1] is Store.WHOLE for var in results)
            score = (
                sum(reduced(x) is not None for x in members),
                -max(stored, 1 if own or reduces else 2),
            )
            if len(results) <= plans.MOST_BUFFERS // 2 and (best is None or score >= best[0]):
                best = score, members
        return best and best[1]

    def _fuse(self, seed: Any) -> bool:
        if (trial := self._start(seed)) is None:
            return False
        self._grow(trial, seed)
        own = seed.outvars if id(seed) in self._heads else []
        members = self._best(trial, own)
        if members is None:
            return False
        tail: Any = self._start(seed)
        for equation in members:
            tail.add(equation)
        results = self._results(tail.values, members)
        if not (own or any(map(reduced, members)) or self._pays_alone(tail, results)):
            return False
        calls = tail.equations(results, seed)
        self._replace([seed, *members] if own else members, calls)
        return True

    def _replace(self, members: Sequence[Any], calls: Sequence[Any]) -> None:
        """Put the calls after what they need, and before what needs them."""
        gone = set(map(id, members))
        left = {number for number in gone if self._done.pop(number, None) is None}
        made = {var for equation in members for var in equation.outvars}
        before, after = [], []
        while left:
            equation = self._pending.popleft()
            if id(equation) in left:
                left.remove(id(equation))
            elif made.isdisjoint(variables(equation.invars)):
                before.append(equation)
            else:
                made.update(equation.outvars)
                after.append(equation)
        self._kept += calls
        self._settled |= gone | set(map(id, calls))
        self._pending.extendleft(reversed([*before, *calls, *after]))
