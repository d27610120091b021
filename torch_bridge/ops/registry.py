"""What a rule is given, and the one table from operators to rules and to our decompositions."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from torch_bridge.errors import BridgeError, BridgeIndexError
from torch_bridge.ir.schemas import overloads
from torch_bridge.targets import Kernel, Target
from torch_bridge.xla.status import Condition, Status

Operator = Any  # A torch OpOverload, or a plain function that a pass puts in a graph.
Function = TypeVar("Function", bound=Callable[..., Any])


@dataclasses.dataclass
class Context:
    """The first argument of every rule."""

    target: Target
    out: Any  # A ShapeDtypeStruct for each result, nested as the operator returns them.
    where: str  # The user's source line.
    status: Status
    _key: Callable[[], jax.Array]
    lower: Callable[..., list[Any]]  # lower(graph, inputs, status), for those that hold graphs.

    @property
    def shape(self) -> tuple[Any, ...]:
        """The shape of the first result."""
        return jax.tree.leaves(self.out)[0].shape

    @property
    def dtype(self) -> np.dtype:
        """The dtype of the first result."""
        return jax.tree.leaves(self.out)[0].dtype

    @property
    def precision(self) -> jax.lax.Precision:
        """The precision of float32 matrix products, after torch's setting."""
        return self.target.precisions[self.target.matmul_precision]

    def precision_for(self, dtype: Any) -> jax.lax.Precision:
        """The precision of a product whose factors have this dtype."""
        return self.target.exact_precisions.get(np.dtype(dtype).name, self.precision)

    def at(self, setting: str) -> "Context":
        """The context of products that another of torch's settings governs."""
        return dataclasses.replace(
            self, target=dataclasses.replace(self.target, matmul_precision=setting)
        )

    def has(self, kernel: Kernel) -> bool:
        """Whether the target wants this way of computing."""
        return kernel in self.target.kernels

    def key(self) -> jax.Array:
        """The random key of this node."""
        return self._key()

    def check(
        self, ok: Any, message: str, value: Any = 0, error: type[BridgeError] = BridgeError
    ) -> None:
        """Make the call raise unless all of `ok` holds. The scalar `value` fills "{}"."""
        if self.target.checks:
            self.status.require(Condition(message, self.where, error), jnp.all(ok), value)

    def check_range(self, index: Any, low: Any, high: Any, message: str) -> None:
        """Make the call raise an IndexError unless `low <= index < high` everywhere."""
        if self.target.checks and 0 not in jnp.shape(index):
            index = jnp.asarray(index).astype(int)
            least, most = jnp.min(index), jnp.max(index)
            culprit = jnp.where(least < low, least, most)
            self.check((least >= low) & (most < high), message, culprit, BridgeIndexError)

    def guard(self, observed: Any, expected: Any, ok: Any = None) -> None:
        """Valid only if the scalar `observed` is what capture saw; else the call is redone.

        Every rule whose result's shape depends on values has to call this. `ok` replaces the
        test for equality.
        """
        condition = Condition("a value is {}", self.where, None, expected)
        self.status.require(condition, observed == expected if ok is None else ok, observed)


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


def namesakes(module: Any, names: str) -> dict[str, Callable[..., Any]]:
    """The functions of JAX that have these operators' names."""
    return {name: getattr(module, name) for name in names.split()}


def elementwise(table: Mapping[str, Any], lower: Callable[..., Any], **options: Any) -> None:
    """Register `lower(function, ctx, ...)` for each name of a table, and its twin in prims."""
    for name, function in table.items():
        rule(name, f"prims::{name}", **options)(functools.partial(lower, function))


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


def apply_rule(operator: Operator, ctx: Context, args: Any, kwargs: Any) -> Any:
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
