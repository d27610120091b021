"""The zeros that forward-mode autograd makes for a tensor that has no tangent.

PyTorch's are of a kind of their own, whose kernels cannot run on tensors without data. Here they
are plain zeros that keep its one property: a product with them is zero, even that of an infinity.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_bridge.capture.dispatcher import Dispatcher
from torch_bridge.capture.recorder import alias_of
from torch_bridge.ir.schemas import schema_of

aten = torch.ops.aten
_ZEROS = aten._efficientzerotensor.default
# Whether the result is zero, by which of the first two operands are.
_GIVES_ZEROS: dict[Any, Callable[[list[bool]], bool]] = {
    **dict.fromkeys([aten.mul.Tensor, aten.dot.default, aten.vdot.default], any),
    aten.linalg_cross.default: any,
    **dict.fromkeys([aten.add.Tensor, aten.sub.Tensor], all),
    aten.div.Tensor: [True, False].__eq__,
}


def _is_zero(value: Any) -> bool:
    return isinstance(value, Tensor) and alias_of(value).cell.node.target is _ZEROS


def _zeros_laid_out_like(tangent: Tensor, primal: Tensor, batch_rank: int) -> Tensor:
    """A tangent has its primal's strides, behind the axes that `vmap` maps over."""
    batch = tangent.shape[:batch_rank]
    size = primal.untyped_storage().nbytes() // primal.itemsize
    outer = [size * math.prod(batch[axis + 1 :]) for axis in range(batch_rank)]
    layout = [*batch, *primal.shape], [*outer, *primal.stride()]
    if size == primal.numel() and 0 not in primal.stride():
        return primal.new_empty_strided(*layout).zero_()
    return primal.new_zeros(size * math.prod(batch)).as_strided(*layout, primal.storage_offset())


class TangentDispatcher(Dispatcher):
    """A `Dispatcher` that knows these zeros."""

    def call(self, operator: Any, named: dict[str, Any]) -> Any:
        if operator is _ZEROS:
            dtype = named["dtype"] or torch.get_default_dtype()
            return self._zeros(named["size"], dtype, named["device"] or torch.device("cpu"))
        if operator is aten._new_zeros_with_same_feature_meta.default:
            with self._inside(operator):
                return _zeros_laid_out_like(*named.values())
        gives_zeros = _GIVES_ZEROS.get(operator)
        if gives_zeros and gives_zeros([*map(_is_zero, list(named.values())[:2])]):
            like, _ = self.shapes(operator, *schema_of(operator).arrange(named))
            return self._zeros(list(like.shape), like.dtype, like.device)
        return super().call(operator, named)

    def _zeros(self, shape: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
        blank = self.recorder.blank(shape, None, dtype, device)
        schema = schema_of(_ZEROS)
        return self.record(_ZEROS, *schema.arrange({"size": shape, "dtype": dtype}), blank)
