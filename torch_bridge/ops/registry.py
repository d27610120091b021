"""The one table from ATen operators to JAX rules, and to decompositions of our own."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from torch_bridge.ir.schemas import overloads
from torch_bridge.targets import Kernel

Operator = Any  # A torch OpOverload, or a plain function that a pass puts in a graph.
Function = TypeVar("Function", bound=Callable[..., Any])


class Rule(NamedTuple):
    """One way to lower an operator, and the test of whether it takes a call."""

    lower: Callable[..., Any]
    takes: Callable[..., bool] | None


_RULES: dict[tuple[Operator, Kernel | None], Rule] = {}  # None stands for the generic rule.
_DECOMPOSITIONS: dict[Operator, Callable[..., Any]] = {}
REPLACED: set[Operator] = set()  # Their rule is a user's, so passes leave their nodes alone.
_revision = 0


def rule(
    *operators: Any, supports: Callable[..., bool] | None = None, kernel: Kernel | None = None
) -> Callable[[Function], Function]:
    """Register `function(ctx, *args, **kwargs)` as the lowering of the operators.

    The function gets a `Context` and then every argument of the operator's schema, defaults
    filled in: keyword-only ones by keyword, the others by position. Tensors are JAX arrays. The
    lowering casts what it returns to the dtypes that torch gives.

    `supports(*args, **kwargs)` sees the call at capture, with torch tensors that have no data. If
    it says no, the call is decomposed, or runs on the host. A rule that names a `kernel` comes
    before the generic one on the targets that list it. Its `supports` is asked when the call is
    lowered, with the rule's own arguments.
    """

    def register(function: Function) -> Function:
        global _revision
        _revision += 1
        for operator in operators:
            for overload in overloads(operator):
                _RULES[overload, kernel] = Rule(function, supports)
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


def has_rule(operator: Operator, args: Any, kwargs: Any) -> bool:
    """Whether a generic rule takes this call."""
    found = _RULES.get((operator, None))
    return found is not None and (found.takes is None or found.takes(*args, **kwargs))


def apply_rule(operator: Operator, ctx: Any, args: Any, kwargs: Any) -> Any:
    """Lower a call by a user's rule, else the target's first kernel that takes it, else ours."""
    for kernel in () if operator in REPLACED else ctx.target.kernels:
        found = _RULES.get((operator, kernel))
        if found is not None and (found.takes is None or found.takes(ctx, *args, **kwargs)):
            return found.lower(ctx, *args, **kwargs)
    return _RULES[operator, None].lower(ctx, *args, **kwargs)


def own_decomposition(operator: Operator) -> Callable[..., Any] | None:
    """The decomposition registered here, if any."""
    return _DECOMPOSITIONS.get(operator)


def revision() -> int:
    """A number that grows with every new rule, so that programs made without it are dropped."""
    return _revision
