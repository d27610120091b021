"""Notices the user's code dealing with the world outside: clocks, files, queues, random bytes."""

import contextlib
import sys
from collections.abc import Iterator, Set
from types import FrameType
from typing import Any

from torch_bridge.errors import Untraceable
from torch_bridge.signature.code import is_library_file

_CLOCKS = ("time", "perf_counter", "monotonic", "process_time")
_STREAMS = ("StringIO", "BytesIO", "TextIOWrapper", "BufferedWriter")
_BUILT_IN = {
    *_CLOCKS, *(f"{clock}_ns" for clock in _CLOCKS), *(f"{stream}.write" for stream in _STREAMS),
    "datetime.now", "open", "urandom",
}  # fmt: skip
_IN_PYTHON = {"Queue.put", "Queue.put_nowait", "Queue.get", "Queue.get_nowait", "uuid4"}
_NAMES = {name.rpartition(".")[2] for name in _BUILT_IN | _IN_PYTHON} - {"get"} | {"queue"}


@contextlib.contextmanager
def contact_refused(names: Set[str]) -> Iterator[None]:
    """Watching slows the code, so that is done only if the `names` in it suggest a need."""
    if names.isdisjoint(_NAMES) or sys.getprofile() is not None:
        yield
        return
    refusals: list[str] = []

    def note(caller: Any, name: str) -> None:
        if not is_library_file(caller.f_code.co_filename):
            refusals.append(
                f"the code at {caller.f_code.co_filename}:{caller.f_lineno} calls {name}, which a "
                "program cannot repeat. Do that outside the model"
            )
            raise Untraceable(refusals[0])  # Before the call has its effect.

    def watch(frame: FrameType, event: str, function: Any) -> None:
        if event == "c_call" and function.__qualname__ in _BUILT_IN:
            note(frame, function.__qualname__)
        elif event == "call" and frame.f_code.co_qualname in _IN_PYTHON:
            note(frame.f_back, frame.f_code.co_qualname)

    sys.setprofile(watch)
    try:
        yield
    finally:
        sys.setprofile(None)
    if refusals:  # The model's code has swallowed the error.
        raise Untraceable(refusals[0])
