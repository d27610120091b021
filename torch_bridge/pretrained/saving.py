"""save_pretrained, for a model whose weights are on the devices."""

import contextlib
import inspect
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import torch

from torch_bridge.drivers.training import processes
from torch_bridge.errors import BridgeError, BridgeTypeError
from torch_bridge.files.paths import as_path
from torch_bridge.pretrained.deferred import Deferred, deferred
from torch_bridge.signature.subclasses import has_parts
from torch_bridge.signature.surroundings import memory_of
from torch_bridge.stages import Core
from torch_bridge.state.store import Store, gathered


def save_pretrained(core: Core, /, *args: Any, **kwargs: Any) -> Any:
    """What the model's own method does. Every process calls it, and one writes."""
    model: Any = core.model
    is_plain = _has_method_of(model, "transformers.modeling_utils", "PreTrainedModel")
    is_peft = _has_method_of(model, "peft.peft_model", "PeftModel")
    if not (is_plain or is_peft):  # Nobody knows what the method reads.
        with core.reading():
            core.store.write_back()
        return model.save_pretrained(*args, **kwargs)
    try:
        given = inspect.signature(model.save_pretrained).bind(*args, **kwargs).arguments
    except TypeError as error:
        raise BridgeTypeError(f"save_pretrained: {error}") from None
    options = given.pop("kwargs", {}) | given
    folder = as_path(options.pop("save_directory"), "save_directory")
    each = processes.each if core.placement.spans_processes else lambda work: [work()]
    willing = each(lambda: bool(options.pop("is_main_process", True)))
    if not any(willing):
        return None
    writes = len(willing) == 1 or willing.index(True) == jax.process_index()

    def write(work: Callable[[], Any]) -> None:
        """One process does the work. All wait for it, and all raise if it fails."""
        each(work if writes else lambda: None)

    with core.reading(), _reporting(folder):
        write(lambda: _require_folder(folder))
        core.store.write_back_in_place()
        if is_peft or _has_adapters(model):
            options["state_dict"] = _for_adapters(core.store, options, is_peft)
        elif _is_special(model, options):
            core.store.write_back()
        else:
            from torch_bridge.pretrained.writing import write_model

            return write_model(model, folder, options, _reader(core.store), write)
        return write(lambda: model.save_pretrained(str(folder), **options))


def _has_method_of(model: Any, module: str, kind: str) -> bool:
    if module not in sys.modules:
        return False
    method = getattr(model.save_pretrained, "__func__", None)
    return method is getattr(sys.modules[module], kind).save_pretrained


def _has_adapters(model: Any) -> bool:
    from torch_bridge.compat import transformers_private

    return bool(transformers_private.has_adapters(model))


def _is_special(model: Any, options: dict[str, Any]) -> bool:
    wishes = options.get("push_to_hub") or options.get("distributed_checkpoint")
    is_quantized = getattr(model, "hf_quantizer", None) or any(map(has_parts, model.parameters()))
    return bool(wishes or is_quantized or hasattr(model, "hf_device_map"))


def _require_folder(folder: Path) -> None:
    if folder.is_file():
        raise BridgeError(f"save_pretrained needs a folder, and {folder} is a file")


@contextlib.contextmanager
def _reporting(folder: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        raise BridgeError(f"cannot save the model to {folder}: {error}") from error


def _reader(store: Store) -> Any:
    """The function that gives, for an entry of the model's state dict, its current values."""
    slots = {memory_of(slot.tensor): slot for slot in store.ahead()}

    def current(name: str, tensor: torch.Tensor) -> Deferred:
        if not tensor.is_meta:
            return deferred(
                name, tensor.shape, tensor.dtype, lambda: tensor.detach().cpu().contiguous()
            )
        if (slot := slots.get(memory_of(tensor))) is None:
            raise BridgeError(
                f"{name} is on the meta device and has no values to save. Load them with "
                "load_safetensors(); if a hook computes them, call write_back() first"
            )
        return deferred(name, tensor.shape, tensor.dtype, lambda: gathered(slot))

    return current


def _for_adapters(store: Store, options: dict[str, Any], is_peft: bool) -> Any:
    """A state dict with values for those entries that PEFT saves."""
    from peft import get_peft_model_state_dict

    model: Any = store.model
    state, current = options.get("state_dict"), _reader(store)
    state = model.state_dict() if state is None else state
    state = {n: current(n, x) if getattr(x, "is_meta", False) else x for n, x in state.items()}
    if not any(isinstance(x, Deferred) for x in state.values()):
        return state
    embeddings: Any = options.get("save_embedding_layers", "auto") if is_peft else "auto"
    needed: set[str] = set()
    for adapter in model.peft_config:
        chosen = get_peft_model_state_dict(
            model, dict(state), adapter, save_embedding_layers=embeddings
        )
        needed.update(*(x.memory.sources for x in chosen.values() if isinstance(x, Deferred)))
    return {name: x.read() if name in needed else x for name, x in state.items()}
