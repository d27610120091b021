"""Finds the nodes that hold a row of scores over all classes for each token, in both passes.

They begin at the head's product, and end where a row is reduced or multiplied again. Each works on
every row alone, or sums over the rows, so any of the rows can be taken apart from the others.
"""

import enum
import math
import operator
from typing import Any, NamedTuple

from torch import fx

from torch_bridge.ir.graph import Spec
from torch_bridge.passes.editing import is_pointwise, named, shape
from torch_bridge.passes.masks import Opaque, axis_order, filled_with, kind, require, reshapes

NORMALIZERS = ("_log_softmax", "_softmax", "logsumexp")
_PRODUCTS = ("mm", "addmm")
_ALONG_AN_AXIS = """
    _log_softmax _log_softmax_backward_data _softmax _softmax_backward_data amax amin argmax argmin
    gather logsumexp max mean min scatter scatter_add sum topk
"""
_ALONG = frozenset(_ALONG_AN_AXIS.split())


class Cut(NamedTuple):
    """Of the head's rows as [outer, length, inner], those from start to stop along the middle."""

    outer: int
    length: int
    inner: int
    start: int
    stop: int


class Frame(NamedTuple):
    """How a tensor holds the head's rows: in order, over all of its axes but one."""

    axis: int
    cut: Cut | None = None


class Role(enum.Enum):
    """What a node does to the rows."""

    HEAD = "the product that makes them"
    MOVE = "a reshape, a transposition or a slice"
    POINTWISE = "an elementwise operator"
    ALONG = "an operator along the classes"
    PICK = "the negative log-likelihood, or its gradient"
    PROJECT = "a product over the classes"
    CONTRACT = "a product over the rows"
    TOTAL = "a sum over the rows, or over everything"


def head_of(node: Any) -> fx.Node | None:
    """The product whose result a node has, after moves and elementwise work."""
    while kind(node) not in _PRODUCTS:
        inputs = [x for x in node.all_input_nodes if isinstance(x.meta["spec"], Spec)]
        if not inputs or not (_moves(node) or is_pointwise(node) or kind(node) in NORMALIZERS):
            return None
        node = max(inputs, key=lambda x: math.prod(shape(x)))
    return node


def _moves(node: fx.Node) -> bool:
    return bool(reshapes(node) or axis_order(node)) or kind(node) in ("slice", "slice_backward")


class Logits:
    """All that follows from one head. It raises `Opaque` if anything there mixes the rows."""

    def __init__(self, head: fx.Node) -> None:
        self.rows, self.classes = shape(head)
        self.frames = {head: Frame(1)}  # The nodes that have all the classes.
        # Those, and the nodes that read them. A reader has the frame of what it reads.
        self.roles = {head: (Role.HEAD, Frame(1))}
        pending = [head]
        while pending:
            node = pending.pop()
            found = [(user, self._of_user(user, node)) for user in node.users]
            if self.roles[node][0] is not Role.HEAD:
                found += [(x, self._of_input(x, node)) for x in node.all_input_nodes]
            for other, frame in found:
                if frame is not None and other not in self.frames:
                    self.frames[other] = frame
                    pending.append(other)
                require(frame is None or self.frames[other] == frame)

    def _of_user(self, user: Any, node: fx.Node) -> Frame | None:
        """Notes a user's role, and gives its frame if it has all the classes too."""
        if filled_with(user) is not None:  # It reads only the shape.
            return None
        frame, role = self.frames[node], self._role(user, node)
        require(self.roles.setdefault(user, (role, frame)) == (role, frame) or role is Role.MOVE)
        if role is Role.MOVE:
            self.roles[user] = role, frame
            return _across(user, frame, down=True)
        spec = user.meta["spec"]
        is_wide = isinstance(spec, Spec) and spec.shape == shape(node)
        return frame if is_wide and role in (Role.POINTWISE, Role.ALONG, Role.PICK) else None

    def _of_input(self, node: Any, user: fx.Node) -> Frame | None:
        """The frame of an input that has all the classes, if that can be made in parts too."""
        role, frame = self.roles[user][0], self.frames[user]
        if role is Role.MOVE:
            frame = _across(user, frame, down=False)
        elif shape(node) != shape(user):
            return None
        if node in self.frames:
            return frame
        if (
            kind(node) in _PRODUCTS
            and frame == Frame(1)
            and shape(node) == (self.rows, self.classes)
        ):
            self.roles[node] = Role.HEAD, frame
            return frame
        try:
            role = self._role_in(node, frame, shape(node))
        except Opaque:
            return None
        if role not in (Role.MOVE, Role.POINTWISE, Role.ALONG):
            return None
        if role is Role.MOVE and head_of(node) is None:  # A view of something that is there anyway.
            return None
        self.roles[node] = role, frame
        return frame

    def _role(self, user: Any, node: fx.Node) -> Role:
        frame = self.frames[node]
        if kind(user) in _PRODUCTS:
            left, right = user.args[-2:]
            require(kind(user) == "mm" and (left is node) != (right is node))
            require(left is node or frame.axis == 1)
            return Role.PROJECT if left is node and frame.axis == 1 else Role.CONTRACT
        role = self._role_in(user, frame, shape(node))
        require(role is not Role.POINTWISE or shape(user) == shape(node))
        require(role is not Role.PICK or named(user)["self"] in self.frames)
        return role

    def _role_in(self, node: Any, frame: Frame, sizes: tuple[int, ...]) -> Role:
        """That of a node which works on tensors of these sizes, other than a product."""
        name, rank = kind(node), len(sizes)
        require(name and "stream" not in node.meta)
        if _moves(node):
            return Role.MOVE
        if is_pointwise(node):
            return Role.POINTWISE
        if name.startswith("nll_loss"):
            require(frame.axis == 1)
            return Role.PICK
        require(name in _ALONG)
        dims = named(node).get("dim")
        dims = [dims] if isinstance(dims, int) else dims or range(rank)
        dims = {dim % rank for dim in dims}
        if dims == {frame.axis}:
            rows = (shape(x) for x in node.all_input_nodes)
            require(
                {(*s[: frame.axis], *s[frame.axis + 1 :]) for s in rows}
                == {(*sizes[: frame.axis], *sizes[frame.axis + 1 :])}
            )
            require(
                all(user.target is operator.getitem for user in node.users)
                or isinstance(node.meta["spec"], Spec)
            )
            return Role.ALONG
        require(name in ("sum", "mean") and len(dims | {frame.axis}) == rank)
        return Role.TOTAL


def _across(node: Any, frame: Frame, down: bool) -> Frame:
    """The frame on the other side of a move: from its input to its result if `down`."""
    sides = [shape(node.args[0]), shape(node)]
    before, after = sides if down else sides[::-1]
    if order := axis_order(node):
        order = order if down else sorted(range(len(order)), key=order.__getitem__)
        rows = [axis for axis in order if axis != frame.axis and before[axis] != 1]
        require(rows == sorted(rows))
        return frame._replace(axis=order.index(frame.axis))
    if reshapes(node):
        place = math.prod(before[: frame.axis]), before[frame.axis]
        axes = [n for n, size in enumerate(after) if (math.prod(after[:n]), size) == place]
        require(axes)
        return frame._replace(axis=axes[0])
    given = named(node)
    whole, part = sides if kind(node) == "slice" else sides[::-1]
    dim = given["dim"] % len(whole)
    if whole == part:
        return frame
    require(dim != frame.axis and given["step"] == 1)
    start, stop, _ = slice(given["start"], given["end"]).indices(whole[dim])
    others = [1 if n == frame.axis else size for n, size in enumerate(whole)]
    cut = Cut(math.prod(others[:dim]), whole[dim], math.prod(others[dim + 1 :]), start, stop)
    require(start < stop and frame.cut == (None if before == whole else cut))
    return frame._replace(cut=cut if before == whole else None)
