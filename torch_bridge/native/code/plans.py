"""What a kernel is told of one call: a record of sizes, sent as an array of int64.

A field is an integer, a table of them, or another record. For the last two the record has their
place in the array. There a table's number of rows comes first.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from torch_bridge.native.code.functions import Function
from torch_bridge.native.code.values import INT, POINTER, Memory, Value

Axes = Sequence[tuple[int, int]]  # Sizes and strides, the outermost first.
Table = Any  # Rows of integers.
MOST_BUFFERS = 40
CALL_SIZE = 4 + MOST_BUFFERS


def _is_record(value_or_type: Any) -> bool:
    return hasattr(value_or_type, "_fields")


def encoded(record: Sequence[Any]) -> np.ndarray:
    """The array for a record."""
    fields, end = [], len(record)
    tables: list[Any] = []
    for field in record:
        if isinstance(field, (int, np.integer)):
            fields.append(field)
        else:
            fields.append(end)
            tables += [encoded(field)] if _is_record(field) else [[len(field)], np.ravel(field)]
            end = len(record) + sum(map(len, tables))
    return np.concatenate([np.asarray(part, np.int64) for part in (fields, *tables)])


def read(plan: Memory, count: int, tables: Sequence[int]) -> list[Any]:
    """A record's fields in a kernel: values, and for the tables their memory."""
    return [plan + plan[at] if at in tables else plan[at] for at in range(count)]


def decoded(plan: Memory, kind: Any) -> Any:
    """A record of a `NamedTuple` class in a kernel, with the fields that `read` gives."""
    types = list(kind.__annotations__.values())
    tables = [at for at, of_field in enumerate(types) if of_field not in (int, bool)]
    fields = zip(read(plan, len(types), tables), types)
    return kind(*(decoded(x, of_field) if _is_record(of_field) else x for x, of_field in fields))


def locate(f: Function, index: Value, axes: Memory) -> Value:
    """The offset of the element that has this number, counted along one or more `Axes`."""
    offset, rest, count = f.variable(0), f.variable(index), axes[0]
    with f.loop(1, count) as back:
        axis = axes + ((count - back) * 2 + 1)
        outer = rest.get() // axis[0]
        offset.set(offset.get() + (rest.get() - outer * axis[0]) * axis[1])
        rest.set(outer)
    return offset.get() + rest.get() * axes[2]


class Call(NamedTuple):
    """What the threads share of a call, as an array of addresses."""

    memory: Memory

    @classmethod
    def at(cls, address: Value) -> "Call":
        """The call that a function was handed."""
        return cls(Memory(address, POINTER))

    def fill(self, frame: Value, head: Value, tail: Value, finish: Value) -> None:
        """Set all but the buffers."""
        for at, address in enumerate((frame, head, tail, finish)):
            self.memory[at] = address

    @property
    def frame(self) -> Value:
        """XLA's own description."""
        return self.memory[0]

    @property
    def plan(self) -> Memory:
        """That of the part that computes blocks, as it was sent."""
        return Memory(self.memory[1], INT)

    def head(self, kind: Any) -> Any:
        """The same as a record."""
        return decoded(self.plan, kind)

    @property
    def tail(self) -> Memory:
        """The plan of the part that finishes them."""
        return Memory(self.memory[2], INT)

    @property
    def finish(self) -> Value:
        """That part's function."""
        return self.memory[3]

    @property
    def buffers(self) -> Memory:
        """The head's operands, the tail's, the results, and then the head's scratch."""
        return self.memory + 4

    def buffer(self, number: Any, kind: str) -> Memory:
        """One of those."""
        return Memory(self.buffers[number], kind)
