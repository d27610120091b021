"""Matrix products of int8 and float8 factors."""

from typing import Any

from torch import Tensor

from torch_bridge.passes.padding.builder import Builder
from torch_bridge.passes.padding.registry import masks
from torch_bridge.passes.padding.values import Padded


@masks("_int_mm.default", "_scaled_mm.default")
def _product(p: Builder, left: Padded, right: Padded, *more: Any) -> Tensor:
    others = (x.tensor if isinstance(x, Padded) else x for x in more)
    return p.node.target(p.filled(left, 0, [1]), p.filled(right, 0, [0]), *others)


@masks("_weight_int8pack_mm")
def _by_rows(p: Builder, x: Padded, steps: Padded, scales: Padded) -> Tensor:
    return p.node.target(p.filled(x, 0, [1]), p.filled(steps, 0, [1]), scales.tensor)
