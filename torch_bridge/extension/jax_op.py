"""`jax_op`: a JAX function that takes and returns torch tensors."""

import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import torch
from jax import Array

from torch_bridge.errors import BridgeError
from torch_bridge.extension.closure import ARRAYS, captured, refusal
from torch_bridge.extension.routine import Routine
from torch_bridge.kernels.jaxprs import equations, inner_jaxprs
from torch_bridge.signature.objects import Value, is_value

_MOST_FORMS = 256


def jax_op(function: Callable[..., Any]) -> Callable[..., Any]:
    """Turn a JAX function, which may call Pallas kernels, into a PyTorch operator.

    The operator takes what the function takes, with tensors in the place of arrays, also inside
    lists, tuples and dicts. All other arguments are static. It works in eager PyTorch, with
    autograd through `jax.vjp` or the function's `custom_vjp`, and in a wrapped model it becomes
    part of the program. The function may close over Python scalars, but not over arrays.
    """
    if not callable(function):
        raise BridgeError(f"jax_op takes a JAX function, not a {type(function).__name__}")
    return function if isinstance(function, JaxOp) else JaxOp(function)


class JaxOp(functools.partial):
    """A partial, so that the scan of a wrapped model follows it to what the function reads."""

    def __init__(self, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function = function
        self._name = f"jax_op({getattr(self.func, '__name__', type(self.func).__name__)})"
        self._forms: dict[Any, tuple[Routine, Any]] = {}
        self._read: list[Value] = []

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if "torch._dynamo" in sys.modules:  # Under torch.compile, it would follow JAX's tracing.
            return torch.compiler.disable(self._call)(args, kwargs)
        return self._call(args, kwargs)

    def _call(self, args: Any, kwargs: Any) -> Any:
        leaves, structure = jax.tree.flatten((args, kwargs))
        tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        if not tensors and any(isinstance(leaf, jax.Array) for leaf in leaves):
            return self._function(*args, **kwargs)  # Another JAX function is calling.
        key = structure, tuple(map(self._token, leaves))
        if self._read != self._reads():
            self._forms.clear()
        form = self._forms.get(key)
        if form is None:
            if len(self._forms) >= _MOST_FORMS:
                self._forms.clear()
            form = self._forms[key] = self._trace(leaves, structure, tensors)
            self._read = self._reads()  # Afterwards, since the function may count its calls.
        routine, returned = form
        return jax.tree.unflatten(returned, routine(tensors))

    def _token(self, leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            if leaf.layout is not torch.strided or leaf.is_nested or leaf.is_quantized:
                raise BridgeError(f"{self._name} takes dense tensors. Convert the argument first")
            return leaf.dtype, str(leaf.shape)
        if is_value(leaf):
            return Value(leaf)
        if isinstance(leaf, ARRAYS):
            raise BridgeError(
                f"{self._name} takes torch tensors, and got a {type(leaf).__name__} of shape "
                f"{leaf.shape}. Convert it with torch.as_tensor"
            )
        if type(leaf).__hash__ is None:
            raise BridgeError(
                f"arguments of {self._name} that are not tensors are static and have to be "
                f"hashable, which a {type(leaf).__name__} is not. Pass its fields, or freeze it"
            )
        fields = getattr(leaf, "__dict__", {}) if not callable(leaf) else leaf
        return leaf, tuple(self._values(fields))

    def _reads(self) -> list[Value]:
        return list(self._values(self._function))

    def _values(self, function: Any) -> Iterator[Value]:
        for name, value in captured(function):
            if not isinstance(value, ARRAYS):
                yield Value(value)
            elif not isinstance(value, jax.core.Tracer):  # If it uses one, the trace shows it.
                raise refusal(self._name, value, name)

    def _trace(
        self, leaves: Sequence[Any], structure: Any, tensors: Sequence[torch.Tensor]
    ) -> tuple[Routine, Any]:
        """The routine for calls like this one, and the structure of what it returns."""
        function, returned = self._function, []
        static = {n: leaf for n, leaf in enumerate(leaves) if not isinstance(leaf, torch.Tensor)}
        count = len(leaves)

        def flat(*arrays: Array) -> list[Array]:
            remaining = iter(arrays)
            filled = [static[n] if n in static else next(remaining) for n in range(count)]
            args, kwargs = jax.tree.unflatten(structure, filled)
            results, shape = jax.tree.flatten(function(*args, **kwargs))
            returned.append(shape)
            return results

        routine = Routine(self._name, flat)
        jaxpr = routine.trace(tensors)
        if not jaxpr.out_avals:
            raise BridgeError(f"{self._name} returns no array, and so would have no effect")
        nested = (inner for equation in equations(jaxpr) for inner in inner_jaxprs(equation))
        for closed in (jaxpr, *nested):
            for constant in getattr(closed, "consts", ()):
                if isinstance(constant, jax.Array):
                    raise refusal(self._name, constant)
        return routine, returned[0]

    def __repr__(self) -> str:
        return self._name

    def __deepcopy__(self, memo: Any) -> "JaxOp":
        return self

    def __reduce__(self) -> Any:
        name = getattr(self, "__qualname__", "")
        decorates = getattr(sys.modules.get(self.__module__), name, None) is self
        return name if decorates else (JaxOp, (self._function,))
