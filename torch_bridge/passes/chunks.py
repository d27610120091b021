"""Cuts the rows of a head into the rounds of a scan, and joins what the rounds give."""

import dataclasses
from typing import Any

import torch
from jax.sharding import PartitionSpec
from torch import fx

from torch_bridge.ir.graph import Spec
from torch_bridge.passes.constraints import batch_shards
from torch_bridge.passes.editing import Editor, dtype, shape
from torch_bridge.passes.logits import Cut, Frame
from torch_bridge.targets import Target

aten = torch.ops.aten
# A round adds to the weight's whole gradient, so it needs rows enough to make that worth it.
_FEWEST_ROWS, _FEWEST_SCORES, _ROWS_PER_FEATURE = 256, 2**22, 0.25


@dataclasses.dataclass(frozen=True)
class Chunks:
    """Each of `count` rounds takes `length` rows from each of the batch's `shards`."""

    target: Target
    rows: int
    shards: int
    count: int

    @classmethod
    def of(cls, head: Any, target: Target) -> "Chunks":
        """Those that suit a product. With a count of 1 or less, it is too small for any."""
        (rows, classes), features = shape(head), shape(head.args[-1])[0]
        shards = 1 if target.mesh is None else batch_shards(target)
        shards = 1 if rows % shards else shards
        least = max(_FEWEST_ROWS, _FEWEST_SCORES / max(classes, 1), features * _ROWS_PER_FEATURE)
        return cls(target, rows, shards, round(rows / shards / least) * (classes > features))

    @property
    def length(self) -> int:
        """The rows of one shard in one round. The last rounds are padded."""
        return -(-self.rows // (self.shards * self.count))

    @property
    def height(self) -> int:
        """The rows of one round."""
        return self.shards * self.length

    def hold(self, node: fx.Node, rows: int | None, classes: int | None) -> fx.Node:
        """On a mesh, split these axes as the batch is, and over its other axes."""
        if (mesh := self.target.mesh) is not None:
            batch = self.target.batch_axes
            entries: list[Any] = [None] * len(shape(node))
            if rows is not None and self.shards > 1:
                entries[rows] = batch
            others = tuple(axis for axis in mesh.axis_names if axis not in batch)
            if (
                classes is not None
                and shape(node)[classes] % (mesh.size // batch_shards(self.target)) == 0
            ):
                entries[classes] = others or None
            node.meta["layout"] = PartitionSpec(*entries)
        return node

    def stacked(self, edit: Editor, node: fx.Node, frame: Frame) -> fx.Node:
        """A tensor in this frame as [round, row, its last axis], with zeros where it has no row."""
        rank, width = len(shape(node)), shape(node)[frame.axis]
        if frame.axis != rank - 1:
            node = edit.permute(node, [*(n for n in range(rank) if n != frame.axis), frame.axis])
        if cut := frame.cut:
            node = edit.reshape(node, (cut.outer, cut.stop - cut.start, cut.inner * width))
            node = _padded(edit, node, cut.start, cut.length - cut.stop)
        node = edit.reshape(node, (self.shards, self.rows // self.shards, width))
        node = _padded(edit, node, 0, self.count * self.length - shape(node)[1])
        node = edit.reshape(node, (self.shards, self.count, self.length, width))
        node = edit.reshape(edit.permute(node, [1, 0, 2, 3]), (self.count, self.height, width))
        return self.hold(node, 1, None)

    def present(self, edit: Editor, cut: Cut | None) -> fx.Node | None:
        """Which rows of the rounds are real and within the cut, unless all are."""
        rows = self.rows if cut is None else cut.outer * (cut.stop - cut.start) * cut.inner
        if rows == self.count * self.height:
            return None
        return self.stacked(edit, edit.full(Spec((rows, 1), torch.bool), True), Frame(1, cut))

    def joined(self, edit: Editor, node: fx.Node, frame: Frame, sizes: tuple[int, ...]) -> fx.Node:
        """The reverse of `stacked`, for a tensor of these sizes but along the frame's axis."""
        width, others = shape(node)[2], [n for at, n in enumerate(sizes) if at != frame.axis]
        node = edit.reshape(node, (self.count, self.shards, self.length, width))
        node = edit.reshape(
            edit.permute(node, [1, 0, 2, 3]), (self.shards, self.count * self.length, width)
        )
        node = edit.slice(node, 1, 0, self.rows // self.shards)
        if cut := frame.cut:
            node = edit.reshape(node, (cut.outer, cut.length, cut.inner * width))
            node = edit.slice(node, 1, cut.start, cut.stop)
        order = list(range(len(others)))
        order.insert(frame.axis, len(others))
        return edit.permute(edit.reshape(node, (*others, width)), order)


def _padded(edit: Editor, node: fx.Node, before: int, after: int) -> fx.Node:
    if not before and not after:
        return node
    outer, length, inner = shape(node)
    spec = Spec((outer, before + length + after, inner), dtype(node))
    return edit.add(aten.constant_pad_nd.default, spec, node, [0, 0, before, after], 0)
