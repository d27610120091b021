"""Has transformers' own `from_pretrained` build a model whose weights are still in their files."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

import transformers

from torch_bridge.compat import transformers_private
from torch_bridge.errors import BridgeError, BridgeTypeError
from torch_bridge.pretrained.deferred import Deferred
from torch_bridge.pretrained.source import Source
from torch_bridge.pretrained.stored import UNQUANTIZED, opened, refuse_codes

_ON_HOST = "Load the model with transformers, and wrap it in a JittableModule"
_REFUSED = {
    name: way_out
    for way_out, names in {
        "Pass device=, or mesh= and sharding=": "device_map device_mesh distributed_config "
        "max_memory offload_buffers offload_folder tp_plan tp_size",
        UNQUANTIZED: "gguf_file load_in_4bit load_in_8bit quantization_config",
        "JAX runs no kernels from the hub": "kernel_config use_kernels",
        "Add adapters with prepare=": "adapter_kwargs adapter_name",
        _ON_HOST: "state_dict target_lang",
    }.items()
    for name in names.split()
}
_FOR_THE_LOADER = (
    "disable_mmap", "dtype", "fusion_config", "generation_config", "ignore_mismatched_sizes",
    "key_mapping", "low_cpu_mem_usage", "torch_dtype", "tqdm_class", "weights_only",
)  # fmt: skip


@contextlib.contextmanager
def built(kind: Any, name: Any, args: Any, keywords: dict[str, Any]) -> Iterator[tuple[Any, Any]]:
    """The model and transformers' report. Its weights can be read until the block ends."""
    kinds = transformers.PreTrainedModel, transformers_private.AutoClass
    if not (isinstance(kind, type) and issubclass(kind, kinds)):
        raise BridgeError(
            f"from_pretrained takes a model class of transformers first, such as "
            f"AutoModelForCausalLM, not {kind!r}. For another model, use load_safetensors"
        )
    for keyword, way_out in _REFUSED.items():
        if keywords.pop(keyword, None) not in (None, False):
            raise BridgeError(f"from_pretrained cannot follow {keyword}=. {way_out}")
    if keywords.pop("use_safetensors", None) is False:
        raise BridgeError(f"from_pretrained reads only safetensors files. {_ON_HOST}")
    loader = {key: keywords.pop(key) for key in _FOR_THE_LOADER if key in keywords}
    variant = keywords.pop("variant", None)
    with _reporting(name):
        source = Source(name, keywords)
        _refuse_adapter(source)
        config, rest = _configuration(kind, source, keywords)
        is_auto = not issubclass(kind, transformers.PreTrainedModel)
        if is_auto:
            kind, config = _chosen(kind, config)
        _require_standard(kind)
        files = source.weights(config, variant)
    with opened(files) as stored:
        with _reporting(name):
            model, report = kind.from_pretrained(
                None, *args, config=config, state_dict=dict(stored), output_loading_info=True,
                use_kernels=False, **loader, **rest,
            )  # fmt: skip
            _name(model, source.name)
            if model.can_generate() and hasattr(model, "adjust_generation_fn"):
                model.adjust_generation_fn(
                    loader.get("generation_config"), is_auto, None, source.name,
                    trust_remote_code=False, **source.hub, **(rest if is_auto else keywords),
                )  # fmt: skip
        for tensor in model.state_dict(keep_vars=True).values():
            if isinstance(tensor, Deferred):
                refuse_codes(stored, tensor, tensor, report["unexpected_keys"])
        yield model, report


@contextlib.contextmanager
def _reporting(name: Any) -> Iterator[None]:
    try:
        yield
    except BridgeError:
        raise
    except Exception as error:  # transformers and the hub's client raise many kinds.
        kind = BridgeTypeError if isinstance(error, TypeError) else BridgeError
        raise kind(f"transformers cannot load {name}: {error}") from error


def _refuse_adapter(source: Source) -> None:
    if source.find("adapter_config.json"):
        raise BridgeError(
            f"{source.name} holds a PEFT adapter. Pass the name of its base model, and "
            f"prepare=lambda model: peft.PeftModel.from_pretrained(model, {source.name!r})"
        )


def _chosen(auto: Any, config: Any) -> tuple[Any, Any]:
    """The class that an Auto class stands for, and the part of the configuration that it takes."""
    classes = transformers_private.classes_of(auto)
    if type(config) not in classes:
        raise BridgeError(
            f"{auto.__name__} has no class for a model of the type {config.model_type!r}. Pass "
            f"another Auto class, or the model's own: {config.architectures or 'see its docs'}"
        )
    kind = transformers_private.class_for(config, classes)
    is_text_part = kind.config_class is config.sub_configs.get("text_config")
    return kind, config.get_text_config() if is_text_part else config


def _require_standard(kind: Any) -> None:
    """A class's own `from_pretrained` may need the name, which it is not given."""
    if kind.from_pretrained.__func__ is not transformers.PreTrainedModel.from_pretrained.__func__:
        raise BridgeError(f"{kind.__name__} has a from_pretrained of its own. {_ON_HOST}")


def _configuration(kind: Any, source: Source, keywords: dict[str, Any]) -> tuple[Any, Any]:
    """The configuration with its overrides, and the keywords that are left for the model."""
    config, trusts = keywords.pop("config", None), keywords.pop("trust_remote_code", None)
    is_auto, rest = not issubclass(kind, transformers.PreTrainedModel), dict(keywords)
    if not isinstance(config, transformers.PreTrainedConfig):
        place = source.name if config is None else os.path.expanduser(config)
        if is_auto:
            settings, _ = transformers.PreTrainedConfig.get_config_dict(place, **source.hub)
            known = settings.get("model_type") in transformers.CONFIG_MAPPING
            _refuse_code(source, settings.get("auto_map") and not known)
        reader = transformers.AutoConfig if is_auto else kind.config_class
        trust = {"trust_remote_code": False} if is_auto else {}
        config, rest = reader.from_pretrained(
            place, return_unused_kwargs=True, **source.hub, **trust, **rest
        )
    if is_auto:
        _refuse_code(source, trusts and kind.__name__ in getattr(config, "auto_map", ()))
    for part in (config, config.get_text_config(decoder=True)):
        if getattr(part, "quantization_config", None) is not None:
            raise BridgeError(f"{source.name} is quantized, which this cannot load. {UNQUANTIZED}")
    rest.pop("name_or_path", None)
    return config, rest


def _refuse_code(source: Source, is_needed: Any) -> None:
    if is_needed:
        raise BridgeError(
            f"{source.name} comes with code of its own, which is never run here. Import its "
            "model class yourself, and pass that in the place of the Auto class"
        )


def _name(model: Any, name: str) -> None:
    """What transformers notes of a model's origin. PEFT saves it with an adapter."""
    model.config.name_or_path = name
    for module in model.modules():
        if isinstance(module, transformers.PreTrainedModel) and module.config is model.config:
            module.name_or_path = name
