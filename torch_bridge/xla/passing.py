"""Lets other threads' calls pass one that traces or compiles.

A call that has changed nothing yet may stand aside. It does so for the whole of the work that needs
no state, and for moments during a capture, which runs the model's own code.
"""

import contextlib
import contextvars
import dataclasses
import threading
import time
from collections.abc import Callable, Iterator

from torch_bridge.xla.turns import StateLock

_SHORTEST_TURN = 0.02  # Seconds.
_HANDOVER = 2e-4  # In which a thread that waits for the lock takes it.


@dataclasses.dataclass
class _Permit:
    lock: StateLock
    is_untouched: Callable[[], bool]  # Whether the model is as others expect to find it.
    until: float = 0.0  # The end of its turn.


_permit: contextvars.ContextVar[_Permit | None] = contextvars.ContextVar("permit", default=None)
captures = threading.RLock()  # The generator and dynamo's stance belong to the process.
_is_pausing = False  # So one capture may only lie wholly inside another's pause.
_queue = threading.RLock()


@contextlib.contextmanager
def permitted(lock: StateLock | None, is_untouched: Callable[[], bool]) -> Iterator[None]:
    """A block in which this thread may give up the lock, unless that is None."""
    token = _permit.set(None if lock is None else _Permit(lock, is_untouched))
    try:
        yield
    finally:
        _permit.reset(token)


def _usable() -> _Permit | None:
    """A call inside another is in the middle of that one's work."""
    permit = _permit.get()
    is_ours = permit is not None and permit.lock.bare._is_owned()  # type: ignore[attr-defined]
    return permit if is_ours and permit and permit.lock.depth == 1 else None


@contextlib.contextmanager
def aside() -> Iterator[None]:
    """For long work that does not look at the state."""
    if (permit := _usable()) is None:
        yield
        return
    with permit.lock.aside(), permitted(None, bool):
        yield


@contextlib.contextmanager
def in_line() -> Iterator[None]:
    """For a trace. It waits aside for those before it, whose pauses are for warm calls."""
    if _usable() is None:
        yield
        return
    if not _queue.acquire(blocking=False):
        with aside():
            _queue.acquire()
    try:
        yield
    finally:
        _queue.release()


def pause() -> None:
    """A place in a capture where others may have a turn.

    Its own next turn is as long as theirs was, so that a busy module does not starve it.
    """
    global _is_pausing
    if _is_pausing or (permit := _usable()) is None or time.monotonic() < permit.until:
        return
    start = time.monotonic()
    if captures._is_owned() and permit.is_untouched():  # type: ignore[attr-defined]
        _is_pausing = True
        captures.release()
        try:
            with permit.lock.aside():
                time.sleep(_HANDOVER)
        finally:
            captures.acquire()
            _is_pausing = False
    now = time.monotonic()
    permit.until = now + max(now - start, _SHORTEST_TURN)
