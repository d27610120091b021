"""What a masking rule builds the padded graph with. The operators that it runs are recorded."""

import contextlib
import functools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import sympy
import torch
from torch import Tensor, fx

from torch_bridge.capture.dispatcher import Dispatcher
from torch_bridge.capture.inputs import Inputs
from torch_bridge.capture.recorder import Recorder
from torch_bridge.capture.values import Evaluator
from torch_bridge.compat import torch_private
from torch_bridge.ir.graph import Spec
from torch_bridge.ir.schemas import schema_of
from torch_bridge.ops.padding import picked
from torch_bridge.passes.padding.arithmetic import in_graph
from torch_bridge.passes.padding.bounds import Bounds, Size, Unmaskable, is_symbolic
from torch_bridge.passes.padding.values import Axis, Padded
from torch_bridge.signature.surroundings import Surroundings
from torch_bridge.state.convert import CPU

aten = torch.ops.aten
_ORIGIN = ("where", "scope", "repeats", "after", "offloads")


class Builder:
    """The first argument of every rule. `node` is the one of the symbolic graph that is rewritten.

    `out` has the true shapes of its results. They lie as its operands do: see `axes_for`.
    """

    skips_rows = False  # Whether a product is to show which of its rows are padding.

    def __init__(self, bounds: Bounds) -> None:
        self.bounds, self.room, self.decide = bounds, bounds.room, bounds.decide
        self.recorder = Recorder(Evaluator(None, None), lambda: self.recorder.here)
        self.recorder.is_limited = False
        self.tracer = Dispatcher(self.recorder, Inputs(self.recorder, 0, Surroundings([]), {}))
        self.symbols: dict[str, Tensor] = {}  # Each as a 0-d tensor.
        self.given: set[str] = set()  # Those that are inputs.
        self.node: Any = None
        self.out: Any = None
        self.layouts: dict[Size, Axis] = {}
        self._known: dict[Any, Tensor] = {}
        self._start = self.recorder.graph.create_node("placeholder", "start")

    def end(self) -> None:
        """Leave the graph to its users."""
        self.recorder.graph.erase_node(self._start)

    def begin(self, node: fx.Node) -> None:
        """Go on to the next node."""
        self.node, self.layouts = node, {}
        self.recorder.here = {"where": ""} | {k: node.meta[k] for k in _ORIGIN if k in node.meta}

    def blank(self, spec: Any) -> Any:
        """Tensors for a Spec or a list of them, not yet bound to a node."""
        if not isinstance(spec, Spec):
            return spec and [self.blank(part) for part in spec]
        return self.recorder.blank(spec.shape, None, spec.dtype, CPU)

    def emit(self, target: Any, spec: Any, *args: Any, **kwargs: Any) -> Any:
        """Record any operator, whose results are known."""
        return self._record(target, spec, args, kwargs, {})

    def same(self, *args: Any, **kwargs: Any) -> Any:
        """Record the node's own operator on other arguments, with room for its true results."""
        return self.instead(self.node.target, *args, **kwargs)

    def instead(self, target: Any, *args: Any, **kwargs: Any) -> Any:
        """`same`, with another operator in its place."""
        meta = {k: v for k, v in self.node.meta.items() if k not in ("spec", "varies", *_ORIGIN)}
        return self._record(target, self.padded_spec(self.out), args, kwargs, meta)

    def _record(self, target: Any, spec: Any, args: Any, kwargs: Any, meta: Any) -> Any:
        def node_of(value: Any) -> Any:
            if is_symbolic(value):
                raise Unmaskable(value)
            value = value.tensor if isinstance(value, Padded) else value
            return self.recorder.node(value) if Inputs.is_traced(value) else value

        if isinstance(target, torch_private.Overload):
            args, kwargs = schema_of(target).arrange(schema_of(target).bind(args, kwargs))
        args, kwargs = fx.node.map_aggregate((args, kwargs), node_of)
        with torch_private.no_dispatch_modes():
            node = self.recorder.emit(target, args, kwargs, spec, **meta)
            return self.recorder.bind(self.blank(spec), node)

    # Sizes

    def axes_for(self, shape: Sequence[Size]) -> tuple[Axis, ...]:
        """An axis lies as the node's operands of its size do, and else in order."""
        return tuple(self.layouts.get(size, (size,)) for size in shape)

    def length(self, axis: Axis) -> int:
        """That of an axis with its padding."""
        return math.prod(map(self.room, axis))

    def padded_spec(self, spec: Any) -> Any:
        """A Spec or a list of them, with room for each size."""
        if not isinstance(spec, Spec):
            return spec and [self.padded_spec(part) for part in spec]
        return Spec(tuple(map(self.length, self.axes_for(spec.shape))), spec.dtype)

    @property
    def shape(self) -> tuple[int, ...]:
        """That of the node's first result, with its padding."""
        return self.padded_spec(self.out if isinstance(self.out, Spec) else self.out[0]).shape

    @contextlib.contextmanager
    def _once(self, sizes: Sequence[Size]) -> Iterator[None]:
        """Work on the call's sizes comes before all else, so that it is part of no layer."""
        here, graph = self.recorder.here, self.recorder.graph
        is_early = self.bounds.names(sizes) <= self.given
        self.recorder.here = {"where": here["where"], "scope": ""} if is_early else here
        try:
            with graph.inserting_before(self._start) if is_early else contextlib.nullcontext():
                yield
        finally:
            self.recorder.here = here

    def add_symbol(self, name: str, source: Any, dtype: torch.dtype) -> None:
        """Make a symbol an input."""
        self.given.add(name)
        self.recorder.here = {"where": ""}
        with self._once([]):
            blank = self.blank(Spec((), dtype))
            value = self.recorder.bind(blank, self.recorder.placeholder(source, blank))
            self.symbols[name] = value if value.is_floating_point() else value.long()

    def computed(self, size: Size) -> Any:
        """`value`, at the graph's insertion point."""
        return in_graph(self.bounds.symbols.convert(size), self.symbols)

    def value(self, size: Size) -> Any:
        """A number as it is, or a symbolic one as a 0-d tensor of 64 bits."""
        if not is_symbolic(size):
            return size
        if size not in self._known:
            with self._once([size]):
                self._known[size] = self.computed(size)
        return self._known[size]

    def size(self, size: Size) -> Any:
        """`value` for a whole number, which sympy may have written as a fraction."""
        value = self.value(size)
        return value.round().long() if is_symbolic(size) and value.is_floating_point() else value

    def require_same(
        self, ours: Sequence[Axis], theirs: Sequence[Axis], or_one: bool = False
    ) -> None:
        """Guard that the last axes of two tensors match, where no shape function of torch does."""
        for one, other in zip(ours[::-1], theirs[::-1]):
            if one != other and not (or_one and (1,) in (one, other)):
                is_plain = len(one) == len(other) == 1 and self.length(one) == self.length(other)
                if not (is_plain and self.decide(sympy.Eq(one[0], other[0]))):
                    raise Unmaskable(*one, *other)

    # Padding

    def padding(self, axis: Axis) -> Tensor:
        """A vector that is true where an axis has padding."""
        if axis not in self._known:
            with self._once(axis):
                outside = [torch.arange(self.room(n)) >= self.size(n) for n in axis]
                mask = outside[0]
                for inner in outside[1:]:
                    mask = (mask[:, None] | inner).reshape(-1)
                self._known[axis] = mask
        return self._known[axis]

    def mask(self, x: Padded, dims: Any = None) -> Tensor | None:
        """Where a tensor has padding along some axes, or any. It broadcasts to the tensor."""
        dims = range(x.ndim) if dims is None else dims
        masks = [self.along(self.padding(x.axes[d]), d, x.ndim) for d in dims if x.varies(d)]
        return functools.reduce(operator.or_, masks) if masks else None

    @staticmethod
    def along(vector: Tensor, dim: int, rank: int) -> Tensor:
        """A vector that broadcasts along one axis of a tensor."""
        trailing = rank - 1 - dim % rank
        return vector.reshape(-1, *[1] * trailing) if trailing else vector

    def filled(self, x: Padded, value: Any, dims: Any = None, mark: Any = True) -> Tensor:
        """A tensor with a number in its padding along some axes, or all. `mark` is its "fills"."""
        if (mask := self.mask(x, dims)) is None:
            return x.tensor
        spec = Spec(tuple(x.tensor.shape), x.dtype)
        return self._record(aten.masked_fill.Scalar, spec, (x, mask, value), {}, {"fills": mark})

    def pick(self, x: Tensor, dim: int, places: Tensor) -> Tensor:
        """The entries at some places along an axis. A place out of range reads any entry."""
        dim %= x.ndim
        shape = (*x.shape[:dim], *places.shape, *x.shape[dim + 1 :])
        return self.emit(picked, Spec(shape, x.dtype), x, dim, places)

    def fit(self, x: Tensor, shape: Sequence[int], value: Any = 0) -> Tensor:
        """A tensor cut or extended at the ends of its axes."""
        for dim, length in enumerate(shape):
            x = x.narrow(dim, 0, length) if length < x.shape[dim] else x
        if x.shape == tuple(shape):
            return x
        more = [n for own, wanted in zip(x.shape[::-1], shape[::-1]) for n in (0, wanted - own)]
        return self.emit(aten.constant_pad_nd.default, Spec(tuple(shape), x.dtype), x, more, value)

    def fit_axis(self, x: Tensor, dim: int, length: int, value: Any = 0) -> Tensor:
        """`fit` for one axis."""
        dim %= x.ndim
        return self.fit(x, (*x.shape[:dim], length, *x.shape[dim + 1 :]), value)

    def relaid(self, x: Padded, dim: int, axis: Axis) -> Padded:
        """The same true entries, with one axis in other factors."""
        if x.axes[dim] == axis:
            return x
        if len(x.axes[dim]) == len(axis) == 1:
            tensor = self.fit_axis(x.tensor, dim, self.length(axis))
        else:
            tensor = self.pick(x.tensor, dim, self._places(x.axes[dim], axis))
        dim %= x.ndim
        return Padded(tensor, (*x.axes[:dim], axis, *x.axes[dim + 1 :]))

    def in_order(self, x: Padded) -> Padded:
        """The same true entries, with all padding at the ends of the axes."""
        for dim, size in enumerate(x.shape):
            x = self.relaid(x, dim, (size,))
        return x

    def _places(self, old: Axis, new: Axis) -> Tensor:
        """For each place of an axis in new factors, its place in the old ones."""
        if (old, new) not in self._known:
            with self._once([*old, *new]):
                ranks = torch.arange(self.room(new[0]))
                for factor in new[1:]:
                    ranks = ranks[:, None] * self.size(factor) + torch.arange(self.room(factor))
                    ranks = ranks.reshape(-1)
                places, step = 0, 1
                for factor in old[:0:-1]:
                    size = self.size(factor)
                    size = size.clamp(min=1) if is_symbolic(factor) else size
                    places, ranks = places + ranks % size * step, ranks // size
                    step *= self.room(factor)
                self._known[old, new] = places + ranks * step
        return self._known[old, new]
