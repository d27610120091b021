"""Gives each head the elementwise work that follows it, and each reduction the work around it."""

import collections
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from torch_bridge.mends.flow import is_fusible, variables
from torch_bridge.native import machine
from torch_bridge.native.code import plans
from torch_bridge.native.code.tail import Store
from torch_bridge.native.graph.heads import Head
from torch_bridge.native.graph.program import users, with_calls
from torch_bridge.native.graph.tails import Space, Tail, plain_space, reduced, step_name
from torch_bridge.native.graph.views import Views

SMALLEST = 2**9  # Elements of a reduction.
_CHEAP_COPY = 2**14  # Elements.
_REACH = 48  # Equations after the last that joined a tail, in which another may.
_LONGEST_ROW, _FEWEST_TO_SUM = 2**18, 16


def _space_of(equation: Any) -> Space | None:
    """The space in which a reduction is worth a kernel."""
    if (parts := reduced(equation)) is None or math.prod(parts) < SMALLEST:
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
                if (space := _space_of(equation)) and math.prod(space) == size:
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

    def _with_feeders(self, tail: Tail, equation: Any) -> list[Any]:
        """An equation, after the elementwise ones whose results only it reads."""
        found: dict[int, Any] = {}
        pending = [equation]
        while pending and len(found) < _REACH:
            reader = pending.pop()
            found[id(reader)] = reader
            for atom in variables(reader.invars):
                view = self._views[atom]
                maker = self._makers.get(view.base) if variables([view.base]) else None
                if maker is None or id(maker) in self._settled or tail.holds(atom):
                    continue
                is_whole = view.is_whole and atom.aval.size == math.prod(tail.space)
                if is_whole and step_name(maker) and self._users[view.base] == {id(reader)}:
                    pending.append(maker)
        return list(found.values())[::-1]

    def _grow(self, tail: Tail, seed: Any) -> list[int]:
        """Take in all that can be. It gives the numbers of members at which the tail might end."""
        behind: set[Any] = set()  # What depends on the tail, and is neither in it nor its view.
        ends, idle = [0] * (id(seed) in self._heads), 0
        for equation in self._pending:
            given = variables(equation.invars)
            if equation.effects or (idle := idle + 1) > _REACH:
                break
            if not behind.isdisjoint(given):
                behind.update(equation.outvars)
            elif any(self._views.is_moved(var) or tail.holds(var) for var in equation.outvars):
                continue
            elif equation is seed or any(map(tail.holds, given)):
                is_known = step_name(equation) or reduced(equation)
                if is_known and tail.add(self._with_feeders(tail, equation)):
                    ends.append(len(tail.members))
                    idle = 0
                else:
                    behind.update(equation.outvars)
        return ends

    def _results(self, values: Iterable[Any], members: Sequence[Any]) -> list[Any]:
        inside = set(map(id, members))
        return [var for var in values if self._users[var] - inside]

    def _best(self, tail: Tail, ends: Sequence[int], own: Sequence[Any]) -> list[Any] | None:
        """Its first members, so many that most is reduced, and then that least is stored."""
        best: Any = None
        reduces = any(map(reduced, tail.members))
        for length in ends:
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
        own = seed.outvars if id(seed) in self._heads else []
        members = self._best(trial, self._grow(trial, seed), own)
        if members is None:
            return False
        tail: Any = self._start(seed)
        tail.add(members)
        results = self._results(tail.values, members)
        if not (own or any(map(reduced, members)) or self._pays_alone(tail, results)):
            return False
        members = [seed, *members] if own else members
        made = [x for x in variables(tail.arrays) if x in self._makers]
        earlier = self._recent_ancestors(members) if made else set()
        spent = [x for x in made if self._users[x] <= earlier]
        self._replace(members, tail.equations(results, seed, spent))
        return True

    def _recent_ancestors(self, members: Sequence[Any]) -> set[int]:
        """The ids of some equations, and of the nearest that have to run before them."""
        found, pending = set(map(id, members)), collections.deque(members)
        while pending and len(found) < 4 * _REACH:
            for maker in filter(None, map(self._makers.get, variables(pending.popleft().invars))):
                if id(maker) not in found:
                    found.add(id(maker))
                    pending.append(maker)
        return found

    def _replace(self, members: Sequence[Any], calls: Sequence[Any]) -> None:
        """Only the equations up to the last member have to move."""
        gone = set(map(id, members))
        left, stretch = {number for number in gone if self._done.pop(number, None) is None}, []
        while left:
            stretch.append(self._pending.popleft())
            left.discard(id(stretch[-1]))
        self._kept += calls
        self._settled |= gone | set(map(id, calls))
        self._pending.extendleft(reversed(with_calls(stretch, members, calls)))
