"""The quick test that some dicts were not changed."""

import itertools
import operator
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from torch._C._dynamo.guards import dict_version


class _ByVersion:
    def __init__(self, dicts: Sequence[dict[Any, Any]]) -> None:
        self._dicts = dicts
        self._versions = list(map(dict_version, dicts))

    def unchanged(self) -> bool:
        return list(map(dict_version, self._dicts)) == self._versions


class _ByMembers:
    def __init__(self, dicts: Sequence[dict[Any, Any]]) -> None:
        self._dicts = dicts
        self._lengths = list(map(dict.__len__, dicts))
        filled = list(itertools.compress(dicts, self._lengths))
        self._views = [*map(dict.keys, filled), *map(dict.values, filled)]
        self._members = list(self._current())

    def _current(self) -> Iterator[Any]:
        return itertools.chain.from_iterable(self._views)

    def unchanged(self) -> bool:
        same_lengths = list(map(dict.__len__, self._dicts)) == self._lengths
        return same_lengths and all(map(operator.is_, self._current(), self._members))


# Later releases have no version tags that follow every assignment to an attribute.
DictWatch = _ByVersion if sys.version_info < (3, 12) else _ByMembers
