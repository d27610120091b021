"""Undoes a loop over pieces of the first axis, which on a mesh would move them between devices."""

import contextlib
import itertools
import math
import operator
from typing import Any

from torch import fx

from torch_bridge.ir.graph import Spec, describe, pruned
from torch_bridge.passes.editing import Editor, dtype, is_pointwise, named, shape
from torch_bridge.passes.masks import Opaque, kind, require

Pieces = tuple[Any, ...]


def rejoin_pieces(graph: fx.Graph, weights: Any = ()) -> fx.Graph:
    """Does elementwise work at once that the model does piece by piece, and then joins."""
    joins = [node for node in graph.nodes if kind(node) == "cat" and node.args[1] == 0]
    known: dict[Pieces, fx.Node] = {}
    for node in joins:
        with contextlib.suppress(Opaque, RecursionError):
            whole = _whole(tuple(node.args[0]), Editor(node), known)
            require(whole.meta["spec"] == node.meta["spec"])
            node.replace_all_uses_with(whole)
    return pruned(graph) if known else graph


def _cut_from(pieces: Pieces) -> Any:
    """The node that these are all the pieces of, in order, or None."""
    starts = [0, *itertools.accumulate(shape(piece)[0] for piece in pieces)]
    source = pieces[0].args[0]
    if all(x.target is operator.getitem and x.args == (source, n) for n, x in enumerate(pieces)):
        is_split = kind(source) in ("split", "split_with_sizes") and named(source)["dim"] == 0
        source = source.args[0] if is_split else None
    elif not all(
        kind(x) == "slice" and x.args[:3] == (source, 0, start) and x.args[4] == 1
        for x, start in zip(pieces, starts)
    ):
        return None
    return source if source is not None and shape(source)[0] == starts[-1] else None


def _whole(pieces: Pieces, edit: Editor, known: dict[Pieces, fx.Node]) -> fx.Node:
    """The pieces as one node. `known` has those that have been joined."""
    if pieces in known:
        return known[pieces]
    require(len(set(pieces)) == len(pieces) > 1 and all(x.args and shape(x) for x in pieces))
    if (source := _cut_from(pieces)) is not None:
        return known.setdefault(pieces, source)
    first, name = pieces[0], kind(pieces[0])
    resizes = name in ("view", "expand")
    sums = name == "sum" and all(
        dim % len(shape(first.args[0])) for dim in named(first).get("dim") or [0]
    )
    require((resizes or sums or is_pointwise(first)) and "stream" not in first.meta)
    forms = {
        (
            x.target,
            shape(x)[1:],
            dtype(x),
            describe((x.args[: 1 if resizes else None], x.kwargs), lambda _: 0),
        )
        for x in pieces
    }
    require(len(forms) == 1 and not any(isinstance(x, fx.Node) for x in first.kwargs.values()))
    args = list(first.args)
    for place, given in enumerate(args):
        if isinstance(given, fx.Node):
            column = tuple(x.args[place] for x in pieces)
            is_broadcast = len(shape(given)) < len(shape(first)) or shape(given)[:1] == (1,)
            if len(set(column)) > 1 or not (is_broadcast and is_pointwise(first)):
                require(all(shape(x)[:1] == shape(y)[:1] for x, y in zip(column, pieces)))
                require(name in ("view", "sum") or len(shape(given)) == len(shape(first)))
                args[place] = _whole(column, edit, known)
    require(args != list(first.args))
    sizes = (sum(shape(x)[0] for x in pieces), *shape(first)[1:])
    # The pieces of anything larger than what was cut may be there to save memory.
    require(0 < math.prod(sizes) <= max((math.prod(shape(x)) for x in known.values()), default=0))
    args[1:] = [list(sizes)] if resizes else args[1:]
    known[pieces] = edit.add(first.target, Spec(sizes, dtype(first)), *args, **first.kwargs)
    return known[pieces]
