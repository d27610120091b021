"""Who may work on a module's state: one thread at a time, no signal handler, and no forked child.

A child inherits JAX without its threads, so whatever it gives them to do never ends.
"""

import contextlib
import multiprocessing
import os
import threading
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch_bridge.compat import jax_private
from torch_bridge.errors import BridgeError
from torch_bridge.xla import signals

FORKED = (
    "this process was forked after JAX had started, and JAX would hang in it. Start processes "
    'with multiprocessing.get_context("spawn"), give a DataLoader '
    'multiprocessing_context="spawn", or do this in the parent'
)
_FORKED_WITHOUT_EXEC = 0x40  # Among Linux's flags of a process.


def _was_forked_before_import() -> bool:
    """Only Linux tells. XLA names its threads, so a child that started JAX itself has two names."""
    if multiprocessing.parent_process() is None or not jax_private.has_started():
        return False
    try:
        flags = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6])
        names = {file.read_bytes() for file in Path("/proc/self/task").glob("*/comm")}
    except OSError:
        return False
    return bool(flags & _FORKED_WITHOUT_EXEC) and len(names) == 1


is_forked = _was_forked_before_import()
_had_started = False
_locks: weakref.WeakSet["StateLock"] = weakref.WeakSet()


def refuse_if_forked() -> None:
    """Before anything that JAX has to compute."""
    if is_forked:
        raise BridgeError(FORKED)


class StateLock:
    """A re-entrant lock, inside which signal handlers wait. They do run while it is waited for."""

    def __init__(self) -> None:
        self.bare = threading.RLock()  # Enough for work that may be broken off at any point.
        self.was_busy = False  # In a forked child: whether another thread had it at the fork.
        self.depth = 0  # How often its holder has entered it.
        self._stood_aside: set[int] = set()  # Threads.
        _locks.add(self)

    @property
    def is_held(self) -> bool:
        """Whether this thread has it, or is to have it back after `aside`."""
        owned = self.bare._is_owned()  # type: ignore[attr-defined]
        return owned or threading.get_ident() in self._stood_aside

    @contextlib.contextmanager
    def aside(self) -> Iterator[None]:
        """Others may have it meanwhile. For a thread that has entered it just once."""
        self._stood_aside.add(threading.get_ident())
        self.depth = 0
        self.bare.release()
        try:
            yield
        finally:
            self.bare.acquire()
            self.depth = 1
            self._stood_aside.discard(threading.get_ident())

    def __enter__(self) -> None:
        refuse_if_forked()
        with self.bare:  # No handler can raise between this statement and its lock.
            signals.held.__enter__()
            self.bare.acquire()
            self.depth += 1

    def __exit__(self, *failure: Any) -> None:
        self.depth -= 1
        self.bare.release()
        signals.held.__exit__(*failure)


def _before_fork() -> None:
    global _had_started
    _had_started = is_forked or jax_private.has_started()


def _in_child() -> None:
    global is_forked
    is_forked = _had_started
    signals.forget()
    for lock in _locks:
        if lock.bare.acquire(blocking=False):
            lock.bare.release()
        else:
            lock.bare, lock.was_busy, lock.depth = threading.RLock(), True, 0


if os.name == "posix":
    os.register_at_fork(before=_before_fork, after_in_child=_in_child)
