"""Remembers the last call, so that one just like it goes straight to the same program.

It checks all that the key and the binding would. It is for calls of inference on CPU tensors alone,
where finding the program can take longer than running it.
"""

from typing import Any

import jax
import torch

from torch_bridge.compat import jax_private, torch_private
from torch_bridge.drivers.calling.variant import CallVariant
from torch_bridge.signature.objects import public_attributes
from torch_bridge.signature.template import TENSOR, Builder
from torch_bridge.stages import Call
from torch_bridge.stages.binding import sized
from torch_bridge.stages.key import modes
from torch_bridge.stages.trimming import trimmed
from torch_bridge.state.convert import host_view, to_torch
from torch_bridge.xla import signals
from torch_bridge.xla.mode import program_mode


def is_repeatable(call: Call, variant: CallVariant) -> bool:
    """Whether a call that just ran took distinct tensors, and did nothing but make new ones."""
    arguments, trace = call.arguments, variant.trace
    if trace.sizes is not None and trace.sizes.found:
        return False
    if arguments.from_jax or trace.backward or trace.writes or trace.effects or trace.strays:
        return False
    values, program = (*arguments.args, *arguments.kwargs.values()), variant.plain(call)
    executable = call.core.compiler.executable(program)
    return (
        0 < len(values) == len(arguments.tensors)
        and all(type(value) is torch.Tensor and value.is_cpu for value in values)
        and program.target.mesh is None
        and not (program.donations or program.random)
        and program in call.core.store.bound
        and all(condition.error is not None for condition in executable.conditions)
        and all(r.same_as is r.view_of_input is r.view_of_output is None for r in trace.results)
    )


class Repeat:
    """One program with its state bound. The store drops it when an array is replaced."""

    def __init__(self, call: Call, variant: CallVariant) -> None:
        arguments = call.arguments
        self._form = len(arguments.args), tuple(arguments.kwargs), modes()
        self._guards = torch_private.TensorGuards(
            *arguments.tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None
        )
        self._scan, self._trace, program = call.scan, variant.trace, variant.plain(call)
        self._binding = call.core.store.bound[program]
        self._program, self._point = program, call.point
        self._shapes = [call.true_shape(result.position) for result in variant.trace.results]
        # In JAX's default mode, only a 64-bit argument would be narrowed on its way in.
        self._is_wide = any(struct.dtype.itemsize > 4 for struct in program.inputs.values())

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The result, or NotImplemented if anything differs. The caller holds the lock."""
        binding, scan = self._binding, self._scan
        tensors = (*args, *kwargs.values())
        if (
            (len(args), tuple(kwargs), modes()) != self._form
            or not self._guards.check(*tensors)  # It also refuses one tensor given twice.
            or (any(map(vars, tensors)) and any(map(public_attributes, tensors)))
            or not (binding.holds(scan) and scan.is_current())
        ):
            return NotImplemented
        arrays = binding.arrays.copy()
        for position, source, _ in binding.open:
            if self._point:
                value = sized(self._point, source, self._program.inputs[source], tensors, None)
                arrays[position] = host_view(value) if type(source) is int else value
            else:
                arrays[position] = host_view(tensors[source])
        if not jax.sharding.get_abstract_mesh().empty:
            with signals.held, program_mode():
                return self._run(arrays)
        if not self._is_wide:
            return self._run(arrays)
        before = jax_private.x64_of_thread()
        try:  # A handler that raised inside JAX's context manager could leave x64 on.
            jax_private.set_x64_of_thread(True)
            return self._run(arrays)
        finally:
            jax_private.set_x64_of_thread(before)

    def _run(self, arrays: list[Any]) -> Any:
        if (executable := self._program.executable) is None:
            return NotImplemented
        try:
            outputs, trace = executable.run(arrays), self._trace
        except jax.errors.JaxRuntimeError:  # The long way makes room, or says what is wrong.
            return NotImplemented
        if trace.template == (TENSOR, 0) and not self._point:
            return to_torch(outputs[trace.results[0].position], trace.results[0].device)
        results = [to_torch(outputs[result.position], result.device) for result in trace.results]
        results = list(map(trimmed, results, self._shapes))
        known = self._scan.surroundings.objects.__getitem__
        return Builder(results, trace.code, known, point=self._point).build(trace.template)
