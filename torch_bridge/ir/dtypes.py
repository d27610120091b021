"""The correspondence of torch and JAX dtypes, and torch's promotion rules."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

from torch_bridge.errors import Untraceable

SCALARS = (bool, int, float, complex)
_NAMES = (
    "bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 bfloat16 float32 float64 "
    "complex64 complex128 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz"
)
_TO_NUMPY = {getattr(torch, name): np.dtype(getattr(jnp, name)) for name in _NAMES.split()}
_TO_TORCH = {numpy: dtype for dtype, numpy in _TO_NUMPY.items()}
# Where a cast to a float without infinities stops. XLA gives NaN beyond it, and so did torch 2.11.
_BEYOND = torch.tensor(1e3, device="cpu").to(torch.float8_e4m3fn).item()
SATURATES_AT = {np.dtype(jnp.float8_e4m3fn): _BEYOND} if _BEYOND == _BEYOND else {}


def exact_dtype(dtype: torch.dtype) -> np.dtype:
    """The NumPy dtype with the same bits."""
    if dtype not in _TO_NUMPY:
        raise Untraceable(f"JAX has no equivalent of {dtype}; convert the tensor to another dtype")
    return _TO_NUMPY[dtype]


def jax_dtype(dtype: torch.dtype) -> np.dtype:
    """The dtype that stands for `dtype` in the ambient mode: 32 bits wide unless x64 is on."""
    return jax.dtypes.canonicalize_dtype(exact_dtype(dtype))


def torch_dtype(dtype: Any) -> torch.dtype:
    """The torch dtype with the same bits as a NumPy or JAX one."""
    if dtype not in _TO_TORCH:
        raise Untraceable(f"PyTorch has no equivalent of {dtype}; pass an array of numbers")
    return _TO_TORCH[dtype]


def accumulator(dtype: Any) -> np.dtype:
    """The dtype in which torch computes on `dtype`: float32 for the narrower floats."""
    dtype = np.dtype(dtype)
    return np.dtype(np.float32) if is_float(dtype) and dtype.itemsize < 4 else dtype


def promoted(left: Any, right: Any) -> np.dtype:
    """The common dtype of two arrays or Python scalars, by torch's rules rather than JAX's."""

    def like(value: Any) -> Any:
        if isinstance(value, SCALARS):
            return value
        if not hasattr(value, "shape"):  # A symbolic dimension.
            return 0
        shape = (1,) if value.shape else ()
        return torch.empty(shape, dtype=torch_dtype(value.dtype), device="meta")

    return jax_dtype(torch.result_type(like(left), like(right)))


def is_float(dtype: Any) -> bool:
    """Whether `dtype` is a real floating-point type."""
    return jnp.issubdtype(dtype, jnp.floating)


def is_code(dtype: torch.dtype) -> bool:
    """Whether a quantised weight may be stored in `dtype`, one or several numbers to an element."""
    return (dtype.itemsize == 1 and dtype != torch.bool) or dtype in (torch.int16, torch.int32)


def is_complex(dtype: Any) -> bool:
    """Whether `dtype` is a complex type."""
    return np.dtype(dtype).kind == "c"


def is_exact(dtype: Any) -> bool:
    """Whether `dtype` is an integer type or bool."""
    return np.dtype(dtype).kind in "biu"
