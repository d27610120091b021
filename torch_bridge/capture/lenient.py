"""torch's record of what a trace assumes, less what a padded graph can do without.

Each guard that is left out lets one program serve more sizes.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

import sympy

from torch_bridge.compat import torch_symbolic

_DEEPEST = 8  # Frames between a question and the function that asks it.


class LenientShapeEnv(torch_symbolic.ShapeEnv):
    """It differs from torch's in two ways.

    torch asks about the sizes 0 and 1 to take short cuts, and names the answer that is always safe.
    It gets that answer.

    A graph has no strides. So what torch learns while it lays a result out is only noted in
    `layout_facts`, which count if the model turns out to depend on the layout.
    """

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        self.where: Callable[[], str] = str  # The line that is running.
        self.fixed_at: dict[Any, str] = {}  # By symbol, the line of its last guard of equality.
        self.layout_facts: dict[Any, bool] = {}
        self.true_values: dict[Any, Any] = {}  # By symbol. torch may have been told another.

    def true_value(self, sym_node: Any) -> Any:
        """That of a symbolic number in the call that is captured."""
        return sym_node.pytype(sym_node.expr.xreplace(self.true_values))

    def evaluate_expr(self, *args: Any, **kwargs: Any) -> Any:
        count = len(self.guards)
        answer = super().evaluate_expr(*args, **kwargs)
        for guard in self.guards[count:]:
            if isinstance(guard.expr, sympy.Eq):
                self.fixed_at.update(dict.fromkeys(guard.expr.free_symbols, self.where()))
        return answer

    def evaluate_sym_node(self, sym_node: Any, *args: Any, **kwargs: Any) -> Any:
        if sym_node.pytype is bool and sym_node.hint is not None and _is_laying_out():
            self.layout_facts[sym_node.expr] = bool(sym_node.hint)
            return sympy.sympify(bool(sym_node.hint))
        is_short_cut = sym_node.pytype is bool and _is_asked_for_a_short_cut()
        safe = bool(sym_node.hint) if is_short_cut else kwargs.get("fallback_value")
        if safe is not None:
            condition = sym_node.expr
            sizes = [s for s in condition.free_symbols if self.var_to_range[s].lower in (0, 1)]
            if sizes and _for_larger(condition, frozenset(sizes)) == safe:
                self.layout_facts.update({condition: safe} if is_short_cut else {})
                return sympy.sympify(safe)
        return super().evaluate_sym_node(sym_node, *args, **kwargs)


def _is_laying_out() -> bool:
    frame: Any = sys._getframe(2)
    for _ in range(_DEEPEST):
        if frame.f_code.co_qualname in _LAYING_OUT:
            return str(frame.f_globals["__name__"]).startswith(("torch.", "torch_bridge."))
        if (frame := frame.f_back) is None:
            break
    return False


def _is_asked_for_a_short_cut() -> bool:
    """Whether C++ asks, from where the answer for larger sizes is right for 0 and 1 too."""
    frame: Any = sys._getframe(2)
    while frame.f_globals is vars(torch_symbolic.sym_node):
        frame = frame.f_back
    return frame.f_code.co_qualname in _TAKING_SHORT_CUTS


_TAKING_SHORT_CUTS = {"Interceptor._reshape", *torch_symbolic.TAKING_SHORT_CUTS}
_LAYING_OUT = {"Recorder.blank", *torch_symbolic.LAYING_OUT}


@functools.lru_cache(maxsize=4096)
def _for_larger(condition: Any, sizes: frozenset[Any]) -> Any:
    """A condition with each of these sizes at least 2. sympy reduces it if that decides it."""
    larger = {size: sympy.Dummy(integer=True, positive=True) + 1 for size in sizes}
    sides = condition.xreplace(larger)
    if isinstance(sides, sympy.Rel):
        return sides.func(sympy.expand(sides.lhs - sides.rhs), 0)
    return sides


def viewed(x: Any, sizes: Any) -> Any:
    """The result of `view`. torch's own has sizes such as `n // (n // 4)`, and guards on each."""
    shape = torch_symbolic.infer_size(sizes, x.numel())
    strides = torch_symbolic.view_strides(x.shape, x.stride(), shape)
    if strides is None:
        raise RuntimeError("view size is not compatible with the tensor's size and stride")
    return x.as_strided(shape, strides, x.storage_offset())
