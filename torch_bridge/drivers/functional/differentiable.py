"""A trace as a JAX function whose derivatives are those that PyTorch's autograd takes of it."""

import functools
import time
from collections.abc import Mapping
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

from torch_bridge.capture.trace import Trace
from torch_bridge.drivers.functional.derivatives import Named, differentiable
from torch_bridge.drivers.functional.graphs import KEY, Captures, Runner, TracedPasses, positions
from torch_bridge.drivers.functional.primitive import is_inexact
from torch_bridge.errors import BridgeError
from torch_bridge.ir.graph import inputs_of
from torch_bridge.ir.sizes import is_size
from torch_bridge.stages.compiler import Compiler
from torch_bridge.xla import residents
from torch_bridge.xla.status import raise_failure
from torch_bridge.xla.varying import vary, varying

Arrays = dict[int, jax.Array]  # By the number of the input.


class Differentiable:
    """`(arrays, key, sizes) -> results and written values`, under any JAX transformation."""

    def __init__(self, trace: Trace, compiler: Compiler, captures: Captures) -> None:
        self._trace = trace
        self._runner = runner = Runner(compiler, lambda: residents.admit(self))
        sources = (node.meta["source"] for node in inputs_of(trace.graph))
        self.sources = [source for source in sources if not is_size(source)]
        self.last_used = 0.0
        passes_for = functools.partial(TracedPasses, runner, captures, trace)

        def run(inputs: Named) -> list[Any]:
            @jax.jit  # One equation, which is all that JAX has to drop when it differentiates.
            def forward(values: list[Any]) -> list[Any]:
                outputs, status = runner.forward(trace.graph, dict(zip(inputs, values)))
                return [*(outputs[position] for position in positions(trace)), status]

            return forward(list(inputs.values()))

        def model(arrays: Arrays, fixed: Any) -> Any:
            key, sizes = fixed
            inputs = arrays | sizes | ({} if key is None else {KEY: key})
            *outputs, status = differentiable(run, passes_for, inputs)
            return outputs, status

        self._function: Any = jax.jit(model)

    def __call__(self, arrays: Arrays, key: Any, sizes: Mapping[Any, Any]) -> dict[int, jax.Array]:
        """The trace's results and written values, by their positions among its outputs."""
        self.last_used = time.monotonic()
        # A gradient has to vary over the same axes of a shard_map as its input does.
        axes = varying(jax.tree.leaves((arrays, key)))
        arrays = {n: vary(x, axes) if is_inexact(x) else x for n, x in arrays.items()}
        outputs, status = _with_automatic_axes(self._function, arrays, (key, sizes))
        if conditions := self._runner.status.conditions:
            if self._runner.compiler.placement.is_absent and isinstance(status, jax.core.Tracer):
                raise BridgeError(
                    "the model's checks call back to Python, which JAX cannot lower for an absent "
                    "device. Pass checks=False"
                )
            raise_failure(conditions, status)
        return dict(zip(positions(self._trace), outputs))

    def release(self) -> None:
        """Drop what JAX has compiled for calls outside the caller's `jax.jit`."""
        self._function.clear_cache()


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
