"""Shares a kernel's tasks out among XLA's threads.

Waking a thread takes as long as a small product, so a helper lingers for the next kernel before it
goes back to XLA. There is one board, with one job at a time. A thread that finds it taken works on
that job meanwhile. Nobody waits for a helper that has not started.

Each thread begins with a share of its own, and then takes from the others'. So from one kernel to
the next, it mostly works on the rows that are in its cache.
"""

import operator
from typing import Any, NamedTuple

from torch_bridge.native.code import frames
from torch_bridge.native.code.functions import Function, Module
from torch_bridge.native.code.plans import Call
from torch_bridge.native.code.values import INT, POINTER, Memory, Value

_LINGER = 300_000  # Cycles: about a tenth of a millisecond.
_SPINS = 64  # After so many, a waiting thread lets others have its core.
_LINE = 16  # Words, between fields that different threads write.
_MOST_SHARES = 64


class _Board(NamedTuple):
    taken: Memory  # Whether a thread owns the board.
    job: Memory  # Its number, or 0 if none is open. Then what `share` was given, with shares.
    inside: Memory  # The threads, other than the owner, that may be in a task.
    tickets: Memory  # The threads that have joined the job.
    helpers: Memory  # The helpers that linger, or are on their way.
    jobs: Memory  # How many there have been.
    begun: Memory  # For each share, a line with the number of its tasks that somebody has taken.


def _board(f: Function) -> _Board:
    start = Memory(Value(f.emit, POINTER, "@board"), INT)
    return _Board(*(start + _LINE * at for at in range(len(_Board._fields))))


def _counter(f: Function) -> Memory:
    counter = f.stack(INT, 1)
    counter[0] = 0
    return counter


def _define_work(module: Module) -> None:
    with module.function("work", INT) as f:  # Takes tasks until none is left.
        board = _board(f)
        function, call = board.job.of(POINTER)[1], board.job.of(POINTER)[2]
        tasks, shares, backwards = board.job[3], board.job[4], board.job[5].differs(0)
        with f.loop(0, shares) as turn:
            share = (f.arguments[0] + turn) % shares
            first, end = tasks * share // shares, tasks * (share + 1) // shares
            begun = board.begun + share * _LINE
            task = f.variable(first + begun.atomic("add", 1))
            with f.as_long_as(lambda: task.get() < end):
                f.call(function, call, backwards.choose(first + end - 1 - task.get(), task.get()))
                task.set(first + begun.atomic("add", 1))

    # Works on the open job, unless that is the last one that this thread joined.
    with module.function("join", POINTER) as f:
        board, last = _board(f), Memory(f.arguments[0], INT)
        job = board.job.watch()
        with f.when(job.differs(0) & job.differs(last[0])):
            board.inside.atomic("add", 1)  # From here, the owner leaves an open job as it is.
            with f.when(board.job.watch().equals(job)):
                f.call("work", board.tickets.atomic("add", 1))
            board.inside.atomic("sub", 1)
            last[0] = job

    with module.function("rest", POINTER) as f:  # One turn of a wait, of which it has a count.
        turns = Memory(f.arguments[0], INT)
        turns[0] += 1
        f.emit(None, "call void @llvm.x86.sse2.pause()")
        with f.when((turns[0] % _SPINS).equals(0)):
            f.call("sched_yield")


def _define_helper(module: Module) -> None:
    with module.function("linger", POINTER) as f:

        def now() -> Any:
            return f.emit(INT, "call i64 @llvm.readcyclecounter()")

        turns, last, since = _counter(f), _counter(f), f.variable(now())
        with f.as_long_as(lambda: (now() - since.get()).is_index_of(_LINGER)):
            before = last[0]
            f.call("join", last)
            with f.when(last[0].differs(before)):
                since.set(now())
            f.call("rest", turns)
        _board(f).helpers.atomic("sub", 1)
        f.call("join", last)  # An owner may just have counted on this helper.


def _call_helpers(f: Function, board: _Board, wanted: Value, frame: Value) -> None:
    with f.when(board.helpers.watch() < wanted):
        most = wanted.at_most(frames.thread_count(f, frame))
        with f.loop(board.helpers.watch(), most):
            board.helpers.atomic("add", 1)
            with f.when(frames.schedule(f, frame, "linger").equals(0)):
                board.helpers.atomic("sub", 1)


def define(module: Module) -> None:
    """`share(function, call, tasks, threads, backwards)` runs each `function(call, task)`."""
    words = _LINE * (len(_Board._fields) + _MOST_SHARES)
    module.lines.append(f"@board = global [{words} x i64] zeroinitializer, align 128")
    _define_work(module)
    _define_helper(module)
    with module.function("share", POINTER, POINTER, INT, INT, INT) as f:
        function, call, tasks, threads, backwards = f.arguments
        wanted = tasks.at_most(threads)
        with f.when(wanted <= 1), f.loop(0, tasks) as task:
            f.call(function, call, task)
        with f.when(wanted > 1):
            board, turns, last = _board(f), _counter(f), _counter(f)
            with f.as_long_as(lambda: board.taken.atomic("xchg", 1).differs(0)):
                f.call("join", last)
                f.call("rest", turns)
            shares = wanted.at_most(_MOST_SHARES)
            with f.loop(0, shares) as share:
                board.begun[share * _LINE] = 0
            board.tickets[0], board.jobs[0] = 1, board.jobs[0] + 1
            for at, field in enumerate((function, call, tasks, shares, backwards), 1):
                board.job[at] = field
            board.job.atomic("xchg", board.jobs[0])
            _call_helpers(f, board, wanted - 1, Call.at(call).frame)
            f.call("work", 0)
            board.job.atomic("xchg", 0)
            with f.as_long_as(lambda: board.inside.watch().differs(0)):
                f.call("rest", turns)
            board.taken.atomic("xchg", 0)


def define_head(
    module: Module, name: str, kind: Any, alternates: bool = False, **counts: str
) -> None:
    """`name(call)` shares out each function in turn. `counts` has the plan's field of its tasks.

    If it `alternates`, threads go through their shares backwards in every other call.
    """
    with module.function(name, POINTER) as f:
        call, backwards = f.arguments[0], f.number(0)
        plan = Call.at(call).head(kind)
        if alternates:
            module.lines.append(f"@{name}_calls = global i64 0")
            backwards = Memory(Value(f.emit, POINTER, f"@{name}_calls"), INT).atomic("add", 1) & 1
        for task, field in counts.items():
            tasks = operator.attrgetter(field)(plan)
            f.call("share", f.address_of(task), call, tasks, plan.threads, backwards)
