"""XLA's C interface for custom calls, after `xla/ffi/api/c_api.h` in jaxlib, for 64 bits."""

import mmap
from collections.abc import Sequence
from typing import Any

from torch_bridge.native.code.functions import Function, Module
from torch_bridge.native.code.plans import CALL_SIZE, Call
from torch_bridge.native.code.values import INT, POINTER, Memory, Value

VERSION = 0, 3
# Each is a field's place in its struct, in words.
_EXTENSION, _API, _CONTEXT = 1, 2, 3  # XLA_FFI_CallFrame
_ARGUMENTS, _RESULTS, _ATTRIBUTES = 7, 12, 20  # There too: two sizes, and the attributes' values.
_DESTROY_ERROR, _SCHEDULE, _THREADS = 8, 17, 18  # XLA_FFI_Api
_BUFFER_DATA, _RANK, _SIZES, _ARRAY_DATA = 3, 4, 5, 2
_METADATA, _ITS_VERSION = 3, 3  # XLA_FFI_Metadata_Extension, and XLA_FFI_Metadata
_ASKS_FOR_METADATA = 1
_PAGE, _HUGE_PAGE = 2**12, 2**21


def _words(address: Value) -> Memory:
    return Memory(address, POINTER)


def _ask_for_huge_pages(f: Function, buffer: Memory) -> None:
    """As NumPy does for large arrays. XLA's are new on each run, and small pages fault slowly."""
    size = f.variable(4)
    with f.loop(0, buffer.of(INT)[_RANK]) as axis:
        size.set(size.get() * Memory(buffer[_SIZES], INT)[axis])
    start = buffer.of(INT)[_BUFFER_DATA]
    with f.when(size.get() >= 2 * _HUGE_PAGE):
        f.call("madvise", start & -_PAGE, size.get(), mmap.MADV_HUGEPAGE)


def define_entry(module: Module) -> None:
    """`enter(frame, run, finish)` answers XLA's question for metadata, or calls `run(call)`."""
    with module.function("enter", POINTER, POINTER, POINTER) as f:
        address, run, finish = f.arguments
        frame = _words(address)
        extension, is_question = _words(frame[_EXTENSION]), f.variable(0)
        with (
            f.when(extension.address.differs(0)),
            f.when((extension + 1).of("i32")[0].equals(_ASKS_FOR_METADATA)),
        ):
            version = (_words(extension[_METADATA]) + _ITS_VERSION).of("i32")
            version[0], version[1] = VERSION
            is_question.set(1)
        with f.when(is_question.get().equals(0)):
            call, attributes = Call(f.stack(POINTER, CALL_SIZE)), _words(frame[_ATTRIBUTES])
            head, tail = (_words(attributes[at])[_ARRAY_DATA] for at in range(2))
            call.fill(address, head, tail, finish)
            first = f.number(0)
            for field in (_ARGUMENTS, _RESULTS):
                count, buffers = frame.of(INT)[field], _words(frame[field + 2])
                with f.loop(0, count) as at:
                    call.buffers[first + at] = _words(buffers[at])[_BUFFER_DATA]
                    if field == _RESULTS and hasattr(mmap, "MADV_HUGEPAGE"):
                        _ask_for_huge_pages(f, _words(buffers[at]))
                first += count
            f.call(run, call.memory)


def _struct(f: Function, fields: Sequence[Any]) -> Memory:
    """The arguments of one of XLA's functions, which start with their size and no extension."""
    memory = f.stack(INT, 2 + len(fields))
    for at, field in enumerate([8 * (2 + len(fields)), 0, *fields]):
        memory[at] = field
    return memory


def _ask(f: Function, frame: Value, function: int, *fields: Value) -> Value:
    """Call one of XLA's functions on the frame's context, and give whether it did its work."""
    api = _words(_words(frame)[_API])
    arguments = _struct(f, [_words(frame)[_CONTEXT], *fields])
    error = f.call(api[function], arguments, result=POINTER)
    with f.when(error.differs(0)):
        f.call(api[_DESTROY_ERROR], _struct(f, [error]))
    return error.equals(0)


def schedule(f: Function, frame: Value, task: str) -> Value:
    """Have one of XLA's threads call a function, and give whether one will."""
    return _ask(f, frame, _SCHEDULE, f.address_of(task), f.number(0, POINTER))


def thread_count(f: Function, frame: Value) -> Value:
    """The number of XLA's threads."""
    count = f.stack(INT, 1)
    count[0] = 1
    _ask(f, frame, _THREADS, count.address)
    return count[0]
