"""Operators that take each entry by itself, and those that make tensors."""

import functools
import re
from typing import Any

import torch
from torch import Tensor, fx

from torch_bridge.compat import torch_private
from torch_bridge.ir.graph import Spec
from torch_bridge.ir.schemas import overloads, schema_of
from torch_bridge.passes.padding.bounds import Size, Unmaskable, is_symbolic
from torch_bridge.passes.padding.builder import Builder
from torch_bridge.passes.padding.registry import masks, wide
from torch_bridge.passes.padding.values import Padded

aten = torch.ops.aten
_UNTAGGED = """
    _conj _lazy_clone _neg_view _to_copy alias alias_copy cauchy clone complex conj
    convert_element_type copy copy_strided detach detach_copy device_put exponential floor_divide
    gelu geometric hardsigmoid hardswish hardtanh imag leaky_relu lift lift_fresh lift_fresh_copy
    log_normal masked_fill mish native_dropout native_dropout_backward normal_functional polar
    rand_like randint_like randn_like random real rrelu_with_noise_functional rsub shift_left
    shift_right_arithmetic uniform view_of where
"""
# Their JAX rules take a 0-d array for any number.
_TAKE_ARRAYS = """
    add addcdiv addcmul bitwise_and bitwise_or bitwise_xor clamp clamp_max clamp_min div
    floor_divide fmod hardtanh lerp masked_fill mul pow remainder rsub sub threshold
    threshold_backward xlogy
"""
_COMPARISONS = ["eq", "ge", "gt", "le", "lt", "ne"]
_DIVISIONS = ["div", "floor_divide", "fmod", "remainder"]
_LOOPS = re.compile("polynomial|zeta|polygamma|igamma")  # Their largest entry sets their time.


def _name(operator: Any) -> str:
    return operator.overloadpacket.__name__


@functools.cache
def is_elementwise(operator: Any) -> bool:
    """Whether each entry of an operator's results comes from that place in its operands."""
    if not isinstance(operator, torch_private.Overload):
        return False
    if operator.namespace not in ("aten", "prims"):
        return False
    twins = overloads(_name(operator)) if operator.namespace == "prims" else [operator]
    return _name(operator) in _UNTAGGED.split() or any(torch.Tag.pointwise in x.tags for x in twins)


def elementwise(p: Builder, *args: Any, **kwargs: Any) -> Any:
    """Padding passes through, except that it must not fail a check or prolong a loop."""
    name, out = _name(p.node.target), p.out if isinstance(p.out, Spec) else p.out[0]
    operands = [x for x in (*args, *kwargs.values()) if isinstance(x, Padded)]
    for x in operands:
        sizes = zip(x.tensor.shape[::-1], x.axes[::-1], p.shape[::-1], p.axes_for(out.shape)[::-1])
        for length, axis, room, wanted in sizes:
            hints = {p.bounds.hint(functools.reduce(lambda a, b: a * b, n)) for n in (axis, wanted)}
            is_alike = axis == wanted or (len(hints) == len(axis) == len(wanted) == 1)
            if length != 1 and not (length == room and is_alike):
                raise Unmaskable
    is_whole = not (out.dtype.is_floating_point or out.dtype.is_complex)
    if name in _DIVISIONS and is_whole and isinstance(args[1], Padded):
        args = (args[0], p.filled(args[1], 1), *args[2:])
    if _LOOPS.search(name):
        args = tuple(p.filled(x, 1) if isinstance(x, Padded) else x for x in args)
    if name == "pow" and is_whole and is_symbolic(args[1]) and not p.decide(args[1] >= 0):
        raise Unmaskable

    def number(value: Any) -> Any:
        if not is_symbolic(value) or name not in (*_TAKE_ARRAYS.split(), *_COMPARISONS):
            return value
        if name in _COMPARISONS:
            return p.value(value).to(torch.result_type(operands[0].tensor, p.bounds.hint(value)))
        return p.value(value) if is_whole else p.value(value).to(wide(out.dtype))

    args, kwargs = fx.node.map_aggregate((args, kwargs), number)
    return p.same(*args, **kwargs)


def _full(p: Builder, value: Any) -> Tensor:
    if isinstance(value, Padded) or is_symbolic(value):
        number = value.tensor if isinstance(value, Padded) else p.value(value)
        return number.to(p.out.dtype).expand(p.shape)
    return p.instead(aten.full.default, list(p.shape), value, dtype=p.out.dtype)


_BLANKS = """
    _efficientzerotensor empty empty_like empty_permuted empty_strided new_empty new_empty_strided
    new_zeros zero zeros zeros_like prims::empty prims::empty_permuted prims::empty_strided
"""
masks(*_BLANKS.split(), along=())(lambda p, *args, **options: _full(p, 0))
masks("new_ones", "ones", "ones_like", along=())(lambda p, *args, **options: _full(p, 1))
masks("scalar_tensor", "prims::scalar_tensor")(lambda p, value, **options: _full(p, value))
masks("new_full", along=())(lambda p, x, size, value, **options: _full(p, value))
masks("fill", "full", "full_like", "prims::fill", "prims::full", "prims::full_like", along=())(
    lambda p, like, value, **options: _full(p, value)
)


@masks("rand", "randn", "randint", "normal", along=())
def _draw(p: Builder, *args: Any, **kwargs: Any) -> Tensor:
    schema = schema_of(p.node.target)
    named: Any = schema.bind(args, kwargs) | {"size": list(p.shape)}
    if isinstance(named.get("std"), Padded):
        named["std"] = p.filled(named["std"], 1)
    positional, keywords = schema.arrange(named)
    return p.same(*positional, **keywords)


@masks("bernoulli", "poisson", "_standard_gamma", "binomial", along=())
def _draw_at_rates(p: Builder, *args: Any, **kwargs: Any) -> Tensor:
    return p.same(*(p.filled(x, 1) if isinstance(x, Padded) else x for x in args), **kwargs)


@masks("multinomial", along=[-1])
def _multinomial(p: Builder, weights: Padded, count: Size, repeats: bool, **options: Any) -> Tensor:
    if not p.decide(weights.shape[-1] >= (1 if repeats else count)):
        raise Unmaskable
    rows = Padded(p.filled(weights, 1, range(weights.ndim - 1)), weights.axes)
    return p.same(p.filled(rows, 0, [-1]), count, repeats, **options)


@masks("randperm")
def _randperm(p: Builder, size: Size, **options: Any) -> Tensor:
    drawn = p.same(p.room(size), **options)
    return p.pick(drawn, 0, (drawn >= p.size(size)).int().sort(stable=True).indices)


@masks("arange.start", "arange.start_step")
def _arange(p: Builder, start: Any, end: Any, step: Any = 1, **options: Any) -> Tensor:
    inexact = [x for x in (start, step) if isinstance(p.bounds.hint(x), float)]
    if not p.out.dtype.is_floating_point and any(is_symbolic(x) or x % 1 for x in inexact):
        raise Unmaskable
    terms = torch.arange(p.shape[0], dtype=torch.float64 if inexact else torch.int64)
    terms = terms if step == 1 else terms * p.value(step)
    return terms if start == 0 else terms + p.value(start)


masks("arange.default")(lambda p, end, **options: _arange(p, 0, end))
masks("prims::iota")(lambda p, length, *, start, step, **options: _arange(p, start, None, step))


@masks("linspace.default")
def _linspace(p: Builder, start: Any, end: Any, steps: Size, **options: Any) -> Tensor:
    """Each half counts from its own end, as in torch."""
    dtype = wide(p.out.dtype)
    if not dtype.is_floating_point or not p.decide(steps > 1):
        raise Unmaskable
    first, last = (torch.zeros((), dtype=dtype) + p.value(x) for x in (start, end))
    count, places = p.size(steps), torch.arange(p.room(steps))
    step = (last - first) / (count - 1)
    rising, falling = first + step * places.to(dtype), last - step * (count - 1 - places).to(dtype)
    return torch.where(places < count // 2, rising, falling)


masks("eye")(lambda p, *sizes, **options: p.same(*map(p.room, sizes), **options))


@masks("tril", "triu", along=[-2, -1])
def _triangle(p: Builder, x: Padded, diagonal: Size) -> Tensor:
    if not is_symbolic(diagonal):
        return p.same(x, diagonal)
    rows, columns = map(torch.arange, x.tensor.shape[-2:])
    edge = rows[:, None] + p.size(diagonal)
    return x.tensor.masked_fill(
        columns > edge if _name(p.node.target) == "tril" else columns < edge, 0
    )
