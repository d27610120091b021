"""Foresees whether the pass `attention` can fuse the functions of a `flex_attention`.

Either answer gives the same result. A test holds these tables against that pass.
"""

import math
from collections.abc import Sequence

from torch import fx

from torch_bridge.capture.values import concrete
from torch_bridge.ir.graph import Spec, ancestors

_VIEWS = {
    "alias", "clone", "detach", "expand", "permute", "squeeze", "t", "transpose", "unsqueeze",
    "view", "_unsafe_view", "_to_copy",
}  # fmt: skip
_ON_ANY = _VIEWS | {
    "abs", "add", "neg", "rsub", "sub", "where", "masked_fill", "eq", "ne", "lt", "le", "gt", "ge",
    *(f"{kind}_{op}" for kind in ("bitwise", "logical") for op in ("and", "or", "not")),
    "full", "ones", "zeros",
}  # fmt: skip
_ON_FLOATS = _ON_ANY | {"mul", "div", "tanh", "maximum", "clamp_min"}
# The arguments by which the scores may enter a step.
_STEPS = {
    **dict.fromkeys([*_VIEWS, "sub", "div", "tanh", "masked_fill"], (0,)),
    **{"add": (0, 1), "mul": (0, 1), "where": (1, 2)},
}
_WITHOUT_GRADIENT = {"maximum": (0, 1), "clamp_min": (0,)}


def _name(node: fx.Node) -> str:
    return getattr(node.target, "__name__", "").partition(".")[0]


def _sizes(node: fx.Node) -> list[int]:
    spec = node.meta["spec"]
    return list(map(concrete, spec.shape)) if isinstance(spec, Spec) else []


def is_formula(
    nodes: Sequence[fx.Node], scores: fx.Node, changed: fx.Node, mask: fx.Node, trains: bool,
    learns: bool,
) -> bool:  # fmt: skip
    """Whether the `nodes` that give `changed` and `mask` take no more memory than they are given.

    `trains` says if the scores need a gradient, and `learns` if a captured tensor does.
    """
    square, inner = sorted(_sizes(scores)[2:]), set(nodes)
    needed = ancestors([changed, mask], lambda node: node not in inner)
    if any(math.prod(_sizes(x)) >= math.prod(square) for x in needed - inner - {scores}):
        return True
    steps, path = _STEPS if trains else _STEPS | _WITHOUT_GRADIENT, {scores}
    for node in sorted(needed & inner):
        name = _name(node)
        if name.startswith("new_") or name.endswith("_like"):
            continue
        given = [at for at, x in enumerate(node.args) if isinstance(x, fx.Node) and x in path]
        if not path.isdisjoint(node.all_input_nodes):
            path.add(node)
            if len(given) != 1 or given[0] not in steps.get(name, ()):
                return False
        if sorted(_sizes(node)[-2:]) == square:
            is_float = node.meta["spec"].dtype.is_floating_point
            if name not in (_ON_FLOATS if is_float else _ON_ANY):
                return False
    return changed in path and not learns
