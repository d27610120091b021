"""A JAX primitive for an operation that has both a forward and a reverse derivative of its own.

`jax.custom_vjp` has no forward mode, and `jax.custom_jvp` leaves reverse mode to JAX. Both lose
their rule when JAX splits a program, as it does for a `scan`, and a second derivative would then
be JAX's own.
"""

import abc
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend import core
from jax.interpreters import ad, batching, mlir

Values = Sequence[Any]  # Arrays. Among tangents and cotangents, None is zero.


class Operation(abc.ABC):
    """A function from arrays to arrays. It holds no array, since programs keep it."""

    @property
    @abc.abstractmethod
    def types(self) -> list[Any]:
        """Those of its results."""

    @abc.abstractmethod
    def compute(self, inputs: Values) -> Values:
        """Its results. JAX asks for them only if it has not transposed the operation away."""

    @abc.abstractmethod
    def jvp(self, inputs: Values, known: Values, tangents: Values) -> tuple[Values, Values]:
        """Its results and their tangents. `known` is as it was for the call."""

    @abc.abstractmethod
    def transpose(self, inputs: Values, types: Values, cotangents: Values) -> Values:
        """The cotangents of the inputs that are None. It is linear in those."""

    def __repr__(self) -> str:
        return type(self).__name__

    def __call__(self, inputs: Values, known: Values = ()) -> list[Any]:
        """Apply it. Results that are `known` are taken as they are, and get its derivatives.

        They have to be computed from `frozen` inputs. JAX sees that work, as it does any other.
        """
        return _apply.bind(*inputs, *known, operation=self, count=len(inputs))


def transpose_by_gradient(
    function: Callable[[Values], Values], inputs: Values, types: Values, cotangents: Values
) -> Values:
    """An `Operation.transpose` for any function: if it is linear, its gradient at zero serves."""
    places = [place for place, x in enumerate(inputs) if x is None]

    def linear(*given: Any) -> Values:
        results = function(list((dict(enumerate(inputs)) | dict(zip(places, given))).values()))
        return [y for y, cotangent in zip(results, cotangents) if cotangent is not None]

    _, pull_back = jax.vjp(linear, *(ad.zeros_like_aval(types[place]) for place in places))
    found = dict(zip(places, pull_back([c for c in cotangents if c is not None])))
    return [found.get(place) for place in range(len(inputs))]


def as_equation(operation: Operation, equation: Any) -> Any:
    """An equation of a jaxpr that applies the operation in the place of this one."""
    params = {"operation": operation, "count": len(equation.invars)}
    return equation.replace(primitive=_apply, params=params)


@dataclasses.dataclass(eq=False, repr=False)
class _Mapped(Operation):
    """An operation under `jax.vmap`. The new axis is the first of every result."""

    inner: Operation
    axes: list[int | None]  # Of the inputs.
    axis: Any  # JAX's record of it.

    def _map(self, function: Any, *axes: Any) -> Any:
        return jax.vmap(function, axes, axis_name=self.axis.name, axis_size=self.axis.size)

    @property
    def types(self) -> list[Any]:
        size, layout = self.axis.size, self.axis.explicit_mesh_axis
        return [core.unmapped_aval(size, 0, kind, layout) for kind in self.inner.types]

    def compute(self, inputs: Values) -> Values:
        return self._map(self.inner.compute, self.axes)(list(inputs))

    def jvp(self, inputs: Values, known: Values, tangents: Values) -> tuple[Values, Values]:
        mapped = self._map(self.inner.jvp, self.axes, 0, self.axes)
        return mapped(list(inputs), known, list(tangents))

    def transpose(self, inputs: Values, types: Values, cotangents: Values) -> Values:
        types = [core.mapped_aval(self.axis.size, *pair) for pair in zip(self.axes, types)]
        each = self._map(lambda x, c: self.inner.transpose(x, types, c), self.axes, 0)
        return [
            x.sum(0) if x is not None and axis is None else x
            for x, axis in zip(each(list(inputs), cotangents), self.axes)
        ]


def _results(*operands: Any, operation: Operation, count: int) -> Values:
    return operands[count:] or operation.compute(operands)


def _types(*operands: Any, operation: Operation, count: int) -> Values:
    return operands[count:] or operation.types


def _sparse(values: Values) -> list[Any]:
    return [None if type(x) is ad.Zero or x.dtype == jax.dtypes.float0 else x for x in values]


def _zero(like: Any) -> Any:
    return ad.Zero(jax.typeof(like).to_tangent_aval())


def _jvp(primals: Values, tangents: Values, *, operation: Operation, count: int) -> Any:
    results, found = operation.jvp(primals[:count], primals[count:], _sparse(tangents[:count]))
    return results, [_zero(y) if t is None else t for y, t in zip(results, found, strict=True)]


def _transpose(cotangents: Values, *operands: Any, operation: Operation, count: int) -> Values:
    inputs = [None if ad.is_undefined_primal(x) else x for x in operands[:count]]
    types = [x.aval if ad.is_undefined_primal(x) else jax.typeof(x) for x in operands[:count]]
    found = operation.transpose(inputs, types, _sparse(cotangents))
    return [*found, *[None] * (len(operands) - count)]


def _batch(axis: Any, operands: Values, dims: Values, *, operation: Operation, count: int) -> Any:
    if all(dim is None for dim in dims):
        results = operation(operands[:count], operands[count:])
        return results, [None] * len(results)
    moved = [x if dim is None else jax.numpy.moveaxis(x, dim, 0) for x, dim in zip(operands, dims)]
    mapped = _Mapped(operation, [None if dim is None else 0 for dim in dims[:count]], axis)
    known = [
        batching.broadcast(x, axis.size, 0, axis.explicit_mesh_axis) if dim is None else x
        for x, dim in zip(moved[count:], dims[count:])
    ]
    results = mapped(moved[:count], known)
    # A result that is the same for all stays one, as `out_axes=None` and a `cond` need.
    shared = {n for n, dim in enumerate(dims[count:]) if dim is None and axis.size != 0}
    results = [x[0] if n in shared else x for n, x in enumerate(results)]
    return results, [None if n in shared else 0 for n in range(len(results))]


def _lower(ctx: Any, *operands: Any, operation: Operation, count: int) -> Any:
    compute = mlir.lower_fun(functools.partial(_results, operation=operation, count=count))
    return operands[count:] or compute(ctx, *operands)


_apply = core.Primitive("torch_bridge_apply")
_apply.multiple_results = True
_apply.def_impl(_results)
_apply.def_abstract_eval(_types)
ad.primitive_jvps[_apply] = _jvp
ad.primitive_transposes[_apply] = _transpose
batching.fancy_primitive_batchers[_apply] = _batch
mlir.register_lowering(_apply, _lower)

# Unlike `stop_gradient`, it can be transposed: an operation passes nothing to what is `known`.
_freeze = core.Primitive("torch_bridge_freeze")
_freeze.def_impl(lambda x: x)
_freeze.def_abstract_eval(lambda x: x)
ad.primitive_jvps[_freeze] = lambda primals, _: (_freeze.bind(*primals), _zero(*primals))
ad.primitive_transposes[_freeze] = lambda *_: [None]
batching.defvectorized(_freeze)
mlir.register_lowering(_freeze, lambda _, x: [x])


def frozen(values: dict[Any, Any]) -> dict[Any, Any]:
    """The same arrays, through which JAX takes no derivative."""
    return {key: _freeze.bind(x) if is_inexact(x) else x for key, x in values.items()}


def is_inexact(array: Any) -> bool:
    """Whether an array can have a derivative."""
    return bool(jax.numpy.issubdtype(array.dtype, jax.numpy.inexact))
