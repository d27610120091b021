"""A trace as a JAX function whose gradient is the backward pass that PyTorch runs for it."""

import dataclasses
import time
from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax.custom_derivatives import SymbolicZero
from jax.sharding import NamedSharding, PartitionSpec
from torch import fx

from torch_bridge.capture.backward import COTANGENT, Backward
from torch_bridge.capture.trace import Trace
from torch_bridge.errors import BridgeError
from torch_bridge.ir.graph import inputs_of, outputs_of
from torch_bridge.ir.sizes import is_size
from torch_bridge.mends import mended
from torch_bridge.passes import partition
from torch_bridge.passes.pipeline import PASSES, before_partition
from torch_bridge.stages.compiler import Compiler
from torch_bridge.targets import Target
from torch_bridge.xla import residents
from torch_bridge.xla.jaxprs import rewritten
from torch_bridge.xla.status import Status, raise_failure
from torch_bridge.xla.varying import vary, varying

Arrays = dict[int, jax.Array]  # By the number of the input.


@jax.tree_util.register_static
class _Pass:
    """The trace that one pattern of differentiated inputs got, cut for its backward pass."""

    def __init__(
        self, trace: Trace, backward: Backward, sources: Mapping[int, int], inputs: Collection[int]
    ) -> None:
        if backward.error is not None:
            raise backward.error
        self.trace, self.backward = trace, backward
        self.sources, self.inputs = sources, inputs
        self.kept = partition.residuals(self.backward, ())  # Arrays keep their old values.


class Differentiable:
    """`(arrays, key, sizes) -> results and written values`, under any JAX transformation.

    `recapture(numbers)` traces the call again with these inputs requiring a gradient. It also
    gives the number of each leaf's input, since tied tensors are several leaves and one input.
    """

    def __init__(
        self,
        trace: Trace,
        compiler: Compiler,
        recapture: Callable[[Collection[int]], tuple[Trace, Mapping[int, int]]],
    ) -> None:
        self._trace, self._compiler, self._recapture = trace, compiler, recapture
        self._target = _target(compiler)
        self._status = Status()  # It has the conditions of every graph lowered so far.
        sources = (node.meta["source"] for node in inputs_of(trace.graph))
        self.sources = [source for source in sources if not is_size(source)]
        self.last_used = 0.0

        def model(arrays: Arrays, fixed: Any) -> Any:
            outputs, status = self._run(trace.graph, arrays, fixed)
            return [outputs[position] for position in _positions(trace)], status

        function = jax.custom_vjp(model)
        function.defvjp(self._forward, self._backward, symbolic_zeros=True)
        self._function: Any = jax.jit(function)

    def __call__(self, arrays: Arrays, key: Any, sizes: Mapping[Any, Any]) -> dict[int, jax.Array]:
        """The trace's results and written values, by their positions among its outputs."""
        self.last_used = time.monotonic()
        # A gradient has to vary over the same axes of a shard_map as its input does.
        axes = varying(jax.tree.leaves((arrays, key)))
        arrays = {n: vary(x, axes) if _is_inexact(x) else x for n, x in arrays.items()}
        outputs, status = _with_automatic_axes(self._function, arrays, (key, sizes))
        if self._status.conditions:
            if self._compiler.placement.is_absent and isinstance(status, jax.core.Tracer):
                raise BridgeError(
                    "the model's checks call back to Python, which JAX cannot lower for an absent "
                    "device. Pass checks=False"
                )
            raise_failure(self._status.conditions, status)
        return dict(zip(_positions(self._trace), outputs))

    def release(self) -> None:
        """Drop what JAX has compiled for calls outside the caller's `jax.jit`."""
        self._function.clear_cache()

    def _run(self, graph: fx.Graph, arrays: dict[Any, Any], fixed: Any) -> tuple[list[Any], Any]:
        key, arrays = fixed[0], arrays | fixed[1]
        computation = self._compiler.computation(graph, target=self._target)
        if computation.inputs.keys() - arrays.keys():
            raise _differs()
        residents.make_room(lambda: len(computation.graph.nodes))  # JAX is about to compile it.
        residents.admit(self)
        status = self._status.inner()

        def run() -> tuple[list[Any], Any]:
            return computation(arrays, key, status), status.array()

        return rewritten(run, lambda jaxpr: mended(jaxpr, self._target.faults))()

    def _forward(self, primals: Mapping[int, Any], fixed: Any) -> Any:
        arrays = _only_once({number: primal.value for number, primal in primals.items()})
        fixed = jax.tree.map(lambda primal: primal.value, fixed)
        wanted = [n for n, primal in primals.items() if primal.perturbed and _is_inexact(arrays[n])]
        trace, sources = self._recapture(wanted)
        if _specs(trace) != _specs(self._trace):
            raise _differs()
        cut = None
        if trace.backward is not None:
            backward = before_partition(trace.backward, self._target, self._compiler.options)
            cut = _Pass(trace, backward, sources, wanted)
        graph = trace.graph if cut is None else partition.forward_graph(cut.backward, cut.kept)
        outputs, status = self._run(graph, arrays, fixed)
        residuals = outputs[len(outputs_of(trace.graph)) :]
        results = [outputs[position] for position in _positions(trace)]
        return (results, status), (cut, residuals, arrays, fixed)

    def _backward(self, saved: Any, cotangents: Any) -> tuple[dict[int, Any], None]:
        cut, residuals, arrays, fixed = saved
        gradients: dict[int, Any] = dict.fromkeys(arrays)
        if cut is None:
            return gradients, None
        history = {write.position: write.with_history for write in cut.trace.writes}
        given = {
            # For complex numbers, PyTorch's gradient is the conjugate of JAX's.
            history.get(position, position): jnp.conj(cotangent)
            for position, cotangent in zip(_positions(cut.trace), cotangents[0])
            if history.get(position, position) in cut.backward.outputs
            and not isinstance(cotangent, SymbolicZero)
        }
        if not given:
            return gradients, None
        leaves = [n for n in cut.backward.inputs if cut.sources.get(n, n) in cut.inputs]
        graph, numbers = partition.backward_graph(cut.backward, cut.kept, given.keys(), leaves)
        values = {(partition.RESIDUAL, n): array for n, array in enumerate(residuals)}
        values |= {(COTANGENT, position): array for position, array in given.items()}
        outputs, _ = self._run(graph, arrays | values, fixed)
        for leaf, gradient in zip(numbers, outputs):
            number = cut.sources.get(leaf, leaf)
            gradient = jnp.conj(gradient).astype(arrays[number].dtype)
            gradient = vary(gradient, varying([arrays[number]]))
            earlier = gradients[number]
            gradients[number] = gradient if earlier is None else earlier + gradient
        return gradients, None


def _target(compiler: Compiler) -> Target:
    """The caller may split a program over several devices, and XLA cannot split a kernel."""
    target, place = compiler.target().without_options(), compiler.placement
    # The caller's arrays may lie on another mesh than the wrapper's, or inside a shard_map.
    passes = tuple(name for name in target.passes if PASSES[name].alone)
    target = dataclasses.replace(target, passes=passes)
    alone = place.is_absent or jax.device_count() == 1
    whole = alone or place.mesh is not None or compiler.options.kernels == "pallas"
    return target if whole else target.within_xla()


@jax.custom_jvp
def _only_once(arrays: Arrays) -> Arrays:
    """JAX would differentiate the backward pass by its own rules, which know nothing of detach."""
    return arrays


@_only_once.defjvp
def _twice(primals: Any, tangents: Any) -> Any:
    raise BridgeError(
        "JAX can differentiate a PyTorch model only once. Take the inner gradient in the model's "
        "own code, with torch.autograd.grad(..., create_graph=True), and the outer one in JAX"
    )


def _differs() -> BridgeError:
    return BridgeError(
        "the model reads or returns other tensors in grad mode than under torch.no_grad(), so JAX "
        "cannot differentiate it. Make its inputs and outputs the same in both"
    )


def _positions(trace: Trace) -> list[int]:
    writes = sorted(trace.writes, key=lambda write: write.source)
    return [result.position for result in trace.results] + [write.position for write in writes]


def _specs(trace: Trace) -> list[tuple[Any, torch.dtype]]:
    outputs = outputs_of(trace.graph)
    return [outputs[position].meta["spec"] for position in _positions(trace)]


def _is_inexact(array: Any) -> bool:
    return bool(jnp.issubdtype(array.dtype, jnp.inexact))


def _with_automatic_axes(function: Any, arrays: Arrays, fixed: Any) -> Any:
    """Rules do not state layouts, so on explicit mesh axes XLA chooses them inside the call.

    A result is split like the first argument if their first axes agree, and is otherwise whole.
    """
    kinds = [jax.typeof(arrays[number]) for number in sorted(arrays)]
    mesh = next((k.sharding.mesh for k in kinds if k.sharding.mesh.explicit_axes), None)
    if mesh is None:
        return function(arrays, fixed)
    batch = kinds[0]

    def layout(result: Any) -> NamedSharding:
        like_batch = result.shape[:1] == batch.shape[:1]
        return NamedSharding(mesh, PartitionSpec(*batch.sharding.spec[:1] if like_batch else ()))

    with jax.sharding.use_abstract_mesh(mesh):
        whole = jax.sharding.auto_axes(function, out_sharding=NamedSharding(mesh, PartitionSpec()))
        results, _ = jax.eval_shape(whole, arrays, fixed)
        layouts = [layout(result) for result in results], NamedSharding(mesh, PartitionSpec())
        return jax.sharding.auto_axes(function, out_sharding=layouts)(arrays, fixed)
