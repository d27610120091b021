"""Reads the elementwise work on a square of scores, or on its mask, as a formula.

What spans both queries and keys is followed back to its sources, which are mostly one row or one
column. Those, and any square that is made in another way, are the formula's leaves.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from torch_bridge.capture.values import Evaluator
from torch_bridge.ir.graph import Spec, ancestors, constant
from torch_bridge.kernels.formula import COLUMN, ROW, SCORES, Term, cast, make, number, with_leaves
from torch_bridge.kernels.scoring import Scoring, scoring_of
from torch_bridge.ops.fused_attention import LARGEST_POSITION, MOST_SUMS
from torch_bridge.passes.editing import Editor, calls, dtype, shape

aten = torch.ops.aten
# Takes an operand of a node to one that broadcasts to the scores in the same way.
Place = Callable[[fx.Node], fx.Node]
COPIES = ("clone", "alias", "detach")
_VIEWS = ("view", "_unsafe_view", "unsqueeze", "squeeze")
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
_LOGIC = {f"{kind}_{op}": op for kind in ("bitwise", "logical") for op in ("and", "or", "not")}
_COMPARISONS = {"lt": "lt", "le": "le", "gt": "lt", "ge": "le", "eq": "eq", "ne": "eq"}
_MOST_NODES = 200  # Of one formula, in which a node that is used twice counts twice.


class Opaque(Exception):
    """A node cannot be part of a formula, or of another pattern that a pass looks for."""


def require(condition: Any) -> None:
    """Give the pattern up unless this holds."""
    if not condition:
        raise Opaque


def kind(node: Any) -> str:
    """The name of a node's ATen operator, if a built-in rule lowers it."""
    is_aten = calls(node, getattr(node, "target", None)) and hasattr(node.target, "overloadpacket")
    return (
        node.target.overloadpacket.__name__ if is_aten and node.target.namespace == "aten" else ""
    )


def filled_with(node: Any) -> Any:
    """The number that a node is made of, or the number itself. Otherwise None."""
    name = kind(node).removeprefix("new_").removesuffix("_like")
    if name in ("full", "scalar_tensor"):
        return node.args[-1]
    return {"zeros": 0, "ones": 1}.get(name) if isinstance(node, fx.Node) else node


def axis_order(node: Any) -> list[int] | None:
    """The axes of its argument in the order in which a node has them, if it only moves them."""
    if kind(node) not in ("t", "transpose", "permute") or (rank := len(shape(node))) < 2:
        return None
    if kind(node) == "permute":
        return [dim % rank for dim in node.args[1]]
    order, (one, other) = list(range(rank)), node.args[1:] or (0, 1)
    order[one], order[other] = order[other], order[one]
    return order


def reshapes(node: Any) -> bool:
    """Whether a node has the elements of its argument, in the same order."""
    if order := axis_order(node):
        moved = [axis for axis in order if shape(node.args[0])[axis] != 1]
        return moved == sorted(moved)
    return kind(node) in _VIEWS and dtype(node) == dtype(node.args[0])


def regrouped(node: Any) -> Any:
    """The node with the same matrices that this one is made from by reshapes, or None."""
    source = node
    while reshapes(source):
        if shape(source := source.args[0])[-2:] == shape(node)[-2:]:
            return source
    return None


def flips(node: Any) -> bool:
    """Whether a node swaps the last two axes."""
    order = axis_order(node)
    return order is not None and [*order[:-2], order[-1], order[-2]] == sorted(order)


def _name(of: torch.dtype) -> str:
    if of not in (torch.bool, *_FLOATS, *_INTEGERS):
        raise Opaque
    return "int32" if of in _INTEGERS else str(of).removeprefix("torch.")


def _number(value: Any, of: torch.dtype) -> Term:
    """A number as a tensor of a dtype holds it."""
    name = _name(of)
    held = torch.tensor(value, dtype=torch.float64, device="cpu").to(of).item()
    if of in _INTEGERS and not (held == value and abs(value) < LARGEST_POSITION):
        raise Opaque
    return number(held, name)


def known_value(node: fx.Node) -> torch.Tensor | None:
    """A node's value, if it depends on no input."""
    sources = ancestors([node], lambda source: False)
    if any(n.target is not constant and (not kind(n) or "stream" in n.meta) for n in sources):
        return None
    try:
        return Evaluator(None, None, torch.device("cpu"))(node, "")
    except (RuntimeError, IndexError):  # The program reports it, with its line.
        return None


class Reader:
    """Reads one formula, and puts the nodes of its leaves before `at`.

    `path` has the nodes that depend on the scores, if any do. The first is their product.
    """

    def __init__(self, at: fx.Node, path: Sequence[fx.Node] = ()) -> None:
        self._edit, self._path, self._count = Editor(at), path, 0

    def term(self, node: fx.Node, place: Place = lambda node: node) -> Term:
        """A node as a term, whose leaves have nodes for keys."""
        if node in self._path[:1]:
            return self._product(node, place)
        if (fill := filled_with(node)) is not None:
            return _number(fill, dtype(node))
        self._count += 1
        square = min((1, 1, *shape(node))[-2:]) > 1
        if (square or node in self._path) and self._count < _MOST_NODES:
            try:
                return self._view(node, place) or self._elementwise(node, place)
            except Opaque:
                pass
        if node in self._path or (square and dtype(node) in _INTEGERS):
            raise Opaque  # The booleans that are made from a square of integers take less room.
        return leaf(place(node)) if square else _line(place(node))

    def _view(self, node: Any, place: Place) -> Term | None:
        name, edit = kind(node), self._edit
        source: Any = node.args[0] if node.args else None

        def sliced(x: fx.Node) -> fx.Node:
            axis = node.args[1] % len(shape(node)) - len(shape(node))
            if -axis > len(sizes := list(shape(x))) or sizes[axis] == 1:
                return x
            sizes[axis] = shape(node)[axis]
            return edit.add(node.target, Spec(tuple(sizes), dtype(x)), x, axis, *node.args[2:])

        def flipped(x: fx.Node) -> fx.Node:
            return edit.transpose(edit.reshape(x, (1,) * (2 - len(shape(x))) + shape(x)))

        def spread(x: fx.Node) -> fx.Node:
            sizes = (1,) * (len(shape(source)) - len(shape(x))) + shape(x)
            if math.prod(sizes[:-2]) == 1:
                return edit.reshape(x, sizes[-2:])
            whole = (*shape(source)[:-2], *sizes[-2:])
            if whole != sizes:
                x = edit.add(aten.expand.default, Spec(whole, dtype(x)), x, list(whole))
            return edit.reshape(x, (*shape(node)[:-2], *sizes[-2:]))

        if name in (*COPIES, "expand") or (name == "repeat" and _repeats_only_ones(node)):
            return self.term(source, place)
        step = sliced if name == "slice" else flipped if flips(node) else None
        if found := regrouped(node):
            step, source = spread, found
        return step and self.term(source, lambda x: place(step(x)))

    def _product(self, node: fx.Node, place: Place) -> Term:
        if kind(node) == "bmm":
            return SCORES
        alpha, beta = (self._operand(node.kwargs[n], dtype(node), place) for n in ("alpha", "beta"))
        scores = make("mul", alpha.dtype, SCORES, alpha)
        if beta.value == 0:
            return scores
        bias = self._operand(node.args[0], dtype(node), place)
        return make("add", _name(dtype(node)), scores, make("mul", beta.dtype, bias, beta))

    def _operand(self, given: Any, of: torch.dtype, place: Place) -> Term:
        """An argument of arithmetic in a dtype. Narrow floats compute in float32."""
        wide = torch.promote_types(of, torch.float32) if of in _FLOATS else of
        if not isinstance(given, fx.Node):
            return _number(given, wide)
        if of in _INTEGERS and torch.promote_types(dtype(given), of) != of:
            raise Opaque
        return cast(self.term(given, place), _name(wide if dtype(given) in _FLOATS else of))

    def _elementwise(self, node: fx.Node, place: Place) -> Term:
        name, of, args = kind(node), dtype(node), node.args
        own = _name(of)
        # Rounding the scores would cost time. It matters only where a mask swallows them.
        exact = "float32" if node in self._path and of.itemsize < 4 else own

        def operands(of: torch.dtype, *given: Any) -> list[Term]:
            return [self._operand(x, of, place) for x in given]

        if name in _COMPARISONS:
            common = torch.result_type(*map(_blank, args))
            common = torch.int64 if common == torch.bool else common
            sides = [cast(x, _name(common)) for x in operands(common, *args)]
            sides = sides[::-1] if name in ("gt", "ge") else sides
            compared = make(_COMPARISONS[name], "bool", *sides)
            return make("not", "bool", compared) if name == "ne" else compared
        if of == torch.bool and (op := (_LOGIC | {"mul": "and", "add": "or"}).get(name)):
            return make(op, own, *operands(of, *args))
        if name == "_to_copy":
            return cast(self._operand(args[0], of, place), own)
        if name in ("where", "masked_fill"):
            condition, *cases = args if name == "where" else (*args[1:], args[0])
            return make("where", own, *operands(torch.bool, condition), *operands(of, *cases))
        if name in ("tril", "triu"):
            rows, columns = (self._places(shape(node)[axis], axis, place) for axis in (-2, -1))
            rows = make("add", "int32", rows, _number(args[1], torch.int64))
            kept = make("le", "bool", *((columns, rows) if name == "tril" else (rows, columns)))
            return make("where", own, kept, *operands(of, args[0], 0))
        if of not in (*_FLOATS, torch.int32, torch.int64):
            raise Opaque
        if name in ("add", "sub", "rsub") and node.kwargs.get("alpha", (*args, 1)[2]) == 1:
            left, right = operands(of, *(args[1::-1] if name == "rsub" else args[:2]))
            return make(
                "add", own, left, right if name == "add" else make("neg", right.dtype, right)
            )
        if name in ("neg", "abs"):
            return make(name, own, *operands(of, *args))
        if name == "clamp" and args[2] is None:
            name, args = "maximum", args[:2]
        name = "maximum" if name == "clamp_min" else name
        if name in ("mul", "div", "tanh", "maximum") and of in _FLOATS and not node.kwargs:
            return make(name, exact, *operands(of, *args))
        raise Opaque

    def _places(self, size: int, axis: int, place: Place) -> Term:
        places = self._edit.add(aten.arange.default, Spec((size,), torch.int64), size)
        return _line(place(self._edit.reshape(places, (size, 1) if axis == -2 else (1, size))))


def _blank(given: Any) -> Any:
    if not isinstance(given, fx.Node):
        return given
    return torch.empty(shape(given), dtype=dtype(given), device="meta")


def _repeats_only_ones(node: fx.Node) -> bool:
    pairs = zip(reversed(shape(node.args[0])), reversed(shape(node)))
    return all(before in (1, after) for before, after in pairs)


def leaf(node: fx.Node) -> Term:
    """A node as it is."""
    return Term("leaf", _name(dtype(node)), (node,))


def _line(node: fx.Node) -> Term:
    """A row or a column: as a number or as the positions if it is known to be that."""
    if (value := known_value(node)) is None:
        return leaf(node)
    first = value.flatten()[0].item()
    if (value == first).all():
        return _number(first, dtype(node))
    if dtype(node) in _INTEGERS:
        is_row = value.shape[-1] == 1 and value.ndim > 1
        along = value.mT if is_row else value
        if (along - first == torch.arange(along.shape[-1], device="cpu")).all():
            offset = _number(first, torch.int64)
            return make("add", "int32", ROW if is_row else COLUMN, offset)
    return leaf(node)


def scoring_and_leaves(
    formula: Term, scores: Sequence[int], **options: Any
) -> tuple[Scoring, list[fx.Node]]:
    """The last two arguments of `fused_attention`, for scores of some shape."""
    scoring = scoring_of(formula, *scores[-2:], **options)
    terms = scoring.formula, *scoring.visible
    if any(sum(x.op == "add" and x.dtype == "int32" for x in term) >= MOST_SUMS for term in terms):
        raise Opaque
    nodes = list(dict.fromkeys(term.args[0] for term in scoring.terms() if term.op == "leaf"))
    formula, *visible = (with_leaves(term, nodes.index) for term in terms)
    return dataclasses.replace(scoring, formula=formula, visible=tuple(visible)), nodes
