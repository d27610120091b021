"""Draws a program from a seed, a line at a time."""

import math
import random
import re
import warnings

import torch
from fuzz.program import NAME, Program, eager
from fuzz.steps import KINDS, SIZES, writes

LARGEST = 600_000  # Elements of one value. XLA's libraries and threads begin far below this.
LONG = (100, 128, 256, 257, 1000, 1024, 4096, 40_000)


class Draft:
    """A program while it grows. Only the inputs that an accepted line names become part of it."""

    def __init__(self, program, rng):
        self.program, self.rng, self.pick = program, rng, rng.choice
        self.values, self.offered = {}, {}

    def fresh(self, shape):
        kind = "w" if self.rng.random() < (0.6 if self.program.gradients else 0.3) else "x"
        name = f"{kind}{len(self.offered)}"
        self.offered[name] = tuple(shape)
        return name

    def like(self, shape):
        """A value of this shape, old or new."""
        known = [name for name, value in self.values.items() if value.shape == tuple(shape)]
        return self.pick(known) if known and self.rng.random() < 0.6 else self.fresh(shape)

    def beside(self, shape):
        """A value that broadcasts to this shape."""
        if self.rng.random() < 0.4:
            shape = [self.pick((n, n, 1)) for n in shape][self.rng.randrange(len(shape) or 1) :]
        return self.like(shape)

    def any_shape(self):
        rank = self.pick((1, 2, 2, 2, 3, 3, 3, 4, 4, 5, 7))
        while True:
            shape = [self.pick(SIZES) for _ in range(rank)]
            if self.program.mesh:
                shape[0] = self.pick((4, 8, 12, 32, 64))
            if self.rng.random() < 0.6:
                shape[self.rng.randrange(rank)] = self.pick(LONG)
            if math.prod(shape) <= LARGEST // 3:
                return shape

    def grow(self):
        """Try one more line."""
        kind = self.rng.choices(list(KINDS), list(KINDS.values()))[0]
        names = [name for name, value in self.values.items() if value.ndim]
        x = self.pick(names[-1:] * 6 + names[-3:] * 2 + names)
        value = self.values[x]
        options = kind(self, x, tuple(value.shape), self.rng.randrange(value.ndim))
        if options and kind is not writes:
            self.add(f"v{len(self.program.lines)} = {self.pick(options)}")
        elif options and self.may_write(value):
            self.add(self.pick(options))

    def may_write(self, value):
        """Whether its elements have an address each, in memory that this driver may change."""
        fixed = "w" if self.program.driver == "call" else "wx"
        memory = value.untyped_storage().data_ptr()
        kept = [x for name, x in self.values.items() if name[0] in fixed]
        if any(x.untyped_storage().data_ptr() == memory for x in kept):
            return False
        places = torch.arange(value.untyped_storage().nbytes() // value.element_size())
        places = places.as_strided(value.shape, value.stride(), value.storage_offset())
        return places.flatten().bincount().max() == 1

    def add(self, line):
        named = set(NAME.findall(line)) - self.values.keys()
        new = {name: self.offered[name] for name in sorted(named & self.offered.keys())}
        if any(math.prod(shape) > LARGEST for shape in new.values()):
            return
        program = self.program.but(
            inputs=self.program.inputs | new, lines=(*self.program.lines, line)
        )
        is_write = not re.match(r"v\d+ = ", line)  # It may be refused, so it works on new values.
        values = program.values() if is_write else self.values | {n: program.value(n) for n in new}
        try:
            with _Bounded(), warnings.catch_warnings(action="ignore"):
                source = "\n".join(program.lines) if is_write else line
                exec(source, {"torch": torch, "F": torch.nn.functional}, values)
        except (RuntimeError, IndexError, ValueError):
            return
        if all(_is_tame(program, x) for k, x in values.items() if x is not self.values.get(k)):
            self.program, self.values = program, values


class _Bounded(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        tensors, name = [x for x in args if torch.is_tensor(x)], function.__name__
        if name == "scaled_dot_product_attention":
            self.require(math.prod(args[0].shape[:-1]) * args[0].shape[-2:][0] // 8)
        elif name in ("gt", "__gt__", "mul") and len(tensors) == 2:
            self.require(math.prod(torch.broadcast_shapes(*(x.shape for x in tensors))))
        elif name in ("matmul", "linear") and args[1].ndim > 1:
            self.require(math.prod(args[0].shape[:-1]) * args[1].shape[-1 - (name == "linear")])
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor):
            self.require(result.numel())
        return result

    def require(self, count):
        if not 0 < count <= LARGEST:
            raise ValueError("empty or too large")


def _is_tame(program, x):
    """Finite, and for whole numbers, small enough for the dtype to hold each exactly."""
    limit = 256 if program.dtype == torch.bfloat16 else 1e6
    return x.dtype == program.dtype and bool(x.abs().max() <= limit)


def is_valid(program):
    """Whether eager PyTorch runs it, with the backward pass if it has one."""
    try:
        return all(x.isfinite().all() for x in eager(program).values())
    except (RuntimeError, IndexError, ValueError, NameError, AttributeError):
        return False


def _settings(seed, rng):
    dtype = rng.choice([torch.float32] * 7 + [torch.float64, torch.bfloat16, torch.int64])
    whole = dtype in (torch.bfloat16, torch.int64) or rng.random() < 0.2
    gradients = dtype in (torch.float32, torch.float64) and rng.random() < 0.5
    driver = rng.choice(["call", "call", "pure", "step" if gradients else "export"])
    on_mesh = driver != "export" and rng.random() < 0.4
    mesh = rng.choice([(2, 2), (2, 2), (4, 1), (1, 4)]) if on_mesh else None
    return Program(seed, driver, dtype, whole, gradients, mesh)


def generate(seed, size=None):
    """With `size`, the first input is small, and has that size along one axis or two."""
    rng = random.Random(seed)
    settings = _settings(seed, rng)
    while True:
        draft, length = Draft(settings, rng), rng.randint(3, 12)
        shape = draft.any_shape()
        if size:
            axes = rng.choices(range(len(shape)), k=rng.choice((1, 1, 2)))
            shape = [size if at in axes else min(n, 8) for at, n in enumerate(shape)][:5]
        first = draft.fresh(shape)
        second = draft.beside(draft.offered[first])
        draft.add("v0 = " + rng.choice([first, f"{first} + 1", f"{first} * {second}"]))
        while len(draft.program.lines) < length:
            draft.grow()
        program = draft.program
        read = {name for line in program.lines for name in NAME.findall(line)[1:]}
        computed = [name for name in draft.values if name[0] == "v"]
        outputs = [name for name in computed if name not in read or rng.random() < 0.15]
        program = program.but(outputs=tuple(outputs or computed[-1:]))
        if is_valid(program):
            return program
