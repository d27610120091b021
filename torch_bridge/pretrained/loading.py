"""load_safetensors: fills a model that the user has built, or changes nothing and raises."""

import logging
import sys
from collections.abc import Mapping
from typing import Any

import torch

from torch_bridge.compat import torch_private
from torch_bridge.errors import BridgeError
from torch_bridge.pretrained.deferred import Deferred, holding
from torch_bridge.pretrained.placing import arrays_for, in_place_of
from torch_bridge.pretrained.stored import files_at, opened, refuse_codes
from torch_bridge.signature.subclasses import has_parts
from torch_bridge.state.slot import Slot
from torch_bridge.state.store import BUFFERS, PARAMS, Store

log = logging.getLogger("torch_bridge")


def load_safetensors(store: Store, path: Any) -> None:
    """Give every parameter and persistent buffer its value.

    `path` is a file, a list of files, or a folder as transformers' `save_pretrained` writes it.
    """
    store.take_edits()
    model, named = store.model, store.tensors(PARAMS) | store.tensors(BUFFERS)
    entries = model.state_dict(keep_vars=True)
    if whole := next((name for name, entry in entries.items() if _is_whole(entry)), None):
        raise BridgeError(
            f"{whole!r} is a tensor subclass, which load_safetensors cannot fill. Load the weights "
            "before you quantise the model, or use load_state_dict"
        )
    persistent = entries.keys()
    with opened(files_at(path)) as stored:
        values, unused = _by_name(model, named, stored)
        for name, value in values.items():
            refuse_codes(stored, value, named[name], unused)
            if value.shape != named[name].shape:
                raise BridgeError(
                    f"{name!r} has the shape {list(value.shape)} in {path}, but "
                    f"{list(named[name].shape)} in the model. Build the model as the saved one "
                    "was built"
                )
        found, untied = _by_slot(store, named, values)
        absent = [name for name, tensor in named.items() if store.slot(tensor) not in found]
        if missing := [name for name in absent if name in persistent]:
            hint = ". torch_bridge.from_pretrained initializes them" * _is_transformers(model)
            raise BridgeError(
                f"{path} lacks {len(missing)} of the model's tensors: {missing[:5]}{hint}"
            )
        if unused:
            log.warning("the model has no place for %d tensors: %s", len(unused), unused[:5])
        empty = [n for n in absent if named[n].is_meta and not store.slot(named[n]).ahead]
        computed = _compute_buffers(model, empty)
        found |= {store.slot(named[name]): holding(value) for name, value in computed.items()}
        arrays = arrays_for(found)
    for name, tensor in untied.items():
        parent, _, leaf = name.rpartition(".")
        setattr(model.get_submodule(parent), leaf, tensor)
        _declared_ties(model).pop(name)
    store.tensors(PARAMS)
    for slot, array in arrays.items():
        slot.advance(array)


def _is_whole(entry: Any) -> bool:
    return isinstance(entry, torch.Tensor) and has_parts(entry)


def _is_transformers(model: torch.nn.Module) -> bool:
    modeling = sys.modules.get("transformers.modeling_utils")
    return modeling is not None and isinstance(model, modeling.PreTrainedModel)


def _declared_ties(model: Any) -> dict[str, str]:
    """The names that a transformers model ties to others, unless its checkpoint disagrees."""
    return getattr(model, "all_tied_weights_keys", {})


def _by_name(
    model: torch.nn.Module, names: Any, stored: Mapping[str, Deferred]
) -> tuple[dict[str, Deferred], list[str]]:
    """The stored values under the model's names, and the keys that are left over."""
    values: dict[str, Deferred] = {}
    left = set(stored)
    if _is_transformers(model):
        from torch_bridge.pretrained.conversion import converted

        values, left = converted(model, stored)
        values = {name: value for name, value in values.items() if name in names}
    prefix, free = f"{getattr(model, 'base_model_prefix', '')}.", set(left)
    for name in names.keys() - values.keys():
        spellings = name, name.removeprefix(prefix), prefix + name
        if key := next((key for key in spellings if key in free), None):
            values[name] = stored[key]
            left.discard(key)
    return {name: values[name] for name in names if name in values}, sorted(left)


def _by_slot(
    store: Store, named: Mapping[str, torch.Tensor], values: Mapping[str, Deferred]
) -> tuple[dict[Slot, Deferred], dict[str, torch.Tensor]]:
    """Each slot's values, and new tensors for the tied names that have values of their own."""
    declared = _declared_ties(store.model)
    first: dict[Slot, str] = {}
    untied = {}
    for name in sorted(values, key=declared.__contains__):
        tensor = named[name]
        other = first.setdefault(store.slot(tensor), name)
        if other == name or _are_equal(values[name], values[other]):
            continue
        if not (tensor.is_meta and name in declared):
            raise BridgeError(
                f"{other!r} and {name!r} are one tensor in the model, but the checkpoint has "
                "different values for them. Give each a parameter of its own, or use "
                "torch_bridge.from_pretrained"
            )
        log.warning("%s is not tied to %s, since the checkpoint has its own values", name, other)
        untied[name] = in_place_of(tensor, torch.empty_like(tensor))
        slot = store.slot(untied[name])
        slot.name = first[slot] = name
    return {slot: values[name] for slot, name in first.items()}, untied


def _are_equal(one: Deferred, other: Deferred) -> bool:
    a, b = one.read(), other.read().to(one.dtype)
    return torch.equal(a, b) or bool(((a == b) | (a.isnan() & b.isnan())).all())


def _compute_buffers(model: torch.nn.Module, names: list[str]) -> dict[str, torch.Tensor]:
    """Buffers that no file holds, such as rotary frequencies, from transformers' initialisers."""
    computed = {}
    for name in names:
        path, _, leaf = name.rpartition(".")
        module = model.get_submodule(path)
        owners = [model.get_submodule(path.rsplit(".", n)[0]) for n in range(path.count(".") + 1)]
        owner: Any = next((m for m in [*owners, model] if hasattr(m, "_init_weights")), None)
        before = dict(torch_private.buffers_of(module))
        with torch.inference_mode(False):  # So that it counts writes.
            blank = torch.zeros_like(module.get_buffer(leaf), device="cpu")
        if owner is not None and all(t.is_meta for t in module.state_dict().values()):
            torch_private.buffers_of(module)[leaf] = blank
            try:
                with torch.no_grad(), torch.random.fork_rng(devices=[]), torch.device("cpu"):
                    owner._init_weights(module)
                value = module.get_buffer(leaf)
            finally:
                torch_private.buffers_of(module).update(before)
            if not value.is_meta and (value is not blank or torch_private.version(blank)):
                computed[name] = value
                continue
        raise BridgeError(
            f"the buffer {name!r} is on the meta device, and is not saved with the weights. Assign "
            "it a tensor with its values before loading"
        )
    return computed
