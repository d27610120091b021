"""The table from operators to their masking rules."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

import torch

from torch_bridge.ir.schemas import overloads

Function = TypeVar("Function", bound=Callable[..., Any])
EVERY = object()


class Rule(NamedTuple):
    """See `masks`."""

    rewrite: Callable[..., Any]
    along: Any


class Masked(NamedTuple):
    """A call with the same gradients as the one that it stands for, once the padding's are zero."""

    operator: Any
    args: Any
    kwargs: Mapping[str, Any] = {}
    factor: Any = None  # If the first operand was multiplied by one, its gradient has to be too.


RULES: dict[Any, Rule] = {}
# For the operators that capture keeps whole: `(builder, operator, *args, **kwargs)` gives `Masked`.
WHOLE: dict[Any, Rule] = {}


def masks(
    *operators: Any, along: Any = EVERY, table: dict[Any, Rule] = RULES
) -> Callable[[Function], Function]:
    """Register `function(builder, *args, **kwargs)`, which gets arguments as a JAX rule does.

    Tensors are `Padded`, and symbolic numbers are terms. Axes of one size lie alike. Those that
    `along` names are in order: by default all, else a list of axes, the name of the argument that
    has them, or a function of the arguments by name. The function returns tensors, which are cut
    or extended to the room of the results, or else `Padded` ones.
    """

    def register(function: Function) -> Function:
        for operator in operators:
            table.update(dict.fromkeys(overloads(operator), Rule(function, along)))
        return function

    return register


def extreme(dtype: torch.dtype, largest: bool) -> Any:
    """The largest or the smallest number of a dtype."""
    if dtype.is_floating_point:
        return torch.inf if largest else -torch.inf
    if dtype == torch.bool:
        return largest
    return torch.iinfo(dtype).max if largest else torch.iinfo(dtype).min


def wide(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which torch adds up numbers of this one."""
    return torch.float32 if dtype.is_floating_point and dtype.itemsize < 4 else dtype
