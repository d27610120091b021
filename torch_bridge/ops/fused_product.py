"""The operator that stands for a matrix product and the elementwise work after it, and its rules.

An epilogue is a graph of matrices. Its first input is the float32 accumulator, its other inputs
are [rows or 1, columns or 1], and every value that it computes has the accumulator's shape.
"""

import dataclasses
from typing import Any

import torch
from jax import Array
from torch import fx

from torch_bridge.ir.graph import Spec, extract, fingerprint, inputs_of, interpret, outputs_of
from torch_bridge.kernels.matmul import Product
from torch_bridge.ops.kernels import backend_of, fit_pallas
from torch_bridge.ops.lowering import Lowering
from torch_bridge.ops.matmul import contract
from torch_bridge.ops.registry import Context, rule
from torch_bridge.targets import Kernel, Target
from torch_bridge.xla.status import Status


def fused_product(
    left: torch.Tensor, right: torch.Tensor, contracted: tuple[int, int], epilogue: fx.Graph,
    operands: list[torch.Tensor],
) -> list[torch.Tensor]:  # fmt: skip
    """`epilogue(left @ right, *operands)`, summed over the `contracted` axis of each factor."""
    accumulated = torch.tensordot(left.float(), right.float(), [[axis] for axis in contracted])
    return interpret(epilogue, [accumulated, *operands])


@dataclasses.dataclass(frozen=True)
class _OnTiles:
    """An epilogue as a JAX function of tiles of any size. Equal ones share a kernel."""

    graph: fx.Graph = dataclasses.field(compare=False)
    fingerprint: str
    target: Target

    def __call__(self, *tiles: Array) -> list[Array]:
        graph = extract(self.graph, outputs_of(self.graph), keep=inputs_of(self.graph))
        shapes = {node: tile.shape for node, tile in zip(inputs_of(graph), tiles)}
        for node in graph.nodes:
            if node.op != "output":
                node.meta["spec"] = Spec(shapes.get(node, tiles[0].shape), node.meta["spec"].dtype)
        return Lowering(self.target).run(graph, tiles, Status())


@rule(fused_product)
def _in_xla(
    ctx: Context, left: Array, right: Array, contracted: Any, epilogue: fx.Graph, operands: Any
) -> list[Array]:
    dimensions = (contracted[:1], contracted[1:]), ((), ())
    return ctx.lower(epilogue, [contract(ctx, left, right, dimensions), *operands], ctx.status)


def _fits(
    ctx: Context, left: Array, right: Array, contracted: Any, epilogue: fx.Graph, operands: Any
) -> bool:
    return fit_pallas(ctx, left, right, *operands)


@rule(fused_product, supports=_fits, kernel=Kernel.PALLAS)
def _in_pallas(
    ctx: Context, left: Array, right: Array, contracted: Any, epilogue: fx.Graph, operands: Any
) -> Any:
    function = _OnTiles(epilogue, fingerprint(epilogue), ctx.target)
    return Product(backend_of(ctx), tuple(contracted), function)(left, right, *operands)
