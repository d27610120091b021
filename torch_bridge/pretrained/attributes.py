"""The model's attributes as its wrapper shows them: current, and gathered only if need be."""

import functools
import types
from collections.abc import Callable
from typing import Any

import torch

from torch_bridge.drivers.generation.entry import BATCHING, batching
from torch_bridge.drivers.generation.stand_in import with_compiled_calls
from torch_bridge.stages import Core
from torch_bridge.state.convert import home_of

_BASES = {
    ("diffusers", "ModelMixin"), ("lightning", "LightningModule"), ("peft", "PeftModel"),
    ("pytorch_lightning", "LightningModule"), ("transformers", "PreTrainedModel"),
}  # fmt: skip
# Methods of transformers, PEFT and diffusers that neither read a weight nor return one.
_WITHOUT_WEIGHTS = {
    "activation_checkpointing_disable", "activation_checkpointing_enable", "active_adapters",
    "add_model_tags", "can_generate", "disable_gradient_checkpointing",
    "disable_input_require_grads", "enable_gradient_checkpointing", "enable_input_require_grads",
    "get_experts_implementation", "get_memory_footprint", "get_nb_trainable_parameters",
    "gradient_checkpointing_disable", "gradient_checkpointing_enable", "loss_function",
    "num_parameters", "print_trainable_parameters", "set_attn_implementation",
    "set_experts_implementation",
}  # fmt: skip


def passed_on(core: Core, name: str, write_back: Callable[[], None]) -> Any:
    """The model's attribute, after `write_back` if it may lead to the weights."""
    model = core.model
    value = getattr(model, name)
    if name == "device" and isinstance(value, torch.device) and value.type == "meta":
        return home_of(model)  # Where arguments belong.
    if name == "save_pretrained" and callable(value):
        from torch_bridge.pretrained.saving import save_pretrained

        return functools.wraps(value)(functools.partial(save_pretrained, core))
    if name in BATCHING:
        return batching(core, name)
    if isinstance(value, torch.Tensor):
        write_back()
        return getattr(model, name)  # A meta tensor has been replaced.
    if callable(value) and not isinstance(value, type) and not _needs_no_weights(name, value):
        write_back()
    is_own = type(value) is types.MethodType and value.__self__ is model
    if is_own and not hasattr(torch.nn.Module, name) and not _needs_no_weights(name, value):
        return with_compiled_calls(core, value)
    return value


def passes_for(model: Any) -> bool:
    """Whether a model is of a library that trains or saves it by its class."""
    names = ((kind.__module__.partition(".")[0], kind.__name__) for kind in type(model).__mro__)
    return not _BASES.isdisjoint(names)


def _needs_no_weights(name: str, method: Any) -> bool:
    """A method of the user's own may do anything, whatever its name."""
    library = str(getattr(method, "__module__", "")).partition(".")[0]
    return name in _WITHOUT_WEIGHTS and library in ("diffusers", "peft", "transformers")
