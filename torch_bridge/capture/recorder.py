"""The graph under construction, and the data-free tensors that stand for its nodes."""

import operator
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from torch_bridge.capture import aliases
from torch_bridge.capture.aliases import Alias, Cell
from torch_bridge.capture.values import Evaluator, concrete
from torch_bridge.compat import torch_private, torch_transforms
from torch_bridge.errors import Unbreakable, Untraceable
from torch_bridge.ir.graph import SYMBOLIC, add_input, add_node, expect, spec_of
from torch_bridge.ir.schemas import map_tensors
from torch_bridge.signature.objects import public_attributes

MOST_OPERATORS = 50_000  # Of a forward pass. XLA takes minutes for so many.
_ALIAS = "_torch_bridge_alias"
_META = torch.device("meta")
_usual_attributes: set[str] = set()  # Those of any traced tensor.


def alias_of(tensor: torch.Tensor) -> Alias:
    """Where a traced tensor's value is."""
    alias = vars(tensor).get(_ALIAS)
    if alias is None and torch_transforms.is_wrapper(tensor):
        raise Untraceable("code inside a torch.func transform reads or branches on a tensor")
    if alias is None:
        raise Untraceable("the model uses a tensor without data that this capture did not make")
    return alias


def _symbols_in(value: Any) -> list[Any]:
    return [leaf for leaf in torch_private.pytree.tree_leaves(value) if isinstance(leaf, SYMBOLIC)]


class Recorder:
    """Appends nodes, and keeps the correspondence between tensors and nodes."""

    def __init__(
        self, evaluate: Evaluator, origin: Callable[..., dict[str, Any]], symbols: Any = None
    ) -> None:
        self.graph, self.symbols = fx.Graph(), symbols
        shape_env = symbols and symbols.shape_env
        self.fake_mode = torch_private.FakeTensorMode(
            allow_fallback_kernels=False, allow_non_fake_inputs=True, shape_env=shape_env
        )
        self._evaluate, self.is_symbolic = evaluate, shape_env is not None
        self.has_values = evaluate.has_values
        self.origin = origin
        self.here: dict[str, Any] = {}  # The origin of the operator being recorded.
        self.guesses: list[str] = []  # The lines that read a value which can change.
        self.made: list[weakref.ref[torch.Tensor]] = []
        self.is_limited = True  # Until the backward pass, whose size follows from the forward's.
        self._seed = torch.initial_seed()
        self.seeds_at: str | None = None  # Where `torch.rand` or the like follows a new seed.
        self._streams: dict[int, int] = {}

    @property
    def pads(self) -> bool:
        """Whether the graph has symbolic sizes, and is going to be padded."""
        return self.is_symbolic and self.symbols.pads

    def emit(self, target: Any, args: Any, kwargs: Any, spec: Any, **meta: Any) -> fx.Node:
        """Append a node. It "varies" if it can differ between calls."""
        if self.is_limited and len(self.graph.nodes) >= MOST_OPERATORS:
            raise Unbreakable(
                f"the call has more than {MOST_OPERATORS:,} operators, the limit for one program; "
                f"it had come to {self.here['where']}. Python's loops are unrolled: write a long "
                "one with torch.while_loop, or wrap only the module that it calls"
            )
        is_factory = "stream" in meta and str(target).startswith("aten.rand")
        if is_factory and torch.initial_seed() != self._seed:
            self.seeds_at = self.seeds_at or self.here["where"]
        node = add_node(self.graph, target, args, kwargs, spec=spec, **self.here, **meta)
        varying = any(given.meta["varies"] for given in node.all_input_nodes)
        sized = self.is_symbolic and _symbols_in((args, kwargs))
        node.meta["varies"] = varying or "stream" in meta or bool(sized)
        return node

    def evaluate(self, wanted: Any, where: str) -> Any:
        """A nest of nodes as real tensors. What is learnt from them holds at their sizes only."""
        if self.is_symbolic:
            specs = fx.map_arg(wanted, lambda node: node.meta["spec"])
            for size in _symbols_in(specs):
                bool(size == concrete(size))  # Leaves a guard.
        return self._evaluate(wanted, where)

    def placeholder(self, source: Any, like: torch.Tensor) -> fx.Node:
        """Append an input."""
        node = add_input(self.graph, source, spec_of(like))
        node.meta["varies"] = True
        return node

    def blank(
        self, shape: Any, strides: Any, dtype: torch.dtype, device: Any, memory: Any = None
    ) -> torch.Tensor:
        """A tensor without data, not yet bound to a node. `memory` is a storage and an offset."""
        with torch_private.no_function_modes():
            with torch_private.no_dispatch():
                if strides is None:
                    layout = torch.empty(shape, dtype=dtype, device=_META)
                else:
                    layout = torch.empty_strided(shape, strides, dtype=dtype, device=_META)
                if memory is not None:
                    storage, offset = memory
                    layout.set_(storage, offset, shape, strides)
            device = torch.device("cpu") if device == _META else device
            return torch_private.FakeTensor(self.fake_mode, layout, device)

    def blank_like(self, tensor: torch.Tensor) -> torch.Tensor:
        """A blank with a tensor's shape, strides, dtype and device."""
        return self.blank(tensor.shape, tensor.stride(), tensor.dtype, tensor.device)

    def require_no_attributes(self, tensor: torch.Tensor) -> None:
        """Refuse a traced tensor that the model's code has set attributes on."""
        if type(tensor) is torch_private.FakeTensor:
            if not _usual_attributes:
                blank = self.blank((), None, torch.float32, torch.device("cpu"))
                _usual_attributes.update(dir(blank), torch_private.FakeTensor.__annotations__)
            if added := public_attributes(tensor).keys() - _usual_attributes:
                raise Untraceable(f"the call sets the attribute {min(added)!r} on a tensor")

    def attach(self, tensor: torch.Tensor, alias: Alias) -> None:
        """Say where a tensor's value is."""
        if _ALIAS not in vars(tensor):
            self.made.append(weakref.ref(tensor))
        vars(tensor)[_ALIAS] = alias

    def bind(self, result: Any, node: fx.Node) -> Any:
        """Make the tensors of an operator's result stand for `node`, each in memory of its own."""
        if isinstance(result, torch.Tensor):
            if _ALIAS in vars(result):  # A shape function may hand back one of its arguments.
                result = self.blank_like(result)
            self.attach(result, Alias(Cell(node, result.stride()), (), node, 0))
        elif isinstance(result, (list, tuple)):
            parts = [
                self.bind(part, self.emit(operator.getitem, (node, item), {}, spec_of(part)))
                if part is not None
                else None
                for item, part in enumerate(result)
            ]
            return parts if isinstance(result, list) else tuple(parts)
        return result

    def node(self, tensor: torch.Tensor) -> fx.Node:
        """The node of a traced tensor's present value."""
        alias = alias_of(tensor)
        if alias.cell.node.graph is not self.graph:
            raise Untraceable("the model uses a tensor that was left over from another capture")
        return aliases.read(self, alias)

    def nodes(self, value: Any) -> Any:
        """A nest of arguments with nodes in the place of tensors."""
        return map_tensors(self.node, value)

    def read_value(self, tensor: torch.Tensor) -> torch.Tensor:
        """A traced tensor's real value. The graph is valid only while it has that value."""
        node = self.node(tensor)
        value = self.evaluate(node, self.here["where"])
        if node.meta["varies"]:
            with torch_private.no_dispatch_modes():
                value = value.clone()
            self.emit(expect, (node, value), {}, None, guess=True)
            self.guesses.append(self.here["where"])
        return value

    def stream(self) -> int:
        """The random stream of a new node.

        It follows torch's generator, so that code which rewinds the generator to draw the same
        numbers again, as activation checkpointing does, gets the same stream again.
        """
        with torch_private.no_dispatch_modes():
            position = int(torch.randint(2**62, (), device="cpu"))
        return self._streams.setdefault(position, len(self._streams))
