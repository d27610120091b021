"""Starts the runs of one module: only those that fit, and not far ahead of the device."""

import collections
import contextlib
import gc
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.errors import JaxRuntimeError

from torch_bridge.xla import residents
from torch_bridge.xla.executable import Executable
from torch_bridge.xla.memory import Memory, is_exhaustion, out_of_memory, shard_bytes

MOST_IN_FLIGHT = 2  # One runs and the next is queued, so the device never idles.
_SMALL = 2**16  # The elements of a result that may be kept alive to tell when its run has ended.
_LOST = (
    "The state that the run was to replace is gone: restore a checkpoint, or load the weights again"
)
# It ends after the run that makes its argument, and keeps none of that run's memory.
_after = jax.jit(lambda array: 0, keep_unused=True)


class Runner:
    """Its owner holds a `StateLock`: between a donation and `adopt`, the state exists nowhere."""

    def __init__(self, memory: Memory) -> None:
        self.memory, self.has_run = memory, False
        self._in_flight: collections.deque[jax.Array] = collections.deque()

    def run(
        self, executable: Executable, arrays: Sequence[Any], replaced: int = 0,
        adopt: Callable[..., None] = lambda *_: None, ahead: bool = False,
        is_precious: Callable[[], bool] = lambda: False,
    ) -> list[Any]:  # fmt: skip
        """`Executable.run`. The first `replaced` arrays are the old state.

        With `ahead`, the caller says that nobody can write to any of the arrays, so the run may
        end after this returns. A first run is waited for all the same, since it may fail for
        reasons that are not in its plan. If the state `is_precious`, that run has a spare copy,
        which a failure hands to `adopt` with None for the outputs.
        """
        first, spare, self.has_run = not executable.has_run, None, True
        healthy = self._catch_up(MOST_IN_FLIGHT - 1)
        if first or replaced:
            self._require_room(executable.planned_bytes)
        if first and replaced and is_precious():
            spare = self._spare(arrays[:replaced], executable.planned_bytes)
        state: list[Any] = []

        def note(new: list[Any], outputs: list[Any], ok: bool) -> None:
            state.extend(new)
            adopt(new, outputs, ok)

        waits = first or not (ahead and healthy)
        try:
            outputs = executable.run(arrays, note if replaced else None, waits)
        except JaxRuntimeError as error:
            intact = all(map(_has_value, jax.tree.leaves(arrays[:replaced])))
            if not intact and spare is not None:
                adopt(spare(), None, False)
            lost = not intact and spare is None and is_precious()
            if is_exhaustion(error):
                raise out_of_memory(error, *[_LOST] * lost) from error
            if lost:
                error.add_note(_LOST)
            raise
        if ahead and (marker := _marker(state, outputs)) is not None:
            self._in_flight.append(marker)
        return outputs

    def may_run_ahead(self, arguments: Sequence[Any]) -> bool:
        """Whether arrays of JAX or NumPy allow it. On the host, NumPy's are read in place."""
        return not self.memory.on_host or all(isinstance(x, jax.Array) for x in arguments)

    def _catch_up(self, most: int) -> bool:
        """Wait until at most so many runs are in flight. False if one of the others has failed."""
        healthy = True
        while len(self._in_flight) > most:
            marker = self._in_flight.popleft()
            healthy &= _has_value(marker) or marker.is_deleted()
        return healthy

    def _require_room(self, size: int) -> None:
        """A program that fails to allocate has consumed what it was donated."""

        def release() -> None:
            residents.release_while(lambda: self.memory.shortage(size) is not None)

        for make_room in (lambda: self._catch_up(0), _free_what_is_unused, release):
            if self.memory.shortage(size) is None:
                return
            make_room()
        if (shortage := self.memory.shortage(size)) is not None:
            raise out_of_memory(shortage)

    def _spare(self, state: Sequence[Any], planned: int) -> Callable[[], Any] | None:
        """Copies the state: beside itself if that leaves ample room, or else to the host."""
        layouts = jax.tree.map(lambda array: array.sharding, state)
        size = shard_bytes(state)
        places = [layouts] if self.memory.shortage(2 * (size + planned)) is None else []
        with contextlib.suppress(ValueError):  # The platform has no such memory.
            if not self.memory.on_host and self.memory.host().shortage(2 * size) is None:
                places.append(jax.tree.map(lambda s: s.with_memory_kind("pinned_host"), layouts))
        for place in places:
            with contextlib.suppress(JaxRuntimeError):
                copies = jax.block_until_ready(jax.device_put(state, place, may_alias=False))
                return lambda: jax.device_put(copies, layouts)
        return None


def private_copies(arrays: Sequence[Any]) -> list[Any]:
    """For a run ahead. JAX reads a NumPy array late, when its owner may have written to it."""
    return [np.array(array) if isinstance(array, np.ndarray) else array for array in arrays]


def _marker(state: list[Any], outputs: list[Any]) -> jax.Array | None:
    """An array that is ready when the run has ended. The next run is donated the state."""
    found, donated = None, set(map(id, state))
    for array in outputs:
        if isinstance(array, jax.Array) and id(array) not in donated:
            if array.size <= _SMALL:
                return array
            found = array
    found = next(iter(state), None) if found is None else found
    return None if found is None else _after(found)


def _has_value(array: Any) -> bool:
    """Whether an array is neither deleted nor the result of a run that failed. It waits."""
    try:
        if isinstance(array, jax.Array):
            array.block_until_ready()
    except RuntimeError:
        return False
    return True


def _free_what_is_unused() -> None:
    """Garbage may hold arrays, and the runs of others their scratch."""
    gc.collect()
    for array in jax.live_arrays():
        _has_value(array)
