"""Modules and functions in LLVM's IR, with loops and branches as Python's `with` blocks."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any

from torch_bridge.native.code.values import INT, POINTER, Memory, Value, constant


class Module:
    """Functions that are compiled together, for vectors of so many floats."""

    def __init__(self, lanes: int) -> None:
        self.lanes = lanes
        self.lines: list[str] = []
        self.foreign: dict[str, str] = {}  # The declarations of what others define, by name.
        self.own: set[str] = set()

    @contextlib.contextmanager
    def function(self, name: str, *types: str, result: str = "void") -> Iterator["Function"]:
        """Define a function. One with a result gives zero."""
        self.own.add(name)
        function = Function(self, types)
        yield function
        function.leave(result)
        head = f"define {result} @{name}({', '.join(map(str, function.arguments))})"
        self.lines += [f"{head} noinline nounwind {{", *function.slots, *function.lines, "}"]

    def text(self) -> str:
        """The IR."""
        declared = [line for name, line in self.foreign.items() if name not in self.own]
        return "\n".join(declared + self.lines)


class Variable:
    """A value that may change in a loop or a branch. LLVM keeps it in a register."""

    def __init__(self, function: "Function", initial: Value) -> None:
        self._slot = function.stack(initial.type, 1)
        self.set(initial)

    def get(self) -> Value:
        """What it is now."""
        return self._slot[0]

    def set(self, value: Any) -> None:
        """Change it."""
        self._slot[0] = value


class Function:
    """The instructions of one function, as they are written."""

    def __init__(self, module: Module, types: tuple[str, ...]) -> None:
        self.module, self.lanes = module, module.lanes
        self.slots: list[str] = []
        self.lines: list[str] = []
        self._numbers = itertools.count()
        self.arguments = [Value(self.emit, kind, self._name()) for kind in types]

    def _name(self) -> str:
        return f"%v{next(self._numbers)}"

    def emit(self, result: str | None, instruction: str) -> Any:
        """Add an instruction, and give its result if it has a type."""
        if result is None:
            return self.lines.append(instruction)
        value = Value(self.emit, result, self._name())
        self.lines.append(f"{value.name} = {instruction}")
        return value

    def number(self, number: Any, of_type: str = INT) -> Value:
        """A Python number as a value. A value stays as it is."""
        return number if isinstance(number, Value) else constant(self.emit, of_type, number)

    def stack(self, kind: str, count: int) -> Memory:
        """An array that lasts as long as the call."""
        name = self._name()
        self.slots.append(f"{name} = alloca [{count} x {kind}], align 64")
        return Memory(Value(self.emit, POINTER, name), kind)

    def variable(self, initial: Any, of_type: str = INT) -> Variable:
        """A variable with a first value."""
        return Variable(self, self.number(initial, of_type))

    def address_of(self, name: str) -> Value:
        """A function of this module or of another, or one of the C library."""
        self.module.foreign[name] = f"declare void @{name}()"
        return Value(self.emit, POINTER, f"@{name}")

    def call(self, callee: Any, *arguments: Any, result: str | None = None) -> Any:
        """Call a function by its name or its address. Arguments are values, memory or integers."""
        callee = self.address_of(callee) if isinstance(callee, str) else callee
        given = (x.address if isinstance(x, Memory) else self.number(x) for x in arguments)
        return self.emit(
            result, f"call {result or 'void'} {callee.name}({', '.join(map(str, given))})"
        )

    def leave(self, result: str = "void") -> None:
        """Return."""
        self.emit(None, "ret void" if result == "void" else f"ret {self.number(0, result)}")

    def _enter(self, label: str) -> None:
        self.lines += [f"br label {label}", f"{label[1:]}:"]

    def _branch(self, condition: Value, otherwise: str) -> None:
        body = self._name()
        self.lines += [f"br {condition}, label {body}, label {otherwise}", f"{body[1:]}:"]

    @contextlib.contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        """A block that runs if the condition holds."""
        end = self._name()
        self._branch(condition, end)
        yield
        self._enter(end)

    @contextlib.contextmanager
    def as_long_as(self, condition: Callable[[], Value]) -> Iterator[None]:
        """A block that is repeated while the condition holds."""
        start, end = self._name(), self._name()
        self._enter(start)
        self._branch(condition(), end)
        yield
        self.lines += [f"br label {start}", f"{end[1:]}:"]

    @contextlib.contextmanager
    def loop(self, start: Any, stop: Any, step: Any = 1) -> Iterator[Value]:
        """A block that is repeated over a rising range."""
        counter = self.variable(start)
        with self.as_long_as(lambda: counter.get() < stop):
            index = counter.get()
            yield index
            counter.set(index + step)
