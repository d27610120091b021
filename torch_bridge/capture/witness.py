"""Follows the model's Python code while it is captured, where there is a reason to.

The reasons are large objects that the scan has left unread, other threads, and a way to the world
outside. It takes one of the interpreter's two hooks, for this thread alone.
"""

import functools
import os
import sys
import weakref
from collections.abc import Collection
from types import CodeType, FrameType
from typing import Any, Self

import torch
import torch.utils.weak

from torch_bridge.capture import outside
from torch_bridge.compat import torch_private
from torch_bridge.errors import Untraceable
from torch_bridge.signature.arguments import Arguments
from torch_bridge.signature.claims import Claims, Writer
from torch_bridge.signature.code import OWN, is_library_file, is_machinery
from torch_bridge.signature.lines import Line, Lines, lines_of
from torch_bridge.signature.objects import Identity
from torch_bridge.signature.surroundings import Surroundings
from torch_bridge.signature.unread import Reader

_LAYERS = os.path.dirname(torch.nn.__file__) + os.sep
_MODULE = torch_private.call_module.__code__.co_filename
# Their callbacks run in the middle of any line.
_WEAK = (weakref.__file__, weakref.WeakSet.add.__code__.co_filename, torch.utils.weak.__file__)
_NEVER, _IF_CALLED, _ALWAYS = range(3)


class Unread(BaseException):
    """The call is about to read these names, so it has to be captured again with them in sight."""

    def __init__(self, names: Collection[str]) -> None:
        super().__init__(*sorted(names))


def has_other_threads() -> bool:
    """Whether any other thread can run Python code."""
    return len(sys._current_frames()) > 1


@functools.lru_cache(maxsize=4096)
def _counts(path: str) -> int:
    """Whether a file's code is a part of the model: torch's is not when it works for a capture."""
    if path.startswith(OWN) or path in _WEAK:
        return _NEVER
    return _IF_CALLED if is_machinery(path) and not path.startswith(_LAYERS) else _ALWAYS


class LookingAway:
    """A context for work that runs none of the model's code, and that the hook would only slow."""

    def __enter__(self) -> None:
        hooks: Any = (sys.settrace, sys.gettrace()), (sys.setprofile, sys.getprofile())
        self._ours = [pair for pair in hooks if type(getattr(pair[1], "__self__", 0)) is Witness]
        for install, _ in self._ours:
            install(None)

    def __exit__(self, *_: Any) -> None:
        for install, hook in self._ours:
            install(hook)


class Witness:
    """A context for one capture. It ends quietly if `require_all_seen` is going to raise."""

    def __init__(self, surroundings: Surroundings, arguments: Arguments) -> None:
        self.surroundings, self._unread = surroundings, surroundings.unread
        self._reader = Reader(surroundings) if surroundings.unread else None
        self._writer = Writer(surroundings.by_name) if has_other_threads() else None
        leaves = (leaf.value for *_, leaf in arguments.leaves() if type(leaf) is Identity)
        values = [*surroundings.reached, *arguments.objects, *leaves]
        self._guards = outside.is_within_reach(surroundings.names, values)
        # Only a profile hook sees calls into C, and only a trace hook sees single lines.
        taken = sys.gettrace() is not None
        self._by_lines = sys.getprofile() is not None or not (self._guards or taken)
        self._hook: Any = self._event if self._guards or self._reader or self._writer else None
        self._running: list[tuple[FrameType | None, Lines | None]] = [(None, None)]
        self._lines: dict[int, tuple[CodeType, Lines]] = {}
        self._names: set[str] = set()
        self._wanted: set[str] = set()
        self._refusal: str | None = None
        self._saw_all = True

    def __enter__(self) -> Self:
        if self._hook is not None:
            self._other: Any = sys.gettrace() if self._by_lines else None
            (sys.settrace if self._by_lines else sys.setprofile)(self._hook)
        return self

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> bool:
        if self._hook is None:
            return False
        self._check_hook()
        if self._saw_all or self._installed() is None:
            (sys.settrace if self._by_lines else sys.setprofile)(self._other)
        self._hook, self._running = None, [(None, None)]
        if self._writer is not None:  # What it has noted would keep traced tensors alive.
            self._writer.stop()
            self._writer.claims.clear()
        if kind is not None and not issubclass(kind, (Exception, Unread)):
            return False
        if self._refusal is not None and not isinstance(error, Untraceable):
            raise Untraceable(self._refusal) from None  # The model's code has swallowed the error.
        if not (self._saw_all or self._wanted or self._refusal):
            self._wanted = set(self._unread)
        return bool(self._wanted)

    def _installed(self) -> Any:
        return sys.gettrace() if self._by_lines else sys.getprofile()

    def _check_hook(self) -> None:
        """`breakpoint()` takes the hook away, and so does an error in it."""
        self._saw_all &= self._hook is None or self._installed() is self._hook

    def require_all_seen(self) -> None:
        """After the context."""
        if self._wanted:
            raise Unread(self._wanted)

    def claims(self, given: Collection[Any]) -> Claims | None:
        """The call's own writes from now on, if there can be others. All to `given` are its own."""
        if self._writer is None:
            return None
        claims = Claims(self._has_missed_some)
        claims.whole.update(map(id, given))
        self._writer.claims.append(claims)
        return claims

    def _has_missed_some(self) -> bool:
        self._check_hook()
        return not (self._saw_all or self._wanted or self._refusal)

    def may_have_used(self, names: Collection[str | None]) -> bool:
        """False only if there are other threads, and no line of the call has one of these names."""
        if self._writer is None or self._has_missed_some() or None in names:
            return True
        return not self._names.isdisjoint(names)

    def _event(self, frame: FrameType, event: str, detail: Any) -> Any:
        """The hook. It runs for each call of a Python function, so the usual way out is short."""
        running = self._running
        if event == "call":
            counts, is_direct = _counts(frame.f_code.co_filename), frame.f_back is running[-1][0]
            if counts != _ALWAYS and not is_direct:
                return None
            self._stop_line()
            if self._guards:
                self._refuse(outside.refusal_of_call(frame))
            if counts == _NEVER:
                frame.f_trace_lines = False
                return self._hook
            code = frame.f_code
            if id(code) not in self._lines:  # Hashing a code object takes long.
                self._lines[id(code)] = code, lines_of(code)
            running.append((frame, self._lines[id(code)][1]))
            self._follow(starts=True)
        elif event == "return":
            if frame is running[-1][0]:
                self._stop_line()
                running.pop()
            if self._writer is not None and frame.f_back is running[-1][0]:
                self._follow(starts=False, returned=detail)
        elif event == "line" and frame is running[-1][0]:
            self._stop_line()
            self._follow(starts=True)
        elif event == "c_call" and self._guards:
            self._refuse(outside.refusal_of_built_in(frame, detail))
        return self._hook

    def _stop_line(self) -> None:
        if self._writer is not None:
            self._writer.stop()

    def _follow(self, starts: bool, returned: Any = None) -> None:
        """The innermost function of the model starts a line, or goes on with it after a call."""
        frame, lines = self._running[-1]
        if frame is None or lines is None:
            return
        line = lines[frame.f_lineno if self._by_lines else None]
        has_read_variables = starts and self._read(frame, line)
        if self._writer is not None and line.mutates:
            variables, (_, around) = frame.f_locals, self._running[-2]
            if ".0" in variables and around is not None:  # A comprehension's iterable.
                line = line._replace(names=line.names | around[None].names)
            self._writer.start(line, [returned, *map(variables.get, line.variables)])
            has_read_variables = starts
        if has_read_variables:
            # Before Python 3.13, what a hook has read is written back, even to a closure's cells.
            frame.f_locals  # noqa: B018

    def _read(self, frame: FrameType, line: Line) -> bool:
        path = frame.f_code.co_filename
        is_users = not is_library_file(path)
        if path == _MODULE and line.lists:  # It takes only its own tables from `__dict__`.
            line = line._replace(lists=False)
        resolves = self._guards and self._by_lines and is_users
        if resolves:
            self._refuse(outside.refusal_of_line(frame, line))
        reflects = line.computes or line.lists or line.sets
        variables = list(frame.f_locals.values()) if reflects else []
        if self._reader is not None and (names := self._reader.wanted(line, is_users, variables)):
            self._wanted = names
            raise Unread(names)
        if self._writer is not None:
            strings = [value for value in variables if type(value) is str]
            self._names.update(line.names, line.strings, strings)
            self._writer.read(line, strings)
        return resolves or reflects

    def _refuse(self, reason: str | None) -> None:
        if reason is not None:
            self._refusal = reason
            raise Untraceable(reason)  # Before the call has its effect.
