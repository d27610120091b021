"""Sizes and numbers of one capture as torch's symbols, and all that torch assumed about them."""

import contextlib
from collections.abc import Iterator
from typing import Any

import sympy
import torch

from torch_bridge.capture.lenient import LenientShapeEnv, viewed
from torch_bridge.compat import torch_symbolic
from torch_bridge.errors import Untraceable
from torch_bridge.ir.expressions import Expression, holds
from torch_bridge.ir.graph import SYMBOLIC

_CLASSES = {
    "+": "Add",
    "*": "Mul",
    "/": "IntTrueDiv FloatTrueDiv",
    "//": "FloorDiv CleanDiv",
    "%": "Mod PythonMod",
    "**": "Pow PowByNatural FloatPow",
    "==": "Equality",
    "!=": "Unequality",
    "<": "StrictLessThan",
    "<=": "LessThan",
    ">": "StrictGreaterThan",
    ">=": "GreaterThan",
    "and": "And",
    "or": "Or",
    "not": "Not",
    "abs": "Abs",
    "ceil": "CeilToInt ceiling",
    "float": "ToFloat",
    "floor": "FloorToInt floor",
    "log2": "OpaqueUnaryFn_log2",
    "max": "Max",
    "min": "Min",
    "round": "RoundToInt",
    "sqrt": "OpaqueUnaryFn_sqrt",
    "trunc": "TruncToInt",
}
_OPERATIONS = {kind: name for name, kinds in _CLASSES.items() for kind in kinds.split()}
_VIEWS = (torch.ops.aten.view.default, torch.ops.aten._unsafe_view.default)
_SETTINGS = {"allow_scalar_outputs": False, "allow_dynamic_output_shape_ops": False}


class Symbols:
    """`point` has each symbol's value in the call that is captured, and `sizes` its stand-in.

    With `pads`, the graph is going to be padded. Then sizes that depend on values become symbols
    too, and with `items` so do the numbers that Python takes out of tensors. With `generic`, torch
    is told that sizes of 0 and 1 are 2, so the trace may turn out not to be valid for this call.
    """

    def __init__(self, pads: bool = False, items: bool = False, generic: bool = False) -> None:
        self.pads, self.items, self._generic = pads, items, generic
        self.is_true = True  # Whether torch has been told each symbol's true value.
        self.point: dict[str, Any] = {}
        self.sizes: dict[str, Any] = {}
        self.names: dict[Any, str] = {}  # By sympy's symbol.
        self.reads_layouts = False  # Whether strides could change what the model computes.
        self.counts: set[str] = set()  # Those that are sizes, and may be 0.
        self.shape_env: Any = LenientShapeEnv(**_SETTINGS) if pads else None

    def add(self, name: str, value: float, least: int | None) -> Any:
        """A new symbol for a size of at least `least`, or for None any number."""
        env = self.shape_env = self.shape_env or torch_symbolic.ShapeEnv(**_SETTINGS)
        source = torch_symbolic.ConstantSource(f"size{len(self.names)}")
        hint = max(value, 2) if self._generic and least is not None else value
        self.is_true &= hint == value
        symbol = env.create_symbol(
            hint, source, torch_symbolic.DimDynamic.DYNAMIC, None, bool(least) or None, least != 2
        )
        if least in (0, 1):
            env.constrain_symbol_range(symbol, least, torch_symbolic.UNBOUNDED)
        if self.pads:
            env.true_values[symbol] = sympy.sympify(value)
        self.counts.update([name] if least == 0 else [])
        wrap = env.create_symfloatnode if isinstance(value, float) else env.create_symintnode
        self.names[symbol], self.point[name] = name, value
        self.sizes[name] = wrap(symbol, hint=hint)
        return self.sizes[name]

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        """Some composite operators take symbolic sizes only in their Python form.

        And autograd has to repeat a view that is written to, and not go by its strides.
        """
        with contextlib.ExitStack() as modes:
            if self.shape_env:
                modes.enter_context(torch_symbolic.python_dispatcher())
            if self.pads:
                modes.enter_context(torch_symbolic.replaying_views(True))
            yield

    def result_of(self, operator: Any, args: Any, kwargs: Any) -> Any:
        """An operator on tensors without data."""
        if self.pads and operator in _VIEWS:
            return viewed(*args)
        return operator(*args, **kwargs)

    def term(self, size: Any) -> Any:
        """A symbolic number in sympy's form, with the equalities that torch has found applied."""
        return self.shape_env.replace(size.node.expr)

    def expression(self, size: Any) -> Expression:
        """The same for a number or a symbolic one, in our form."""
        return self.convert(self.term(size)) if isinstance(size, SYMBOLIC) else size

    def facts(self) -> list[Any]:
        """sympy's conditions for the capture so far to be valid, in the order that they arose."""
        if (env := self.shape_env) is None:
            return []
        facts = [guard.expr for guard in env.guards]
        facts += [item.expr for items in env.deferred_runtime_asserts.values() for item in items]
        if self.reads_layouts:
            facts += [fact if held else ~fact for fact, held in env.layout_facts.items()]
        for symbol in self.names:  # Some of torch's checks narrow a symbol and leave no guard.
            bounds = env.var_to_range[symbol]
            if bounds.lower.is_Integer:
                facts.append(symbol >= bounds.lower)
            if bounds.upper.is_Integer:
                facts.append(symbol <= bounds.upper)
            facts.append(sympy.Eq(symbol, env.replace(symbol)))
        return facts

    def are_valid(self) -> bool:
        """Whether the capture is valid for the call that was captured."""
        return self.is_true or all(holds(self.convert(fact), self.point) for fact in self.facts())

    def specialised(self) -> dict[str, str]:
        """The symbols of which the code has read the very value, each with the reason in words."""
        found = {}
        for fact in self.facts():
            if isinstance(fact, sympy.Eq) and fact.lhs in self.names and fact.rhs.is_Number:
                where = self.shape_env.fixed_at.get(fact.lhs, "some line")
                found[self.names[fact.lhs]] = f"the code at {where} needs its value"
        return found

    def convert(self, term: Any) -> Expression:
        """A term of sympy's in our form."""
        if term in (sympy.true, sympy.false) and not term.is_Number:
            return bool(term)
        if term.is_Integer or term.is_Float:
            return int(term) if term.is_Integer else float(term)
        if term.is_Rational:
            return ["/", term.p, term.q]
        if term in self.names:
            return self.names[term]
        kind = type(term).__name__
        if kind not in _OPERATIONS:
            raise Untraceable(f"the model computes {term} from a dynamic size, which has no form")
        return [_OPERATIONS[kind], *map(self.convert, term.args)]
