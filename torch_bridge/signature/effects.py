"""Finds what a traced call did to Python objects, undoes it, and repeats it after real calls."""

from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any, NamedTuple

from torch_bridge.signature import objects
from torch_bridge.signature.objects import MISSING

ATTRIBUTE, ENTRY, CONTENTS = "attribute", "entry", "contents"


class Effect(NamedTuple):
    """One assignment to the object with this number. `value` is MISSING for a deletion."""

    number: int
    kind: str
    key: Any
    value: Any

    def apply(self, target: Any, value: Any) -> None:
        """Make the assignment to `target`, with `value` in place of the recorded one."""
        if self.kind == ATTRIBUTE:
            objects.set_attribute(target, self.key, value)
        elif self.kind == ENTRY:
            objects.set_item(target, self.key, value)
        else:
            objects.set_items(target, list(value))


def _differences(before: dict[Any, Any], after: dict[Any, Any]) -> list[tuple[Any, Any]]:
    gone = [(key, MISSING) for key in before if key not in after]
    return gone + [(key, new) for key, new in after.items() if before.get(key, MISSING) is not new]


class Snapshot:
    """The members of some objects at one moment. `only` limits a dict, by its id, to some keys."""

    def __init__(self, watched: Sequence[Any], only: Mapping[int, Container[Any]]) -> None:
        self._watched, self._only = watched, only
        self._members = [(objects.attributes(value), objects.items(value)) for value in watched]

    def changes(self) -> list[Effect]:
        """The assignments that lead from the snapshot to the present."""
        return self._compare(lambda then, now: (then, now))

    def restore(self) -> None:
        """Put every member back."""
        for effect in self._compare(lambda then, now: (now, then)):
            effect.apply(self._watched[effect.number], effect.value)

    def _compare(self, order: Callable[[Any, Any], tuple[Any, Any]]) -> list[Effect]:
        found, done = [], set()
        for number, (value, (named, entries)) in enumerate(zip(self._watched, self._members)):
            if id(value) in done:
                continue
            done.add(id(value))
            for name, member in _differences(*order(named, objects.attributes(value))):
                if not (isinstance(name, str) and name.startswith("__")):
                    found.append(Effect(number, ATTRIBUTE, name, member))
            before, after = order(entries, objects.items(value))
            if isinstance(before, dict):
                for key, member in _differences(before, after):
                    if id(value) not in self._only or key in self._only[id(value)]:
                        found.append(Effect(number, ENTRY, key, member))
            elif before is not None and list(map(id, before)) != list(map(id, after)):
                found.append(Effect(number, CONTENTS, None, tuple(after)))
        return found
