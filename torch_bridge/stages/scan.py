"""The surroundings of a callable, kept current cheaply from call to call."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from torch_bridge.signature.effects import Snapshot
from torch_bridge.signature.objects import Identity
from torch_bridge.signature.surroundings import Surroundings
from torch_bridge.state import exposure
from torch_bridge.state.store import PARAMS, Store
from torch_bridge.state.watch import Geometry

_MOST_SCANS = 16
_MOST_STATES = 256


class State:
    """A Python state, as a key: equal states are one object, so comparing them takes no time."""

    def __init__(self, tokens: tuple[Any, ...]) -> None:
        self.tokens = tokens
        self.has_strays = False  # Whether a trace has numbered tensors after those of the scan.
        self.is_void = False  # Whether a trace that is filed under it may have read other values.


class Scan:
    """Surroundings with their key."""

    def __init__(self, surroundings: Surroundings, state_of: Callable[[Any], State]) -> None:
        self.surroundings, self.state = surroundings, state_of(tuple(surroundings.tokens))
        self._state_of = state_of
        self.partial_states: dict[frozenset[int], State] = {}
        self.tensors = surroundings.tensors
        dense = list(filter(_is_dense, self.tensors))
        self._geometry = Geometry(dense)
        exposure.expect(dense)

    @functools.cached_property
    def device(self) -> torch.device:
        """Where the model's code expects its arguments."""
        dense = (t.device for t in self.tensors if _is_dense(t) and not t.is_meta)
        return next(dense, torch.device("cpu"))

    @functools.cached_property
    def snapshot(self) -> Snapshot:
        """The members of its objects. It has to be first asked for while the scan is current."""
        return Snapshot(self.surroundings.objects, self.surroundings.global_names)

    @functools.cached_property
    def numbers(self) -> dict[int, Any]:
        """The attributes that are ints or floats, by the places of their tokens."""
        return {place: self.state.tokens[place][1].value for place in self.surroundings.numbers}

    @functools.cached_property
    def outline(self) -> State:
        """The state without any of them."""
        return self.state_without(frozenset(self.numbers))

    def state_without(self, places: frozenset[int]) -> State:
        """The state with only the types of some of them."""
        if places not in self.partial_states:
            tokens = list(self.state.tokens)
            for place in places:
                tokens[place] = tokens[place][0], type(self.numbers[place])
            self.partial_states[places] = self._state_of(tuple(tokens))
        return self.partial_states[places]

    def is_current(self) -> bool:
        """Whether a new scan would find the same."""
        is_same = self.surroundings.unchanged() and self._geometry.unchanged()
        return is_same and not self.state.is_void


def _interned(states: dict[tuple[Any, ...], State], tokens: tuple[Any, ...]) -> State:
    state = states.pop(tokens, None) or State(tokens)
    states[state.tokens] = state
    if len(states) > _MOST_STATES:
        del states[next(iter(states))]
    return state


def _is_dense(tensor: torch.Tensor) -> bool:
    plain = type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    dense = tensor.layout is torch.strided and not tensor.is_nested
    return plain and dense and not torch.nn.parameter.is_lazy(tensor)


class Scanner:
    """The latest scans of a model, one for each set of other callables that calls involve."""

    def __init__(self, store: Store, root: torch.nn.Module) -> None:
        self._store, self._root = store, root
        self._scans: dict[tuple[Identity, ...], Scan] = {}
        self._states: dict[tuple[Any, ...], State] = {}
        self._state_of = functools.partial(_interned, self._states)
        self._needed: list[str] = []  # The names of the large objects that some call has read.

    def scan(self, others: Sequence[Any] = ()) -> Scan:
        """A current scan of the model and of these callables."""
        key = tuple(map(Identity, others)) if others else ()
        scan = self._scans.get(key)
        if scan is None or not scan.is_current():
            if self._root is self._store.model:
                self._store.untie()
                self._store.tensors(PARAMS)
            self._store.bound.clear()
            surroundings = Surroundings([self._root, *others], self._needed)
            scan = self._scans[key] = Scan(surroundings, self._state_of)
            if len(self._scans) > _MOST_SCANS:
                del self._scans[next(iter(self._scans))]
        return scan

    def widen(self, scan: Scan, names: Sequence[str]) -> Scan:
        """The scan again, with large objects under these names too. It keeps its key if it can."""
        self._needed += names
        self._scans.clear()
        state = scan.state
        is_kept = self._states.pop(state.tokens, None) is state
        wider = self.scan(scan.surroundings.roots[1:])
        tokens = wider.state.tokens
        renumbers = state.has_strays and len(wider.tensors) != len(scan.tensors)
        if is_kept and not renumbers and tokens[: len(state.tokens)] == state.tokens:
            state.tokens, wider.state = tokens, state
            self._states[tokens] = state
        return wider

    def confirm(self, scan: Scan) -> None:
        """After a capture. If another thread has changed the state, the trace serves no later call.

        Nobody knows which of the values it has read. And if objects have merely changed places,
        the call itself may have moved them, by a way that its lines do not show.
        """
        now = self.scan(scan.surroundings.roots[1:])
        before, after = scan.surroundings.objects, now.surroundings.objects
        known = set(map(id, before))
        moved = any(new is not old and id(new) in known for old, new in zip(before, after))
        if moved or now.state is not scan.state:
            for state in (scan.state, *scan.partial_states.values()):
                self._states.pop(state.tokens, None)
            scan.state.is_void = True
