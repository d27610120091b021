"""Builds one scan over chunks of a head's rows. In its body each of their nodes is a matrix."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from torch_bridge.ir.graph import Spec, ancestors
from torch_bridge.ir.schemas import schema_of
from torch_bridge.ops.layouts import laid_out
from torch_bridge.ops.scanning import row
from torch_bridge.passes.bodies import Body
from torch_bridge.passes.chunks import Chunks
from torch_bridge.passes.editing import Editor, dtype, named, shape
from torch_bridge.passes.logits import Cut, Frame, Logits
from torch_bridge.passes.masks import filled_with, kind

aten = torch.ops.aten
NONE, MEAN = 0, 1  # Reductions of a loss.


def wide(of: torch.dtype) -> torch.dtype:
    """The dtype in which sums are taken."""
    return torch.float32 if of.is_floating_point and of.itemsize < 4 else of


class ChunkLoop:
    """Replaces `exits`, which are nodes that read the logits and do not have all the classes."""

    def __init__(self, logits: Logits, chunks: Chunks, exits: Sequence[fx.Node]) -> None:
        self._logits, self._chunks = logits, chunks
        self._outside, self._body = Editor(max(exits)), Body(chunks.count)
        self._made: dict[Any, fx.Node] = {}
        self._endings: list[Callable[[], None]] = []
        read = [x for node in exits for x in node.all_input_nodes if x in logits.frames]
        members = ancestors(read, lambda node: node not in logits.frames) & logits.frames.keys()
        for node in sorted([*members, *exits]):
            role, frame = logits.roles[node]
            self._edit = self._body.editor(node)
            made = getattr(self, f"_{role.name.lower()}")(node, frame)
            if node in members:
                self._made[node] = chunks.hold(made, 0, 1)
        self._body.finish(self._outside)
        for ending in self._endings:
            ending()

    # What goes in

    def _spec(self, width: int, of: torch.dtype) -> Spec:
        return Spec((self._chunks.height, width), of)

    def _rows(self, stack: fx.Node) -> fx.Node:
        spec, given = Spec(shape(stack)[1:], dtype(stack)), self._body.constant(stack)
        return self._edit.add(row, spec, given, range(self._chunks.count), self._body.position)

    def _operand(self, node: Any, frame: Frame, sizes: Sequence[int]) -> fx.Node:
        """This round's rows of a tensor that is broadcast to these sizes, but along the frame's."""
        if node in self._made or not shape(node):
            return self._made.get(node) or self._body.constant(node)
        edit, rank = self._outside, len(sizes)
        width = ((1,) * rank + shape(node))[-rank:][frame.axis]
        if (value := filled_with(node)) is not None:
            return self._edit.full(self._spec(width, dtype(node)), value)
        while kind(node) == "expand":
            node = node.args[0]
        own = ((1,) * rank + shape(node))[-rank:]
        if math.prod(own) == own[frame.axis]:
            made = self._body.constant(edit.reshape(node, (1, own[frame.axis])))
        else:
            spread = [own[n] if n == frame.axis else size for n, size in enumerate(sizes)]
            made = self._rows(
                self._chunks.stacked(edit, edit.expand(edit.reshape(node, own), spread), frame)
            )
        return self._edit.expand(made, self._spec(width, dtype(made)).shape)

    def _matrix(self, node: fx.Node, classes: int) -> fx.Node:
        """A weight, which is gathered once for all rounds."""
        return self._body.constant(
            self._chunks.hold(self._outside.like(laid_out, node), None, classes)
        )

    def _masked(self, node: fx.Node, cut: Cut | None) -> fx.Node:
        """Rows that are not there have been computed from zeros, and may hold anything."""
        if (present := self._chunks.present(self._outside, cut)) is None:
            return node
        zero = self._edit.full(Spec((), dtype(node)), 0)
        return self._edit.add(aten.where.self, node.meta["spec"], self._rows(present), node, zero)

    def _copy(self, node: Any, spec: Any, given: dict[str, Any], target: Any = None) -> fx.Node:
        args, kwargs = schema_of(target or node.target).arrange(given)
        return self._edit.add(target or node.target, spec, *args, **kwargs)

    def _operands(self, node: fx.Node, frame: Frame, sizes: Sequence[int]) -> Any:
        return dict(fx.map_arg(named(node), lambda x: self._operand(x, frame, sizes)))  # type: ignore[arg-type]

    # What comes out

    def _leave(self, node: fx.Node, finish: Callable[[], fx.Node]) -> None:
        edit = self._outside

        def ending() -> None:
            node.replace_all_uses_with(edit.cast(edit.reshape(finish(), shape(node)), dtype(node)))

        self._endings.append(ending)

    def _by_rows(self, made: fx.Node, frame: Frame, sizes: Any) -> Callable[[], fx.Node]:
        stack = self._body.stack(self._chunks.hold(made, 0, None))
        return lambda: self._chunks.joined(self._outside, stack(), frame, sizes)

    def _summed(self, parts: fx.Node, classes: int | None) -> Callable[[], fx.Node]:
        """Each shard adds up its own parts, so that devices exchange them only once."""
        edit, chunks = self._outside, self._chunks
        before = self._body.state(chunks.hold(edit.full(parts.meta["spec"], 0), 0, classes))
        after = self._edit.like(aten.add.Tensor, before, chunks.hold(parts, 0, classes))
        last = self._body.advance(before, chunks.hold(after, 0, classes))
        return lambda: edit.sum(last(), [0])

    def _by_shard(self, node: fx.Node) -> fx.Node:
        return self._edit.reshape(node, (self._chunks.shards, self._chunks.length, shape(node)[1]))

    # The roles

    def _head(self, node: Any, frame: Frame) -> fx.Node:
        *bias, x, weight = node.args
        args = [self._operand(term, frame, shape(node)) for term in (*bias, x)]
        spec = self._spec(self._logits.classes, dtype(node))
        return self._edit.add(node.target, spec, *args, self._matrix(weight, 1), **node.kwargs)

    def _move(self, node: Any, _: Frame) -> fx.Node:
        made, cut = self._made[node.args[0]], self._logits.frames[node.args[0]].cut
        return self._masked(made, cut) if cut and self._logits.frames[node].cut is None else made

    def _pointwise(self, node: fx.Node, frame: Frame) -> fx.Node:
        spec = self._spec(self._logits.classes, dtype(node))
        return self._copy(node, spec, self._operands(node, frame, shape(node)))

    def _along(self, node: Any, frame: Frame) -> fx.Node:
        sizes = shape(node.args[0])
        given = self._operands(node, frame, sizes)
        given.update(dim=1 if isinstance(given["dim"], int) else [1], keepdim=True)
        rows = math.prod(sizes) // sizes[frame.axis]

        def spec(of: Spec) -> Spec:
            return self._spec(math.prod(of.shape) // rows, of.dtype)

        if isinstance(whole := node.meta["spec"], Spec):
            made = self._copy(node, spec(whole), given)
            if node not in self._logits.frames:
                self._leave(node, self._by_rows(made, frame, sizes))
            return made
        made = self._copy(node, [*map(spec, whole)], given)
        for user in node.users:
            part = self._edit.add(operator.getitem, spec(user.meta["spec"]), made, user.args[1])
            self._leave(user, self._by_rows(part, frame, sizes))
        return made

    def _pick(self, node: Any, frame: Frame) -> fx.Node:
        given, height = named(node), self._chunks.height
        sizes, reduction = shape(given["self"]), given["reduction"]
        each = ("target", *["grad_output"] * (reduction == NONE))
        for name, x in given.items():
            if name in each:
                x = self._outside.reshape(x, (sizes[0], 1, *sizes[2:]))
                given[name] = self._edit.reshape(self._operand(x, frame, sizes), (height,))
            elif isinstance(x, fx.Node):
                given[name] = self._made.get(x) or self._body.constant(x)
        if node in self._logits.frames:
            spec = self._spec(self._logits.classes, dtype(node))
            return self._copy(node, spec, given, aten.nll_loss_backward.default)
        of = wide(node.meta["spec"][0].dtype)
        specs = [Spec((height,), of), Spec((), of)]
        made = self._copy(node, specs, given | {"reduction": NONE}, aten.nll_loss_forward.default)
        losses = self._edit.reshape(
            self._edit.add(operator.getitem, specs[0], made, 0), (height, 1)
        )
        joined, edit = self._by_rows(losses, frame, sizes), self._outside

        def finish() -> fx.Node:
            loss = joined() if reduction == NONE else edit.sum(joined(), range(len(sizes)))
            return (
                edit.like(aten.div.Tensor, loss, node.meta["total"]) if reduction == MEAN else loss
            )

        for user in node.users:
            self._leave(user, finish)
        return made

    def _project(self, node: Any, frame: Frame) -> None:
        logits, weight = node.args
        spec = self._spec(shape(node)[1], dtype(node))
        made = self._edit.add(node.target, spec, self._made[logits], self._matrix(weight, 0))
        self._leave(node, self._by_rows(made, frame, shape(logits)))

    def _contract(self, node: Any, frame: Frame) -> None:
        left, right = (
            self._by_shard(
                self._masked(self._operand(x, Frame(axis, frame.cut), shape(x)), frame.cut)
            )
            for axis, x in enumerate(node.args)
        )
        spec = Spec((self._chunks.shards, *shape(node)), wide(dtype(node)))
        parts = self._edit.add(aten.bmm.default, spec, self._edit.transpose(left), right)
        self._leave(node, self._summed(parts, 1 if node.args[0] in self._made else 2))

    def _total(self, node: Any, frame: Frame) -> None:
        made = self._edit.cast(self._made[node.args[0]], wide(dtype(node)))
        keeps_classes = math.prod(shape(node)) > 1
        parts = self._edit.sum(
            self._by_shard(self._masked(made, frame.cut)), [1] if keeps_classes else [1, 2]
        )
        total = self._summed(parts, 1 if keeps_classes else None)
        count = math.prod(shape(node.args[0])) // math.prod(shape(node))

        def mean() -> fx.Node:
            return self._outside.like(aten.div.Tensor, total(), count)

        self._leave(node, mean if kind(node) == "mean" else total)
