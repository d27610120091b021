"""Shares a kernel's tasks out among XLA's threads.

Waking a thread takes as long as a small product, so a helper lingers for the next kernel before it
goes back to XLA. There is one board, with one job at a time. A thread that finds it taken works on
that job meanwhile. Nobody waits for a helper that has not started.
"""

from typing import NamedTuple

from torch_bridge.native.code import frames
from torch_bridge.native.code.functions import Function, Module
from torch_bridge.native.code.plans import Call
from torch_bridge.native.code.values import INT, POINTER, Memory, Value

_LINGER = 300_000  # Cycles: about a tenth of a millisecond.
_SPINS = 64  # After so many, a waiting thread lets others have its core.
_LINE = 16  # Words, between fields that different threads write.


class _Board(NamedTuple):
    taken: Memory  # Whether a thread owns the board.
    waiting: Memory  # The tasks that nobody has begun. Below 1, the job is closed.
    inside: Memory  # The threads, other than the owner, that may be in a task.
    helpers: Memory  # The helpers that linger, or are on their way.
    job: Memory  # Its function, its call, and its number of tasks.


def _board(f: Function) -> _Board:
    start = Memory(Value(f.emit, POINTER, "@board"), INT)
    return _Board(*(start + _LINE * at for at in range(len(_Board._fields))))


def _now(f: Function) -> Value:
    return f.emit(INT, "call i64 @llvm.readcyclecounter()")


def _define_work(module: Module) -> None:
    with module.function("work") as f:  # Takes tasks until none is left.
        board = _board(f)
        left = f.variable(board.waiting.atomic("sub", 1))
        with f.as_long_as(lambda: left.get() > 0):
            function, call = board.job.of(POINTER)[0], board.job.of(POINTER)[1]
            f.call(function, call, board.job[2] - left.get())
            left.set(board.waiting.atomic("sub", 1))

    with module.function("join") as f:  # The job stays on the board while a thread is inside.
        board = _board(f)
        board.inside.atomic("add", 1)
        f.call("work")
        board.inside.atomic("sub", 1)

    with module.function("rest", POINTER) as f:  # One turn of a wait, of which it has a count.
        turns = Memory(f.arguments[0], INT)
        turns[0] += 1
        f.emit(None, "call void @llvm.x86.sse2.pause()")
        with f.when((turns[0] % _SPINS).equals(0)):
            f.call("sched_yield")


def _turns(f: Function) -> Memory:
    turns = f.stack(INT, 1)
    turns[0] = 0
    return turns


def _define_helper(module: Module) -> None:
    with module.function("linger", POINTER) as f:
        board, turns, since = _board(f), _turns(f), f.variable(_now(f))
        with f.as_long_as(lambda: (_now(f) - since.get()).is_index_of(_LINGER)):
            with f.when(board.waiting.watch() > 0):
                f.call("join")
                since.set(_now(f))
            f.call("rest", turns)
        board.helpers.atomic("sub", 1)
        with f.when(board.waiting.watch() > 0):  # Its owner may have counted on this helper.
            f.call("join")


def define(module: Module) -> None:
    """`share(function, call, tasks, threads)` runs `function(call, task)` for each task."""
    module.lines.append(f"@board = global [{8 * _LINE} x i64] zeroinitializer, align 128")
    _define_work(module)
    _define_helper(module)
    with module.function("share", POINTER, POINTER, INT, INT) as f:
        function, call, tasks, threads = f.arguments
        wanted = tasks.at_most(threads) - 1
        with f.when(wanted < 1), f.loop(0, tasks) as task:
            f.call(function, call, task)
        with f.when(wanted >= 1):
            board, turns, frame = _board(f), _turns(f), Call.at(call).frame
            with f.as_long_as(lambda: board.taken.atomic("xchg", 1).differs(0)):
                with f.when(board.waiting.watch() > 0):
                    f.call("join")
                f.call("rest", turns)
            board.job[0], board.job[1], board.job[2] = function, call, tasks
            f.emit(None, f"store atomic {tasks}, {board.waiting.address} seq_cst, align 8")
            with f.when(board.helpers.watch() < wanted):
                most = wanted.at_most(frames.thread_count(f, frame))
                with f.loop(board.helpers.watch(), most):
                    board.helpers.atomic("add", 1)
                    with f.when(frames.schedule(f, frame, "linger").equals(0)):
                        board.helpers.atomic("sub", 1)
            f.call("work")
            with f.as_long_as(lambda: board.inside.watch().differs(0)):
                f.call("rest", turns)
            board.taken.atomic("xchg", 0)
