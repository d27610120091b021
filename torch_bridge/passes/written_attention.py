"""Finds attention that a model writes as product, softmax and product, and its backward pass.

Gradients are matched by what their nodes compute. So a hook, a `detach` or a custom backward
function on the way is either part of the match, or leaves the attention as it is.

In a padded graph, the match looks through the nodes that zero padding. The fused operator gets its
factors zeroed instead.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from torch_bridge.ir.graph import Spec, pullback
from torch_bridge.kernels.dropout import is_hashed
from torch_bridge.ops.fused_attention import fused_attention
from torch_bridge.passes.editing import Editor, dtype, shape
from torch_bridge.passes.masks import (
    COPIES,
    Opaque,
    Reader,
    filled_with,
    flips,
    kind,
    regrouped,
    require,
    reshapes,
    scoring_and_leaves,
)

aten = torch.ops.aten
SOFTMAXES = (aten._softmax.default, aten._safe_softmax.default)
# The arguments by which the scores may enter each step.
_STEPS = {
    **dict.fromkeys(["add", "mul", "maximum"], (0, 1)),
    **dict.fromkeys(["sub", "div", "tanh", "masked_fill", "clamp", "clamp_min"], (0,)),
    "where": (1, 2),
}


def _zeroes_padding(node: Any) -> bool:
    return getattr(node, "meta", {}).get("fills") is True and node.args[2] == 0


def _source(node: Any) -> Any:
    """The node whose matrices this one holds, up to rounding, or None."""
    if _zeroes_padding(node):
        return node.args[0]
    if (name := kind(node)) == "_to_copy":
        source = node.args[0]
        # There and back again is a rounding that the model means.
        returns = kind(source) == name and dtype(source).itemsize < dtype(node).itemsize
        floats = dtype(node).is_floating_point and dtype(source).is_floating_point
        return source if floats and not returns else None
    whole = name == "expand" and shape(node) == shape(node.args[0])
    return node.args[0] if name in COPIES or whole else regrouped(node)


def _origin(node: Any) -> tuple[Any, bool]:
    """The first node with these matrices, and whether they are transposed there."""
    if source := _source(node):
        return _origin(source)
    if flips(node):
        origin, flipped = _origin(node.args[0])
        return origin, not flipped
    return node, False


def _narrowest(node: Any) -> torch.dtype:
    """The 16-bit dtype that a float32 factor was cast from, or else its own.

    A kernel's products are float32 anyway.
    """
    moves = flips(node) or reshapes(node) or kind(node) in ("_to_copy", "expand")
    source = node.args[0] if moves else _source(node)
    earlier = _narrowest(source) if source and dtype(source).is_floating_point else dtype(node)
    return earlier if (earlier.itemsize, dtype(node)) == (2, torch.float32) else dtype(node)


def _are_transposes(one: Any, other: Any) -> bool:
    origin, flipped = _origin(one)
    return _origin(other) == (origin, not flipped)


def _readers(node: fx.Node) -> list[fx.Node]:
    """The nodes that compute with a node's values."""
    found = []
    for user in node.users:
        if _source(user) or flips(user) or reshapes(user):
            found += _readers(user)
        elif not kind(user).endswith("_like") and not kind(user).startswith("new_"):
            found.append(user)
    return found


def _path(node: Any, count: int) -> list[fx.Node]:
    """The nodes from a product of `count` elements to this one, or none."""
    if not kind(node) or not isinstance(node.meta["spec"], Spec) or len(shape(node)) < 3:
        return []
    if torch.Size(shape(node)).numel() != count:
        return []
    if kind(node) in ("bmm", "baddbmm"):
        return [node]
    for source in [_source(node), *(node.args[at] for at in _STEPS.get(kind(node), ()))]:
        if before := _path(source, count):
            return [*before, node]
    return []


class _Match:
    """The nodes of one attention. The products that it replaces are None if they are not there."""

    result: Any = None
    of_query: Any = None
    of_keys: Any = None
    of_value: Any = None
    value: Any = None
    grad: Any = None  # That of the result.
    noise: Any = None  # What dropout multiplies by.

    def __init__(self, softmax: fx.Node) -> None:
        self.softmax, self.scores = softmax, shape(softmax)
        require(softmax.args[1] in (-1, len(self.scores) - 1))
        self.path = _path(softmax.args[0], torch.Size(self.scores).numel())
        require(self.path and dtype(self.path[0]).is_floating_point)
        self.query, self.keys = self.path[0].args[-2:]
        self.steps = [node for node in self.path if not _source(node)]
        for step, following in zip(self.steps, [*self.steps[1:], softmax]):
            require([r for r in _readers(step) if kind(r) != "tanh_backward"] == [following])
            require([_origin(x)[0] for x in following.args].count(step) == 1)
        self.keep, self.stream = 1.0, None
        self.padding: Any = {n.meta["fills"]: n.args[1] for n in self.steps if "fills" in n.meta}
        readers = _readers(softmax)
        slopes = [node for node in readers if kind(node) == "_softmax_backward_data"]
        readers = [node for node in readers if node not in slopes]
        weights = softmax
        if len(readers) == 1 and kind(readers[0]) != "bmm":
            weights = self._dropout(readers[0])
            readers = _readers(weights)
        for node in readers:
            self._product(node, weights)
        if slopes:
            require(len(slopes) == 1)
            self._backward(slopes[0])
        require(self.value is not None)

    def _dropout(self, node: Any) -> fx.Node:
        require(_origin(node.args[0]) == (self.softmax, False))
        if kind(node) == "native_dropout":
            parts = {user.args[1]: user for user in node.users}
            require(node.args[2] is not False and 0 in parts)
            self.keep, self.noise, drawn, weights = 1.0 - node.args[1], parts.get(1), node, parts[0]
        else:
            require(kind(node) == "mul" and kind(noise := node.args[1]) == "div")
            drawn, self.keep = noise.args
            require(kind(drawn) == "bernoulli" and drawn.args[1:] == (self.keep,))
            require(shape(drawn) == shape(node.args[0]) and not noise.kwargs)
            self.noise, weights = noise, node
        require(is_hashed(shape(weights), self.keep))
        self.stream = drawn.meta["stream"]
        return weights

    def _product(self, node: Any, weights: fx.Node) -> None:
        require(kind(node) == "bmm")
        if _origin(node.args[0]) == (weights, False) and self.result is None:
            self.result, self.value = node, node.args[1]
        else:
            require(_origin(node.args[0]) == (weights, True) and self.of_value is None)
            self.of_value, self.grad = node, node.args[1]

    def _backward(self, slopes: Any) -> None:
        require(_origin(slopes.args[1]) == (self.softmax, False))
        require(slopes.args[2] in (-1, len(shape(slopes)) - 1))
        node, flipped = _origin(slopes.args[0])
        if self.keep < 1:
            require(not flipped and kind(node) in ("mul", "native_dropout_backward"))
            require(_origin(node.args[1]) == (self.noise, False))
            node, flipped = _origin(node.args[0])
        require(not flipped and kind(node) == "bmm")
        grad, values = node.args
        require(not _zeroes_padding(grad))
        require(self.grad is None or _origin(self.grad) == _origin(grad))
        require(self.value is None or _are_transposes(self.value, values))
        self.grad = self.grad or grad
        if self.value is None:  # As in a pass that is repeated only for its saved values.
            self.value, flipped = _origin(values)
            require(flipped)
        for step, before in zip(self.steps[:0:-1], self.steps[-2::-1]):
            if self.padding and kind(step) in ("mul", "div"):  # Its gradient must not see padding.
                others = (x for x in step.all_input_nodes if _origin(x)[0] is not before)
                require(not any(map(shape, others)))
            if kind(step) not in ("add", "sub") and "fills" not in step.meta:
                readers = _readers(slopes)
                require(len(readers) == 1 and _undoes(readers[0], slopes, step, before))
                slopes = readers[0]
        for node in _readers(slopes):
            require(kind(node) == "bmm")
            if _origin(node.args[0]) == (slopes, False) and self.of_query is None:
                require(_are_transposes(node.args[1], self.keys))
                self.of_query = node
            else:
                require(_origin(node.args[1]) == (slopes, False) and self.of_keys is None)
                require(_are_transposes(node.args[0], self.query))
                self.of_keys = node


def _undoes(node: Any, grad: fx.Node, step: Any, before: fx.Node) -> bool:
    """Whether a node takes `grad` back through a step, to the scores `before` it."""

    def roles(of: Any, carried: fx.Node) -> list[Any]:
        return [None if _origin(x) == (carried, False) else _origin(x) for x in of.args]

    if not isinstance(node.meta.get("spec"), Spec) or shape(node) != shape(step) or node.kwargs:
        return False
    name, backward, forward = kind(step), roles(node, grad), roles(step, before)
    if name == "tanh":
        return kind(node) == "tanh_backward" and backward == [None, (step, False)]
    if name in ("where", "masked_fill") and kind(node) == name:
        other = 2 if None in forward[:2] else 1
        return filled_with(node.args[other]) == 0 and all(
            backward[n] == forward[n] for n in range(3) if n != other
        )
    commuted = forward[::-1] if name == "mul" else forward
    return name in ("mul", "div") and kind(node) == name and backward in (forward, commuted)


def fuse_written(softmax: fx.Node, pays: Callable[..., bool]) -> None:
    """Replaces the products around a softmax, if then nothing needs its squares any more."""
    try:
        match = _Match(softmax)
        factors: list[Any] = [match.query, match.keys, match.value]
        of = torch.promote_types(_narrowest(match.query), _narrowest(match.keys))
        of = torch.promote_types(of, dtype(match.result or match.grad))
        require(all(all(shape(x)) for x in factors) and pays(match.scores, of))
        formula = Reader(softmax, match.path).term(match.path[-1])
        options = {"empty_is_nan": softmax.target is aten._softmax.default, "keep": match.keep}
        scoring, leaves = scoring_and_leaves(formula, match.scores, **options)
        products = [match.of_query, match.of_keys, match.of_value]
        gradients: dict[int, Any] = {n: node for n, node in enumerate(products) if node}
        first = min(gradients.values(), default=None)
        alpha = match.path[0].kwargs.get("alpha", 1)
        require(first is None or (alpha and match.value < first and match.grad < first))
    except Opaque:
        return

    def entering(x: Any, side: str, edit: Editor) -> fx.Node:
        x = edit.cast(edit.reshape(x, (*match.scores[:-2], *shape(x)[-2:])), of)
        if side not in match.padding:
            return x
        padding = edit.reshape(match.padding[side], (shape(x)[-2], 1))
        return edit.like(aten.masked_fill.Scalar, x, padding, 0)

    def leaving(node: Any, x: fx.Node, edit: Editor) -> None:
        node.replace_all_uses_with(edit.cast(edit.reshape(x, shape(node)), dtype(node)))

    edit = Editor(min(node for node in (match.result, first) if node))
    factors[1] = edit.transpose(factors[1])
    sides = zip(factors, ("rows", "columns", "columns"))
    args: Any = (*(entering(x, side, edit) for x, side in sides), leaves, scoring)
    stream: Any = {} if match.stream is None else {"stream": match.stream}
    if match.result is not None:
        spec = Spec((*match.scores[:-1], shape(match.value)[-1]), of)
        fused = edit.add(fused_attention, spec, *args)
        fused.meta.update(stream)
        leaving(match.result, fused, edit)
    if first is not None:
        edit, wanted = Editor(first), list(gradients)
        specs = [args[number].meta["spec"] for number in wanted]
        grad = entering(match.grad, "rows", edit)
        found = edit.add(pullback, specs, fused_attention, args, {}, [grad], wanted)
        found.meta.update(stream)
        for position, (number, node) in enumerate(gradients.items()):
            x = edit.add(operator.getitem, specs[position], found, position)
            if number == 1:
                x = edit.transpose(x)
            if number < 2 and alpha != 1:  # Autograd applies it after the product.
                x = edit.like(aten.div.Tensor, x, alpha)
            leaving(node, x, edit)
