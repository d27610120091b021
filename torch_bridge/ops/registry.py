"""The one table from ATen operators to JAX rules, and to decompositions of our own."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

from torch_bridge.ir.schemas import overloads

Operator = Any  # A torch OpOverload, or a plain function that a pass puts in a graph.
Function = TypeVar("Function", bound=Callable[..., Any])


@dataclasses.dataclass(frozen=True)
class Rule:
    """One way to lower an operator."""

    lower: Callable[..., Any]
    supports: Callable[..., bool] | None = None
    override: Callable[..., bool] | None = None


_RULES: dict[Operator, list[Rule]] = {}
_DECOMPOSITIONS: dict[Operator, Callable[..., Any]] = {}
REPLACED: set[Operator] = set()  # Their rule is a user's, so passes leave their nodes alone.
_revision = 0


def rule(
    *operators: Any,
    supports: Callable[..., bool] | None = None,
    override: Callable[..., bool] | None = None,
) -> Callable[[Function], Function]:
    """Register `function(ctx, *args, **kwargs)` as the lowering of the operators.

    The function gets a `Context` and then every argument of the operator's schema, defaults
    filled in: keyword-only ones by keyword, the others by position. Tensors are JAX arrays. The
    lowering casts what it returns to the dtypes that torch gives.

    `supports(*args, **kwargs)` sees the call at capture, with torch tensors that have no data. If
    it says no, the call is decomposed, or runs on the host. `override(ctx, *args, **kwargs)` marks
    a rule that replaces the generic one only when it says yes, such as a platform's kernel.
    """

    def register(function: Function) -> Function:
        global _revision
        _revision += 1
        for operator in operators:
            for overload in overloads(operator):
                _RULES.setdefault(overload, []).insert(0, Rule(function, supports, override))
        return function

    return register


def decomposition(*operators: Any) -> Callable[[Function], Function]:
    """Register a PyTorch function that expresses the operators by others.

    It runs at capture, where there is no rule, in preference to PyTorch's own decomposition. It
    gets its arguments as a rule does, and may return NotImplemented.
    """

    def register(function: Function) -> Function:
        for operator in operators:
            _DECOMPOSITIONS.update(dict.fromkeys(overloads(operator), function))
        return function

    return register


def _generic(operator: Operator) -> Rule | None:
    return next((rule for rule in _RULES.get(operator, ()) if rule.override is None), None)


def has_rule(operator: Operator, args: Any, kwargs: Any) -> bool:
    """Whether a rule takes this call."""
    found = _generic(operator)
    return found is not None and (found.supports is None or found.supports(*args, **kwargs))


def choose_rule(operator: Operator, ctx: Any, args: Any, kwargs: Any) -> Callable[..., Any]:
    """The newest override that wants this call, or else the newest generic rule."""
    for candidate in _RULES[operator]:
        if candidate.override is not None and candidate.override(ctx, *args, **kwargs):
            return candidate.lower
    generic = _generic(operator)
    assert generic is not None
    return generic.lower


def own_decomposition(operator: Operator) -> Callable[..., Any] | None:
    """The decomposition registered here, if any."""
    return _DECOMPOSITIONS.get(operator)


def revision() -> int:
    """A number that grows with every new rule, so that programs made without it are dropped."""
    return _revision
