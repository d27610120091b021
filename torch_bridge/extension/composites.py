"""Keeps a composite operator whole during capture, so that a user's rule for it is reached.

PyTorch takes an operator such as `linear` apart at the autograd level, above the tracer. A kernel
at that level records it as one node during capture, and does what PyTorch would at other times.
"""

import functools
from typing import Any

import torch

from torch_bridge.capture.tracer import Tracer
from torch_bridge.capture.whole import _Whole
from torch_bridge.compat import torch_private
from torch_bridge.ir.schemas import map_tensors, schema_of, tensors_in
from torch_bridge.ops.registry import REPLACED

_KEYS = torch_private.DispatchKey


def is_taken_apart(operator: Any) -> bool:
    """Whether the tracer only ever sees the parts of an operator."""
    has_kernel = functools.partial(torch_private.has_kernel_for, operator.name())
    own = (_KEYS.CPU, _KEYS.Autograd, _KEYS.CompositeExplicitAutograd)
    return has_kernel(_KEYS.CompositeImplicitAutograd) and not any(map(has_kernel, own))


@functools.cache
def keep_whole(operator: Any) -> torch.library.Library:
    """Register the kernel, once. It lasts as long as the library, which the cache holds."""
    schema = schema_of(operator)

    def kernel(*args: Any, **kwargs: Any) -> Any:
        tracers = [mode for mode in torch_private.dispatch_modes() if isinstance(mode, Tracer)]
        if not tracers or tracers[-1]._paused or operator not in REPLACED:
            kernel = torch_private.call_kernel(operator)
            return kernel(_KEYS.CompositeImplicitAutograd, *args, **kwargs)
        named = map_tensors(tracers[-1].inputs.stand_in, schema.bind(args, kwargs))
        call = schema.arrange(named)
        return _Whole.apply(tracers[-1], operator, call, *tensors_in(call[0]))

    library = torch.library.Library(operator.namespace, "IMPL")
    for key in ("AutogradCPU", "AutogradCUDA"):
        library.impl(operator, kernel, key)
    return library
