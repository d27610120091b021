"""Says whether a program's results differ from eager's, and shrinks a program whose results do."""

import math
import re

import torch
from fuzz.drivers import bridged
from fuzz.generate import is_valid
from fuzz.program import NAME, eager
from torch.utils._python_dispatch import TorchDispatchMode

# Of a tensor's typical magnitude: room for another order of operations.
TOLERANCE = {torch.float32: 1e-4, torch.float64: 1e-10, torch.bfloat16: 2**-7, torch.int64: 0}
# Of its largest magnitude. Eager's gradient of a saturated attention moves by 4e-4 of that.
MOST_NOISE = TOLERANCE | {torch.float32: 1e-3}
NUDGES = 12
aten = torch.ops.aten


def _nudged(x, number):
    """Each value a few roundings away. Equal values stay equal."""
    return x * (1 + 16 * torch.finfo(x.dtype).eps * (x * 1e4 * (number + 1)).sin())


class _OtherOrder(TorchDispatchMode):
    """Moves each sum by about one rounding of its terms' total size, as another order would."""

    def __init__(self, seed):
        super().__init__()
        self._generator = torch.Generator().manual_seed(seed)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if func.overloadpacket not in (aten.sum, aten.mean) or not result.is_floating_point():
            return result
        size = func(args[0].abs(), *args[1:], **(kwargs or {}))
        eps = torch.finfo(torch.promote_types(result.dtype, torch.float32)).eps
        noise = torch.rand(result.shape, generator=self._generator) * 2 - 1
        return result.add_(size * noise * eps)


class _NearTies(TorchDispatchMode):
    """Takes floats for equal that are a few roundings apart."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if (
            func is aten.eq.Tensor
            and args[0].dtype == args[1].dtype
            and args[0].is_floating_point()
        ):
            return torch.isclose(*args, rtol=4 * torch.finfo(args[0].dtype).eps, atol=0)
        return func(*args, **(kwargs or {}))


def _neighbours(program):
    """What eager gives with other roundings. Near a tie or a cancellation, that is far off."""
    values = program.values()
    if program.dtype in (torch.float32, torch.bfloat16):
        yield eager(program, {name: x.double() for name, x in values.items()})
    for number in range(0 if program.whole else NUDGES):
        yield eager(program, {name: _nudged(x, number) for name, x in values.items()})
        with _OtherOrder(number) if number else _NearTies():
            moved = eager(program, values)
        yield moved


def _outside(got, want, others):
    got, wide = got.double(), want.double()
    room = TOLERANCE[want.dtype] * (wide.abs() + wide.abs().mean() + 0.01)
    for other in others:
        moved = (other.double() - wide).abs()
        # Noise falls on other elements in another order of operations. A jump at a tie does not.
        noise = moved.where(moved <= MOST_NOISE[want.dtype] * wide.abs().max(), 0).max()
        room = torch.maximum(room, 2 * moved.maximum(noise))
    return ~((got - wide).abs() <= room)


def difference(program):
    """None if all is as in eager PyTorch, else a kind of fault and its description."""
    try:
        results = bridged(program)
    except Exception as error:
        return type(error).__name__, str(error)
    return difference_of(program, results)


def difference_of(program, results):
    """The same, for results by name."""
    wanted, neighbours = eager(program), None
    for name, got in results.items():
        want = wanted[name]
        if (got.shape, got.dtype) != (want.shape, want.dtype):
            return "form", f"{name} is {got.dtype} {got.shape}, not {want.dtype} {want.shape}"
        if _outside(got, want, ()).any():
            neighbours = neighbours or list(_neighbours(program))
            wrong = _outside(got, want, [other[name] for other in neighbours])
            if wrong.any():
                share = f"{int(wrong.sum())} of {wrong.numel()}"
                return "values", f"{name}: {share} differ: {got[wrong][0]}, not {want[wrong][0]}"
    return None


def _tidied(program):
    """Without the outputs that no line makes, and the inputs that no line names."""
    named = {name for line in program.lines for name in NAME.findall(line)}
    return program.but(
        inputs={name: shape for name, shape in program.inputs.items() if name in named},
        outputs=tuple(name for name in program.outputs if name in named),
    )


def _simpler(program):
    """Programs that are one step simpler, the boldest first. Many are not valid."""
    lines = program.lines
    yield from [program.but(mesh=None)] if program.mesh else []
    yield from [program.but(driver="call")] if program.driver != "call" else []
    yield from [program.but(gradients=False)] * (program.gradients and program.driver != "step")
    for at in reversed(range(len(lines))):
        rest = program.but(lines=lines[:at] + lines[at + 1 :])
        yield rest
        if made := re.match(r"(v\d+) = (.*)", lines[at]):
            name, operands = made[1], NAME.findall(made[2])
            yield rest.but(outputs=tuple(dict.fromkeys([*rest.outputs, *operands])))
            if not NAME.fullmatch(made[2].removesuffix(".clone()")):
                shape = eager(program.but(outputs=(name,), gradients=False))[name].shape
                cut = ("w" if program.gradients else "x") + f"{10_000 + int(name[1:])}"
                yield program.but(
                    inputs=program.inputs | {cut: tuple(shape)},
                    lines=(*lines[:at], f"{name} = {cut}.clone()", *lines[at + 1 :]),
                )
    for name in program.outputs[: len(program.outputs) * (len(program.outputs) > 1)]:
        yield program.but(outputs=tuple(other for other in program.outputs if other != name))
    for size in sorted({n for shape in program.inputs.values() for n in shape if n > 4})[::-1]:
        for small in dict.fromkeys((4, 4 * math.isqrt(size // 16 + 1), size // 2)):
            shapes = {
                k: tuple(small if n == size else n for n in s) for k, s in program.inputs.items()
            }
            resized = [re.sub(rf"\b{size}\b", str(small), line) for line in lines]
            yield from [program.but(inputs=shapes, lines=tuple(resized))] * (small < size)


def shrunk(program, fails):
    """A program that `fails` too, and of which no simpler form does."""
    while True:
        tidy = (_tidied(simpler) for simpler in _simpler(program))
        found = next((one for one in tidy if one.outputs and is_valid(one) and fails(one)), None)
        if found is None:
            return program
        program = found


def report(program):
    """None if the program is right, else the smallest one with its kind of fault, as text."""
    if (fault := difference(program)) is None:
        return None
    small = shrunk(program, lambda one: (difference(one) or [None])[0] == fault[0])
    return f"{small}\n{': '.join(difference(small) or fault)}"
