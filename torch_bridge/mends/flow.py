"""A jaxpr laid out flat, with the marks that the mends put on its values."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax.extend import core

from torch_bridge.mends.marks import Mark, mark_p
from torch_bridge.xla.jaxprs import CALLS

KERNEL = "torch_bridge_kernel"  # The primitive that calls one of `native/`.
_SMALL = 64  # Equations. A larger function stays a call, so that JAX lowers it once.
_MOVING = """
    abs broadcast_in_dim clamp concatenate convert_element_type copy dynamic_slice
    dynamic_update_slice gather max min neg pad pvary reshape rev scatter select_n
    sharding_constraint slice split squeeze stack stop_gradient tile transpose unstack
"""
MOVES = frozenset(_MOVING.split())  # Their elements are their operands', up to sign and type.


def is_float(atom: Any) -> bool:
    """Whether a variable or a literal holds real floats."""
    dtype = getattr(atom.aval, "dtype", None)
    return dtype is not None and bool(jax.dtypes.issubdtype(dtype, jax.numpy.floating))


def variables(atoms: Sequence[Any]) -> list[Any]:
    """The atoms without the literals."""
    return [atom for atom in atoms if not isinstance(atom, core.Literal)]


def is_fusible(equation: Any) -> bool:
    """Whether XLA may compute an equation's results inside those that use them."""
    name = equation.primitive.name
    apart = name in ("dot_general", "conv_general_dilated", "sort", "top_k", "fft", "pallas_call")
    return not apart and name not in ("while", "scan", KERNEL)


class Flow:
    """The equations of a jaxpr with its small functions inlined, as XLA will see them."""

    def __init__(self, jaxpr: Any) -> None:
        self.mesh = _mesh_of(jaxpr)
        self.equations: list[Any] = []
        self.results = self._inline(jaxpr, {}, None)
        self.makers = {var: equation for equation in self.equations for var in equation.outvars}
        self._on_values: dict[Any, list[Any]] = {}
        self._on_operands: dict[int, list[tuple[int, Any]]] = {}
        self._params: dict[int, dict[str, Any]] = {}

    @property
    def is_split(self) -> bool:
        """Whether XLA is going to split the program over several devices."""
        return self.mesh is not None and self.mesh.size > 1 and self.mesh.are_all_axes_auto

    def mark(self, var: Any, how: Any) -> None:
        """Mark a computed value for all that use it. `how` is a `Mark`, or an equation to copy."""
        self._on_values.setdefault(var, []).append(how)

    def mark_operand(self, equation: Any, place: int, how: Any) -> None:
        """Mark a value for one equation that uses it."""
        marks = self._on_operands.setdefault(id(equation), [])
        if not any(at == place and other is how for at, other in marks):
            marks.append((place, how))

    def change(self, equation: Any, **params: Any) -> None:
        """Give an equation other parameters, with which it has the same results."""
        self._params[id(equation)] = equation.params | params

    def marked(self) -> Iterator[Any]:
        """The equations with their marks."""
        for equation in self.equations:
            number = id(equation)
            if number in self._params:
                equation = equation.replace(params=self._params[number])
            for place, how in self._on_operands.get(number, ()):
                operands = list(equation.invars)
                old, operands[place] = operands[place], core.Var(operands[place].aval)
                yield _marking(equation, old, operands[place], how)
                equation = equation.replace(invars=operands)
            raw = {var: core.Var(var.aval) for var in equation.outvars if var in self._on_values}
            if raw:
                equation = equation.replace(outvars=[raw.get(v, v) for v in equation.outvars])
            yield equation
            for var, old in raw.items():
                marks = self._on_values[var]
                chain = [old, *(core.Var(var.aval) for _ in marks[1:]), var]
                yield from map(_marking, [equation] * len(marks), chain, chain[1:], marks)

    def _inline(self, jaxpr: Any, names: dict[Any, Any], caller: Any) -> list[Any]:
        def read(atoms: Sequence[Any]) -> list[Any]:
            return [x if isinstance(x, core.Literal) else names.get(x, x) for x in atoms]

        for old in jaxpr.eqns:
            equation = old.replace(invars=read(old.invars))
            if (body := _small_body(old)) is not None:
                given = dict(zip(body.invars, equation.invars, strict=True))
                names.update(zip(old.outvars, self._inline(body, given, caller or old)))
                continue
            if caller is not None:
                fresh = [core.Var(var.aval) for var in old.outvars]
                names.update(zip(old.outvars, fresh))
                equation = equation.replace(outvars=fresh, source_info=caller.source_info)
            self.equations.append(equation)
        return read(jaxpr.outvars)


Mend = Callable[[Flow], None]


def _mesh_of(jaxpr: Any) -> Any:
    """The mesh in the types of the inputs, which is there too when the caller has split them."""
    layouts = (getattr(var.aval, "sharding", None) for var in (*jaxpr.invars, *jaxpr.constvars))
    return next((x.mesh for x in layouts if x is not None and not x.mesh.empty), None)


def _small_body(equation: Any) -> Any:
    params = equation.params
    body = params.get(CALLS.get(equation.primitive.name))
    if body is None or equation.effects or body.consts or len(body.eqns) > _SMALL:
        return None
    layouts = (*params.get("in_shardings", ()), *params.get("out_shardings", ()))
    return None if any(isinstance(x, jax.sharding.Sharding) for x in layouts) else body.jaxpr


def _marking(near: Any, source: Any, result: Any, how: Any) -> Any:
    primitive, params = (mark_p, {"how": how}) if type(how) is Mark else (how.primitive, how.params)
    return near.replace(
        invars=[source], outvars=[result], primitive=primitive, params=params,
        effects=core.no_effects,
    )  # fmt: skip
