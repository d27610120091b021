"""Reads a compiler's own account of a program: its memory, its estimates of time, its refusal."""

import collections
import dataclasses
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax

from torch_bridge.planning.chips import Chip

_BLOCK = re.compile(r"^(ENTRY )?%(\S+) [^\n]*\{\n(.*?)^\}$", re.MULTILINE | re.DOTALL)
_OPERATOR = re.compile(r" = .*?[)\]}] ([a-z][\w-]*)\(")
_EXCHANGE = re.compile(r"all-(gather|reduce|to-all)|reduce-scatter|collective-permute")
_KERNEL = re.compile(r'custom_call_target="[^"]*(tpu_custom_call|triton|mosaic|__cu|cu[a-z]+_)')
_SIZE = r"([\d.]+[KMGTP]?)"
# The ways in which the TPU's compiler says that memory is short, and whether the size that it gives
# is the whole program's. Otherwise it is of temporaries.
_REFUSALS = {
    rf"memory space hbm\. Used {_SIZE}": True,
    rf"TensorCore Hbm usage: {_SIZE}": True,
    rf"HLO temporaries \({_SIZE}\) exceeds available HBM": False,
    rf"Allocation \(size={_SIZE}\) would exceed memory.*space=hbm": False,
}


class Estimate(NamedTuple):
    """The sum of a compiler's estimates, and how many of which things it has none for."""

    seconds: float | None
    left_out: collections.Counter[str]


@dataclasses.dataclass(frozen=True)
class Account:
    """Bytes on one chip. After a refusal, `scratch` is a lower bound, and all else is unknown."""

    scratch: int
    arguments: int = 0
    results: int = 0  # Without those that take an argument's place.
    estimate: Estimate = Estimate(None, collections.Counter())  # noqa: RUF009
    refusal: str | None = None
    host_scratch: int = 0


def account_of(
    lowered: jax.stages.Lowered, chip: Chip, options: Mapping[str, Any], state: int = 0
) -> Account:
    """Compile a program, whose weights and optimizer take `state` bytes, with XLA's `options`."""
    try:
        compiled = lowered.compile({**options, **chip.estimating})
    except Exception as error:
        if refused := read_refusal(str(error), state):
            return refused
        if not chip.estimating:
            raise
        # The cost model does not know every operator.
        return account_of(lowered, dataclasses.replace(chip, estimating={}), options, state)
    memory: Any = compiled.memory_analysis()
    return Account(
        memory.temp_size_in_bytes,
        memory.argument_size_in_bytes,
        memory.output_size_in_bytes - memory.alias_size_in_bytes,
        read_estimate(compiled.as_text() or "", chip.hertz),
        host_scratch=memory.host_temp_size_in_bytes,
    )


def read_refusal(message: str, state: int) -> Account | None:
    """What a compiler's error says, if it is that the chip's main memory is too small."""
    for pattern, is_whole in _REFUSALS.items():
        if found := re.search(pattern, message, re.DOTALL):
            size = _bytes(found[1])
            if is_whole:  # It may list the arguments, and may not have counted them.
                listed = re.search(rf"^\s*arguments\s+{_SIZE}", message, re.MULTILINE)
                size -= _bytes(listed[1]) if listed else state
            return Account(max(size, 0), refusal=message.partition("\n\n")[0][:300].strip())
    return None


def _bytes(text: str) -> int:
    return int(float(text.rstrip("KMGTP")) * 1024 ** ("KMGTP".find(text[-1]) + 1))


def read_estimate(text: str, hertz: float) -> Estimate:
    """From a compiled program's text. A loop counts for each round, and a branch at its longest."""
    found = _BLOCK.findall(text)
    blocks = {name: body for _, name, body in found}
    left_out: collections.Counter[str] = collections.Counter()

    def seconds(block: str) -> float:
        total = 0.0
        for line in blocks[block].splitlines():
            operator = match[1] if (match := _OPERATOR.search(line)) else ""
            if operator == "while":
                rounds = _rounds(line, blocks)
                left_out["loops, after their first round"] += rounds is None
                total += (1 if rounds is None else rounds) * seconds(*_named("body", line))
            elif operator in ("call", "conditional", "async-start"):
                inner = _named(r"to_apply|calls|\w+_computations?", line)
                total += max(map(seconds, inner), default=0)
            elif '"name":"sol"' in line and _is_unpriced_product(line, blocks):
                left_out["products in float16 or in mixed types"] += 1
            elif (own := _own_seconds(line, hertz)) is not None:
                total += own
            elif _KERNEL.search(line) and operator == "custom-call":
                left_out["kernels"] += 1
            elif _EXCHANGE.fullmatch(operator.removesuffix("-start")):
                left_out["exchanges between chips"] += 1
        return total

    total = sum(seconds(name) for entry, name, _ in found if entry)
    return Estimate(total or None, +left_out)


def _named(key: str, line: str) -> list[str]:
    """The blocks that an instruction names under a key."""
    values = re.findall(rf"\b(?:{key})=(%[\w.-]+|\{{[^}}]*\}})", line)
    return re.findall(r"%([\w.-]+)", " ".join(values))


def _rounds(line: str, blocks: Mapping[str, str]) -> int | None:
    if known := re.search(r'"known_trip_count":\{"n":"(\d+)"', line):
        return int(known[1])
    condition = blocks[_named("condition", line)[0]]
    bounds = re.findall(r"[su]\d+\[\]\S* constant\((\d+)\)", condition)
    return int(bounds[0]) if len(bounds) == 1 and "direction=LT" in condition else None


def _is_unpriced_product(line: str, blocks: Mapping[str, str]) -> bool:
    """A GPU's table has bfloat16 and float32 only. Others come out many times too dear."""
    body = "".join(blocks.get(name, "") for name in _named("calls", line))
    if not (dot := re.search(r" dot\((%[\w.-]+)", body)):
        return False
    # It goes by what the whole fusion gives, so a sum in float32 that is rounded inside is known.
    types = re.findall(rf"{re.escape(dot[1])} = (\w+)", body) + re.findall(r" = (\w+)", line)[:1]
    return set(types) not in ({"bf16"}, {"f32"})


def _own_seconds(line: str, hertz: float) -> float | None:
    if cycles := re.search(r'"estimated_cycles":"(\d+)"', line):
        return int(cycles[1]) / hertz
    if _KERNEL.search(line):
        return None
    # A GPU has several cost models, each far too high for some operators: most assume untuned
    # tiles. For a tiled reduction, the one named "sol" has only a filler.
    costs = re.findall(r'"exec_time_us":([\d.e+-]+)[^{}]*"name":"([^"]*)"', line)
    unusable = "sol" if '"kind":"__triton"' in line else None
    return min((float(time) / 1e6 for time, model in costs if model != unusable), default=None)
