"""Values in LLVM's IR, with Python's operators. Each use of one writes an instruction."""

import dataclasses
import struct
from collections.abc import Callable, Sequence
from typing import Any

INT, FLOAT, BIT, BYTE, POINTER = "i64", "float", "i1", "i8", "ptr"
Emit = Callable[[str | None, str], Any]  # From a result's type and an instruction, to the result.


def vector_of(kind: str, lanes: int) -> str:
    """The type of a vector, or with no lanes that of a scalar."""
    return f"<{lanes} x {kind}>" if lanes else kind


def _arithmetic(of_ints: str, of_floats: str = "", swapped: bool = False) -> Any:
    def method(self: "Value", other: Any) -> "Value":
        left, right = (self.like(other), self) if swapped else (self, self.like(other))
        name = of_floats if self.kind == FLOAT else of_ints
        return self.emit(self.type, f"{name} {left}, {right.name}")

    return method


def _comparison(of_ints: str, of_floats: str) -> Any:
    def method(self: "Value", other: Any) -> "Value":
        name = f"fcmp {of_floats}" if self.kind == FLOAT else f"icmp {of_ints}"
        return self.emit(vector_of(BIT, self.lanes), f"{name} {self}, {self.like(other).name}")

    return method


@dataclasses.dataclass(eq=False)
class Value:
    """A scalar or a vector. Division of integers is for those that are not negative."""

    emit: Emit
    type: str
    name: str

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    @property
    def lanes(self) -> int:
        """The length of a vector, and 0 for a scalar."""
        return int(self.type[1:].split()[0]) if self.type[0] == "<" else 0

    @property
    def kind(self) -> str:
        """The type of an element."""
        return self.type.rstrip(">").split()[-1]

    def like(self, number: Any) -> "Value":
        """A Python number in this type. A `Value` stays as it is."""
        return number if isinstance(number, Value) else constant(self.emit, self.type, number)

    __add__ = __radd__ = _arithmetic("add", "fadd")
    __mul__ = __rmul__ = _arithmetic("mul", "fmul")
    __sub__, __rsub__ = _arithmetic("sub", "fsub"), _arithmetic("sub", "fsub", True)
    __truediv__, __rtruediv__ = _arithmetic("", "fdiv"), _arithmetic("", "fdiv", True)
    __floordiv__, __mod__ = _arithmetic("udiv"), _arithmetic("urem")
    __and__, __or__, __xor__ = _arithmetic("and"), _arithmetic("or"), _arithmetic("xor")
    __lshift__, __rshift__ = _arithmetic("shl"), _arithmetic("ashr")
    __lt__, __le__ = _comparison("slt", "olt"), _comparison("sle", "ole")
    __gt__, __ge__ = _comparison("sgt", "ogt"), _comparison("sge", "oge")
    equals, differs = _comparison("eq", "oeq"), _comparison("ne", "une")
    is_index_of = _comparison("ult", "")  # Whether 0 <= self < other.

    def __neg__(self) -> "Value":
        return self.emit(self.type, f"fneg {self}")

    def to(self, conversion: str, kind: str) -> "Value":
        """The value with elements of another type, by one of LLVM's conversions."""
        wanted = vector_of(kind, self.lanes)
        return self.emit(wanted, f"{conversion} {self} to {wanted}")

    def intrinsic(self, name: str, *others: Any) -> "Value":
        """One of LLVM's functions whose arguments and result all have this type."""
        arguments = ", ".join(str(self.like(x)) for x in (self, *others))
        return self.emit(self.type, f"call {self.type} @llvm.{name}({arguments})")

    def choose(self, yes: Any, no: Any) -> "Value":
        """`yes` where this holds, and else `no`. One of them may be a number."""
        sample = yes if isinstance(yes, Value) else no
        return self.emit(sample.type, f"select {self}, {sample.like(yes)}, {sample.like(no)}")

    def at_most(self, limit: Any) -> "Value":
        """The smaller of the two. A NaN in this value stays."""
        return (self > limit).choose(limit, self)

    def at_least(self, limit: Any) -> "Value":
        """The larger of the two. A NaN in this value stays."""
        return (self < limit).choose(limit, self)

    def shuffle(self, order: Sequence[int], other: "Value | None" = None) -> "Value":
        """These lanes of this vector and, numbered after its own, of another."""
        picks = f"<{len(order)} x i32> <{', '.join(f'i32 {lane}' for lane in order)}>"
        result = vector_of(self.kind, len(order))
        return self.emit(result, f"shufflevector {self}, {other or self}, {picks}")

    def first(self) -> "Value":
        """The first lane."""
        return self.emit(self.kind, f"extractelement {self}, i32 0")

    def splat(self, lanes: int) -> "Value":
        """A vector with this scalar in every lane."""
        return gathered([self]).shuffle([0] * lanes)


def constant(emit: Emit, of_type: str, number: Any) -> Value:
    """A number as a scalar, or in every lane of a vector."""
    value = Value(emit, of_type, "null")
    if value.kind == FLOAT:
        rounded = struct.unpack("f", struct.pack("f", number))[0]
        value.name = f"0x{struct.pack('>d', rounded).hex()}"
    elif value.kind != POINTER:
        value.name = str(int(number))
    if value.lanes:
        value.name = f"splat ({value.kind} {value.name})"
    return value


def gathered(scalars: Sequence[Value]) -> Value:
    """A vector of these."""
    result = Value(scalars[0].emit, vector_of(scalars[0].type, len(scalars)), "poison")
    for lane, scalar in enumerate(scalars):
        result = result.emit(result.type, f"insertelement {result}, {scalar}, i32 {lane}")
    return result


def lanes_below(count: Value, lanes: int) -> Value:
    """The mask of a vector's first `count` lanes. The count may be negative, or too large."""
    numbers = f"<{', '.join(f'i32 {lane}' for lane in range(lanes))}>"
    limit = count.at_most(lanes).to("trunc", "i32").splat(lanes)
    return Value(count.emit, vector_of("i32", lanes), numbers) < limit


@dataclasses.dataclass(eq=False)
class Memory:
    """The address of an array of one type."""

    address: Value
    kind: str

    def __add__(self, count: Any) -> "Memory":
        index = count if isinstance(count, Value) else f"{INT} {count}"
        moved = self.address.emit(POINTER, f"getelementptr {self.kind}, {self.address}, {index}")
        return Memory(moved, self.kind)

    def __getitem__(self, index: Any) -> Value:
        return self.address.emit(self.kind, f"load {self.kind}, {(self + index).address}")

    def __setitem__(self, index: Any, value: Any) -> None:
        emit = self.address.emit
        value = value if isinstance(value, Value) else constant(emit, self.kind, value)
        emit(None, f"store {value}, {(self + index).address}")

    def of(self, kind: str) -> "Memory":
        """The same address, as that of another type."""
        return Memory(self.address, kind)

    def load(self, lanes: int, mask: Value | None = None) -> Value:
        """A vector. The lanes outside the mask are not read, and are zeros."""
        result = vector_of(self.kind, lanes)
        if mask is None:
            return self.address.emit(result, f"load {result}, {self.address}, align 1")
        arguments = f"{self.address}, i32 1, {mask}, {result} zeroinitializer"
        name = f"llvm.masked.load.{self._mangled(lanes)}"
        return self.address.emit(result, f"call {result} @{name}({arguments})")

    def store(self, vector: Value, mask: Value | None = None) -> None:
        """Write a vector, or its lanes inside the mask."""
        if mask is None:
            self.address.emit(None, f"store {vector}, {self.address}, align 1")
        else:
            name = f"llvm.masked.store.{self._mangled(vector.lanes)}"
            self.address.emit(None, f"call void @{name}({vector}, {self.address}, i32 1, {mask})")

    def _mangled(self, lanes: int) -> str:
        return f"v{lanes}{'f32' if self.kind == FLOAT else self.kind}.p0"

    def prefetch(self) -> None:
        """Start to fetch this line into the second cache. Any address will do."""
        self.address.emit(None, f"call void @llvm.prefetch.p0({self.address}, i32 0, i32 2, i32 1)")

    def atomic(self, operation: str, operand: Any) -> Value:
        """Change an integer in one step that all threads see in order, and give what it was."""
        operand = operand if isinstance(operand, Value) else f"{self.kind} {operand}"
        return self.address.emit(
            self.kind, f"atomicrmw {operation} {self.address}, {operand} seq_cst"
        )

    def watch(self) -> Value:
        """Read an integer that other threads change."""
        instruction = f"load atomic {self.kind}, {self.address} seq_cst, align 8"
        return self.address.emit(self.kind, instruction)
