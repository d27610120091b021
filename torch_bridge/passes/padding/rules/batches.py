"""Operators that cannot be masked along their last axes, but take a padded batch of those.

The padding repeats the first entry, so that it passes every check that the true entries pass.
"""

import functools
from typing import Any

import torch
from torch import Tensor, fx

from torch_bridge.ir.graph import Spec
from torch_bridge.ir.schemas import schema_of
from torch_bridge.passes.padding.bounds import Unmaskable, is_symbolic
from torch_bridge.passes.padding.builder import Builder
from torch_bridge.passes.padding.registry import masks
from torch_bridge.passes.padding.values import Padded, dims_of

_MATRICES = """
    _cholesky_solve_helper _linalg_eigh _linalg_eigvals _linalg_solve_ex _linalg_svd cholesky
    cholesky_inverse cholesky_solve geqrf linalg_cholesky_ex linalg_eig linalg_inv_ex linalg_lu
    linalg_lu_factor_ex linalg_matrix_exp linalg_qr linalg_solve_triangular triangular_solve
"""
_IMAGES = """
    grid_sampler_2d grid_sampler_3d grid_sampler_2d_backward grid_sampler_3d_backward
    max_unpool2d max_unpool3d
"""
_RESIZINGS = """
    upsample_nearest1d upsample_nearest2d upsample_nearest3d _upsample_nearest_exact1d
    _upsample_nearest_exact2d _upsample_nearest_exact3d upsample_linear1d upsample_bilinear2d
    upsample_trilinear3d upsample_bicubic2d _upsample_bilinear2d_aa _upsample_bicubic2d_aa
"""


def _repeating(p: Builder, x: Padded) -> Tensor:
    tensor = x.tensor
    for dim in filter(x.varies, range(x.ndim)):
        if not p.decide(x.shape[dim] > 0):
            raise Unmaskable(x.shape[dim])
        padding = p.along(p.padding(x.axes[dim]), dim, x.ndim)
        tensor = torch.where(padding, tensor.narrow(dim, 0, 1), tensor)
    return tensor


def _batched(core: slice | None, p: Builder, *args: Any, **kwargs: Any) -> Any:
    """`core` has the axes that the operator looks along, or None if its `dim` names them."""
    schema = schema_of(p.node.target)
    named = schema.bind(args, kwargs)
    operands = [x for x in named.values() if isinstance(x, Padded)]
    results = [p.out] if isinstance(p.out, Spec) else [spec for spec in p.out if spec]
    if core is None:
        looked = [operands[0].shape[dim] for dim in dims_of(operands[0], named["dim"])]
    else:
        looked = [size for x in operands for size in x.shape[core]]
        looked += results[0].shape[core] if core.start > 0 else ()
    if any(map(is_symbolic, looked)):
        raise Unmaskable(*looked)
    if "input_size" in named:
        named["input_size"] = list(p.shape)
    given = fx.node.map_aggregate(named, lambda x: _repeating(p, x) if isinstance(x, Padded) else x)
    positional, keywords = schema.arrange(given)
    return p.same(*positional, **keywords)


for _names, _core in (
    (_MATRICES.split(), slice(-2, None)),
    (["_cdist_forward"], slice(-1, None)),
    (_IMAGES.split(), slice(1, None)),
    (
        [name + end for name in _RESIZINGS.split() for end in (".default", "_backward")],
        slice(2, None),
    ),
    (["_fft_c2c", "_fft_r2c", "_fft_c2r", "mode.default"], None),
):
    masks(*_names, along=())(functools.partial(_batched, _core))


@masks("_linalg_check_errors", along=())
def _check_errors(p: Builder, info: Padded, *args: Any, **kwargs: Any) -> None:
    p.same(p.filled(info, 0), *args, **kwargs)


@masks("_cdist_backward", along=())
def _cdist_backward(p: Builder, *args: Any) -> Tensor:
    return p.same(*(p.filled(x, 0) if isinstance(x, Padded) else x for x in args))
