"""The quick test that some dicts were not changed."""

import ctypes
import functools
import itertools
import operator
import sys
import types
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from torch_bridge.compat import torch_private

_WORD = 8
_TAG = 3  # The word of a dict, after its count of references, its type and its length.


class _ByVersion:
    """Gathers all the version tags at once. A model's call has pushed them out of the cache, and
    a loop in Python would wait for each in turn.
    """

    def __init__(self, dicts: Sequence[dict[Any, Any]]) -> None:
        self._dicts = [{}, *dicts]  # Kept alive, so that only their memory is ever read.
        places = np.array(list(map(id, self._dicts)), np.int64) // _WORD + _TAG
        first = int(places.min())
        layout = {"data": (first * _WORD, True), "typestr": "u8", "version": 3}
        layout["shape"] = (int(places.max()) - first + 1,)
        memory = np.asarray(types.SimpleNamespace(__array_interface__=layout))
        self._read = functools.partial(memory.take, places - first)
        self._versions = self._read().tobytes()

    def unchanged(self) -> bool:
        return self._read().tobytes() == self._versions


class _ByMembers:
    def __init__(self, dicts: Sequence[dict[Any, Any]]) -> None:
        self._dicts = dicts
        self._lengths = list(map(dict.__len__, dicts))
        filled = list(itertools.compress(dicts, self._lengths))
        self._views: list[Any] = [*map(dict.keys, filled), *map(dict.values, filled)]
        self._members = list(self._current())

    def _current(self) -> Iterator[Any]:
        return itertools.chain.from_iterable(self._views)

    def unchanged(self) -> bool:
        same_lengths = list(map(dict.__len__, self._dicts)) == self._lengths
        return same_lengths and all(map(operator.is_, self._current(), self._members))


def _has_version_tags() -> bool:
    """From Python 3.12 on, the tags miss some assignments to attributes."""
    if sys.implementation.name != "cpython" or sys.version_info >= (3, 12):
        return False
    probe: dict[Any, Any] = {}
    tag = ctypes.c_uint64.from_address(id(probe) + _TAG * _WORD)
    return tag.value == torch_private.dict_version(probe)


DictWatch: Any = _ByVersion if _has_version_tags() else _ByMembers
