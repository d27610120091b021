"""from_pretrained: a transformers model, from its name to its devices."""

import dataclasses
import importlib.util
import os
from collections.abc import Callable
from typing import Any

import torch

from torch_bridge.errors import BridgeError, missing_extra
from torch_bridge.module import JittableModule
from torch_bridge.options import Options
from torch_bridge.pretrained.placing import fill, hollow

_OPTIONS = [field.name for field in dataclasses.fields(Options) if field.name != "cache_dir"]


def from_pretrained(
    model_class: Any,
    name_or_folder: str | os.PathLike[str],
    /,
    *model_args: Any,
    prepare: Callable[[Any], torch.nn.Module | None] | None = None,
    program_cache_dir: str | os.PathLike[str] | None = None,
    **keywords: Any,
) -> Any:
    """`JittableModule(model_class.from_pretrained(...))`, without the whole model on the host.

    Args:
        model_class: A model class of transformers, or an Auto class.
        name_or_folder: A name on the Hugging Face hub, or a folder. Only safetensors are read.
        model_args: For the model's constructor.
        prepare: Changes the model before its weights are placed, as by freezing layers or adding
            adapters. It returns the module to wrap, or None for the one that it was given.
        program_cache_dir: The wrapper's `cache_dir`. Here that name is for downloads.
        keywords: The options of `JittableModule`, such as `mesh` and `sharding`, and those of
            transformers' `from_pretrained`, such as `dtype` and `num_labels`.

    Returns:
        The wrapper, in eval mode; with `output_loading_info=True`, transformers' report too.
    """
    if importlib.util.find_spec("transformers") is None:
        raise missing_extra("from_pretrained", "transformers", "hf")
    from torch_bridge.pretrained.building import built

    if prepare is not None and not callable(prepare):
        raise BridgeError(f"prepare={prepare!r} is not a function that takes the model")
    options = {name: keywords.pop(name) for name in _OPTIONS if name in keywords}
    options["cache_dir"] = program_cache_dir
    # A wrong option need not wait for a download.
    Options(**{name: value for name, value in options.items() if value is not None})
    reports = keywords.pop("output_loading_info", False)
    with (
        torch.inference_mode(False),
        built(model_class, name_or_folder, model_args, keywords) as (model, report),
    ):
        prepared = None if prepare is None else prepare(model)
        if isinstance(prepared, JittableModule) or not isinstance(prepared, torch.nn.Module | None):
            raise BridgeError(
                f"prepare returned a {type(prepared).__name__}. Return the plain module, or None"
            )
        model = model if prepared is None else prepared
        values = hollow(model)
        fast = JittableModule(model, **options)
        with fast._core.locked():
            fill(fast._core.store, values)
    return (fast, report) if reports else fast
