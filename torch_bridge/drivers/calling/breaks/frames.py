"""Notices the Python functions before which pending tensors have to become plain.

No mode sees them coming, so this takes one of the interpreter's two hooks, for this thread alone.
"""

import contextlib
import enum
import functools
import os
import sys
import threading
from collections.abc import Callable, Iterator
from types import BuiltinFunctionType, FrameType
from typing import Any

import torch

from torch_bridge.compat import torch_private

# In newer releases it has no frame, and only the profiler's hook hears of it.
_APPLY_IS_BUILT_IN = isinstance(torch.autograd.Function.apply, BuiltinFunctionType)


class Kind(enum.Enum):
    """Why a function matters."""

    WRAPS = "it links or wraps tensors in C++, or traces by itself, so it runs without the mode"
    WAITS = "another thread, or a setting that is about to change, would reach the waiting steps"
    SEEDS = "it reads or sets the state of torch's generator"
    MISSED = "it is the forward of an autograd.Function that C++ has linked already"


def _of_torch(path: str) -> str:
    return os.path.join(os.path.dirname(torch.__file__), *path.split("/"))


# By the start of a file's path, its functions. None stands for all of them.
_FUNCTIONS: dict[str, dict[str | None, Kind]] = {
    _of_torch("autograd/function.py"): {"apply": Kind.WRAPS},
    _of_torch("utils/checkpoint.py"): {"checkpoint": Kind.WRAPS},
    _of_torch("nn/parameter.py"): {"__new__": Kind.WRAPS},
    _of_torch("_dynamo/eval_frame.py"): {"compile_wrapper": Kind.WRAPS},
    **{
        _of_torch(path): {None: Kind.WRAPS}
        for path in (
            "_functorch/apis.py", "_functorch/vmap.py", "_functorch/eager_transforms.py",
            "_higher_order_ops/", "nn/attention/flex_attention.py",
        )
    },
    os.path.join(os.path.dirname(os.path.dirname(__file__)), "calls.py"): {"make_call": Kind.WRAPS},
    _of_torch("__init__.py"): dict.fromkeys(
        ("set_default_dtype", "set_float32_matmul_precision"), Kind.WAITS
    ),
    _of_torch("backends/"): dict.fromkeys(("__set__", "__setattr__", "set_flags"), Kind.WAITS),
    threading.__file__: dict.fromkeys(("wait", "join"), Kind.WAITS),
    **{
        _of_torch(path): dict.fromkeys(
            ("seed", "manual_seed", "get_rng_state", "set_rng_state"), Kind.SEEDS
        )
        for path in ("random.py", "cuda/random.py")
    },
}  # fmt: skip


@functools.lru_cache(maxsize=4096)
def _functions_of(file: str) -> dict[str | None, Kind] | None:
    return next((names for start, names in _FUNCTIONS.items() if file.startswith(start)), None)


def is_available() -> bool:
    """Whether a debugger and a profiler have left a hook free."""
    return sys.gettrace() is None or sys.getprofile() is None


def _is_apply(built_in: Any) -> bool:
    return isinstance(getattr(built_in, "__self__", None), type(torch.autograd.Function))


class Frames:
    """Runs each such function inside the context that `around(kind)` gives."""

    def __init__(self, around: Callable[[Kind], contextlib.AbstractContextManager[Any]]) -> None:
        traces = sys.getprofile() is not None if _APPLY_IS_BUILT_IN else sys.gettrace() is None
        self._get: Any = sys.gettrace if traces else sys.getprofile
        self._set: Any = sys.settrace if traces else sys.setprofile
        self._may_miss = _APPLY_IS_BUILT_IN and not torch_private.is_in_function()
        self._around: Any = around
        self._hook: Any = self._event
        self._inside: FrameType | None = None
        self._ends: tuple[str, ...] = ()  # The events of that frame that end the context.
        self._context = contextlib.ExitStack()

    @property
    def is_watching(self) -> bool:
        """`breakpoint()` takes the hook away, and so does an error in it."""
        return self._hook is not None and self._get() is self._hook

    def __enter__(self) -> None:
        self._set(self._hook)

    def __exit__(self, *_: Any) -> None:
        if self.is_watching:
            self._set(None)
        self._context.close()
        self._inside = self._around = self._hook = None  # They would keep the call's tensors.

    @contextlib.contextmanager
    def away(self) -> Iterator[None]:
        """For our own work."""
        was_watching = self.is_watching
        try:
            if was_watching:
                self._set(None)
            yield
        finally:
            if was_watching:
                self._set(self._hook)

    def _event(self, frame: FrameType, event: str, built_in: Any) -> Any:
        if self._inside is not None:
            if frame is self._inside and event in self._ends:
                self._inside = None
                self._context.close()
        elif event == "call":
            names = _functions_of(frame.f_code.co_filename)
            if names and (kind := names.get(frame.f_code.co_name) or names.get(None)):
                self._enter(kind, frame, "return")
            elif self._may_miss and torch_private.is_in_function():
                self._enter(Kind.MISSED, frame, "return")
        elif event == "c_call" and built_in.__name__ == "apply" and _is_apply(built_in):
            self._enter(Kind.WRAPS, frame, "c_return", "c_exception")
        return self._hook if frame is self._inside else None

    def _enter(self, kind: Kind, frame: FrameType, *ends: str) -> None:
        self._context.enter_context(self._around(kind))
        self._inside, self._ends, frame.f_trace_lines = frame, ends, False
