"""Runs a model's `generate` on a stand-in for the model."""

import sys
import types
from typing import Any

import jax
import numpy as np
import torch

from torch_bridge.drivers.generation.fetching import fetching
from torch_bridge.drivers.generation.stand_in import Run
from torch_bridge.errors import BridgeError
from torch_bridge.signature.template import converted
from torch_bridge.stages import Core
from torch_bridge.state.convert import copy_to_torch
from torch_bridge.xla import signals, turns
from torch_bridge.xla.mode import program_mode

# transformers' methods for continuous batching.
BATCHING = (
    "continuous_batching_context_manager", "destroy_cached_continuous_batching_manager",
    "generate_batch", "init_continuous_batching",
)  # fmt: skip


def run_of(core: Core, lowers: bool = False) -> Run:
    """With `lowers`, nothing runs, and `generate` gives the list of the programs that would."""
    turns.refuse_if_forked()
    return Run(core, _drivers(core.model), [] if lowers else None)


def generate(run: Run, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """What `model.generate(*args, **kwargs)` returns, in the kind of arrays that it is given."""
    core, model, lowers = run.core, run.core.model, run.lowered is not None
    method = getattr(model, "generate", None)
    if not callable(method):
        raise BridgeError(
            f"{type(model).__name__} has no generate method. Wrap a model with a language-model "
            "head, such as one from AutoModelForCausalLM or AutoModelForSeq2SeqLM"
        )
    if lowers and not run.drivers:
        raise BridgeError("lower_generate is for transformers' models. Use lower() on the forward")
    if isinstance(method, types.MethodType) and method.__self__ is model:
        method = types.MethodType(method.__func__, run.stand_in(""))
    else:
        method = run.stand_in("").generate

    given = [*args, *kwargs.values()]
    from_jax = any(isinstance(value, (jax.Array, np.ndarray)) for value in given)
    from_jax &= not any(isinstance(value, torch.Tensor) for value in given)
    with fetching(core):
        result = method(*map(_as_tensor, args), **{k: _as_tensor(v) for k, v in kwargs.items()})
    if not run.calls:
        run.slow_path(
            f"{type(model).__name__}.generate did not call the model, so it ran in eager PyTorch. "
            "Compile the parts that it calls, by wrapping each in a JittableModule",
        )
    if lowers:
        return run.lowered
    if not from_jax:
        return result
    with signals.held, program_mode():
        return converted(result, torch.Tensor, core.placement.argument)


def batching(core: Core, name: str) -> Any:
    """One of `BATCHING`, of the module or of the transformers model to which it passes that on."""
    run = run_of(core)
    path = next(iter(run.drivers), None)
    if path is None or (path and hasattr(type(core.model), name)):
        return getattr(core.model, name)
    twin = run.stand_in(path)
    return types.MethodType(getattr(type(twin), name), twin)


def _as_tensor(value: Any) -> Any:
    if not isinstance(value, (jax.Array, np.ndarray)):
        return value
    tensor = copy_to_torch(value)
    return tensor.long() if tensor.dtype == torch.int32 else tensor


def _drivers(model: torch.nn.Module) -> dict[str, type]:
    """The transformers models in a module: itself, or those that an adapter library wraps."""
    if "transformers" not in sys.modules:
        return {}
    from torch_bridge.drivers.generation.driver import Driver, GenerationMixin

    modules = model.named_modules()  # A wrapper among them passes for its model to `isinstance`.
    return {path: Driver for path, m in modules if issubclass(type(m), GenerationMixin)}
