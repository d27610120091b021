"""`register_rule`: a user's JAX function as the meaning of a PyTorch operator."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
import torch
from jax import Array

import torch_bridge.ops  # noqa: F401  (The newest rule wins, so the built-in ones come first.)
from torch_bridge.compat import torch_private
from torch_bridge.errors import BridgeError
from torch_bridge.extension.composites import is_taken_apart, keep_whole
from torch_bridge.extension.routine import call_for, width_for
from torch_bridge.ir.schemas import overloads, schema_of
from torch_bridge.ops.registry import REPLACED, Context, rule


def register_rule(operator: Any, function: Callable[..., Any] | None = None) -> Any:
    """Compute `operator` by a JAX function in every wrapped model, from its next call on.

    `operator` is an overload or a packet from `torch.ops`, the result of
    `torch.library.custom_op`, a built-in function such as `torch.sin`, or a name such as
    "mylib::scale" or "aten.gelu.default". The function gets the operator's arguments, with arrays
    in the place of tensors; it may leave out those that stay at their defaults. The rule replaces
    any earlier one. Without `function`, this is a decorator.
    """
    operators = _resolve(operator)

    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        if not callable(function):
            raise BridgeError(f"a rule is a JAX function, not a {type(function).__name__}")
        for overload in operators:
            if is_taken_apart(overload):
                keep_whole(overload)
            rule(overload)(functools.partial(_lower, overload, function))
            REPLACED.add(overload)
        return function

    return register if function is None else register(function)


def _resolve(given: Any) -> list[Any]:
    is_custom = isinstance(given, torch.library.CustomOpDef)
    operator = torch_private.overload_of(given) if is_custom else given
    if inspect.isbuiltin(operator) or inspect.ismethoddescriptor(operator):
        operator = operator.__name__
    if isinstance(operator, str):
        namespace, dot, name = operator.partition(".")
        qualified = dot and "::" not in operator and not hasattr(torch.ops.aten, namespace)
        operator = f"{namespace}::{name}" if qualified else operator
    found = list(overloads(operator))
    if not all(isinstance(overload, torch_private.Overload) for overload in found):
        found = []
    # A packet also lists TorchScript's operators on numbers, which the dispatcher never sees.
    found = [overload for overload in found if torch_private.has_kernel(overload.name())]
    if not found or any(torch_private.schema(overload).is_mutable for overload in found):
        raise BridgeError(
            f"{given!r} is not a PyTorch operator that leaves its arguments unchanged. Pass one "
            'such as torch.ops.aten.gelu or "mylib::scale", after it is defined. For an in-place '
            "operator, give the rule to its functional form"
        )
    if any(overload.is_view and is_taken_apart(overload) for overload in found):
        raise BridgeError(
            f"{given!r} may return a view, and is recorded as the operators that it calls, such "
            "as aten.view and aten._to_copy. Give the rule to one of those"
        )
    return found


def _taken(operator: Any, function: Any, args: Any, kwargs: Any) -> tuple[list[Any], Any]:
    """The arguments without those that are at their defaults and that the function lacks."""
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except ValueError:
        return list(args), kwargs
    schema, kinds = schema_of(operator), [parameter.kind for parameter in parameters]
    defaults, args = dict(schema.positional + schema.keywords), list(args)

    def is_default(name: str, value: Any) -> bool:
        return not isinstance(value, Array) and value == defaults[name]

    if inspect.Parameter.VAR_POSITIONAL not in kinds:
        most = sum(kind <= inspect.Parameter.POSITIONAL_OR_KEYWORD for kind in kinds)
        while len(args) > most and is_default(schema.positional[len(args) - 1][0], args[-1]):
            args.pop()
    if inspect.Parameter.VAR_KEYWORD not in kinds:
        names = {parameter.name for parameter in parameters}
        kwargs = {k: v for k, v in kwargs.items() if k in names or not is_default(k, v)}
    return args, kwargs


def _lower(operator: Any, function: Any, ctx: Context, /, *args: Any, **kwargs: Any) -> Any:
    name = f"the rule for {operator}"
    leaves, structure = jax.tree.flatten(_taken(operator, function, args, kwargs))
    arrays = [leaf for leaf in leaves if isinstance(leaf, Array)]
    wanted, returned = jax.tree.flatten(ctx.out)

    def flat(*given: Array) -> list[Array]:
        remaining = iter(given)
        filled = [next(remaining) if isinstance(leaf, Array) else leaf for leaf in leaves]
        args, kwargs = jax.tree.unflatten(structure, filled)
        return jax.tree.leaves(function(*args, **kwargs))

    try:
        with width_for([*arrays, *wanted]):
            results = call_for(ctx.target, name, jax.jit(flat), *arrays)
    except BridgeError:
        raise
    except Exception as error:
        raise BridgeError(
            f"{name} failed at {ctx.where}: {type(error).__name__}: {error}. It gets the arguments "
            f"of {torch_private.schema(operator)}"
        ) from error
    got, expected = ([each.shape for each in some] for some in (results, wanted))
    if got != expected:
        raise BridgeError(
            f"{name} gives the shapes {got} at {ctx.where}, where PyTorch gives {expected}"
        )
    return jax.tree.unflatten(returned, results)
