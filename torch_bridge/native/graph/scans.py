"""Makes one call of a scan whose body is all kernels. XLA's loop copies each slice and carry."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core

from torch_bridge.native import machine
from torch_bridge.native.code import plans
from torch_bridge.native.code.loops import Place
from torch_bridge.native.graph.heads import Kernel, kernel_p
from torch_bridge.native.graph.program import traced
from torch_bridge.native.graph.views import Views

_MOST_KERNELS = 8  # Each such sequence is compiled.


@dataclasses.dataclass(frozen=True, eq=False)
class Loop:
    """A parameter of the primitive, in the place of a `Kernel`."""

    steps: int
    kernels: Sequence[Kernel]
    places: Sequence[Sequence[Place]]  # For each kernel.
    shapes: Sequence[tuple[int, ...]]
    picks = True

    def __call__(self, *arrays: Any) -> Any:
        """The custom call."""
        record: list[Any] = [self.steps]
        for kernel, places in zip(self.kernels, self.places):
            operands = len(places) - len(kernel.buffers)
            record += kernel.head_plan(operands), kernel.tail_plan, places
        name = machine.loop_target([(x.head.name, x.expression) for x in self.kernels])
        results = [jax.ShapeDtypeStruct(shape, np.float32) for shape in self.shapes]
        plan = plans.encoded(record)
        return jax.ffi.ffi_call(name, results)(*arrays, head=plan, tail=plan[:1])


def _kernels_of(body: Any, views: Views) -> list[Any] | None:
    """The equations of a body that has nothing else but reshapes."""
    found = []
    for equation in body.eqns:
        views.add(equation)
        if isinstance(equation.params.get("kernel"), Kernel):
            found.append(equation)
        elif not all(views.is_moved(var) and views[var].is_whole for var in equation.outvars):
            return None
    given, made = set(body.invars), {var for equation in found for var in equation.outvars}
    read = [views.base(atom) for equation in found for atom in equation.invars]
    returned = list(map(views.base, body.outvars))
    if any(isinstance(atom, core.Literal) for atom in (*read, *returned)):
        return None
    is_closed = (given | made).issuperset(read) and made.issuperset(returned)
    return found if is_closed and 0 < len(found) <= _MOST_KERNELS else None


def in_one_call(scan: Any) -> list[Any]:
    """Equations in the place of a scan whose body has its kernels."""
    params, views = scan.params, Views()
    body, steps = params["jaxpr"].jaxpr, params["length"]
    if not steps or scan.effects or (calls := _kernels_of(body, views)) is None:
        return [scan]
    # Only what is stacked has an axis more than in the body.
    carries = sum(a.aval.ndim == b.aval.ndim for a, b in zip(scan.outvars, body.outvars))
    fixed = sum(a.aval.ndim == b.aval.ndim for a, b in zip(scan.invars, body.invars))
    returned = list(map(views.base, body.outvars))
    shapes: list[tuple[int, ...]] = []

    def stacked(buffer: int, size: int) -> Place:
        start, stride = ((steps - 1) * size, -size) if params["reverse"] else (0, size)
        return Place(buffer, start, stride, steps)

    def room(shape: tuple[int, ...], var: Any = None) -> Place:
        buffer, size = len(scan.invars) + len(shapes), 4 * math.prod(shape)
        is_kept = var in returned[carries:]
        place = stacked(buffer, size) if is_kept else Place(buffer, 0, size, 1 + (var in returned))
        shapes.append((place.period, *shape))
        return place

    places = {var: room(var.aval.shape, var) for call in calls for var in call.outvars}
    for at, var in enumerate(body.invars):
        if at >= fixed:
            places[var] = stacked(at, var.aval.size * var.aval.dtype.itemsize)
        elif at >= fixed - carries:
            places[var] = places[returned[at - fixed + carries]]._replace(initial=at)
        else:
            places[var] = Place(at)
    kernels = [call.params["kernel"] for call in calls]
    of_kernels = [
        [places[views.base(var)] for var in (*call.invars, *call.outvars)]
        + list(map(room, kernel.buffers[len(kernel.shapes) :]))
        for call, kernel in zip(calls, kernels)
    ]
    if len(scan.invars) + len(shapes) > plans.MOST_BUFFERS:
        return [scan]
    arrays = [core.Var(jax.core.ShapedArray(shape, np.float32)) for shape in shapes]
    loop = Loop(steps, kernels, of_kernels, shapes)
    equations = [scan.replace(primitive=kernel_p, params={"kernel": loop}, outvars=arrays)]
    for at, (result, var) in enumerate(zip(scan.outvars, returned)):
        place = places[var]
        last = (place.start + (steps - 1) % place.period * place.stride) // abs(place.stride)

        def taken(x: Any, part: Any = last if at < carries else ..., like: Any = result) -> Any:
            return x[part].reshape(like.aval.shape)

        equations += traced(taken, [arrays[place.buffer - len(scan.invars)]], result, scan)
    return equations
