"""Loads a transformers model from a folder or the hub: safetensors only, and none of its code."""

import contextlib
import importlib.util
import json
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from torch_bridge.errors import BridgeError, missing_extra
from torch_bridge.files.paths import as_path

_CONFIG, _WEIGHTS, _INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"
_FACTORY = "Build the model in a function of your own, and pass package.module:function"
_PATIENCE = 5  # Seconds. The hub's client would retry for minutes.


class Unavailable(BridgeError):
    """No model can be had here: the hub does not answer, or transformers is not installed."""


def load_pretrained(name: str) -> torch.nn.Module:
    """The model in a folder or under a name on the hub, in float32 and in eval mode."""
    settings = fetch_settings(name)
    model_class, config = _architecture(name, settings)
    weights = _weights(name)
    with _building(name):
        # Given a path, transformers would follow the folder's indexes and adapters to pickles.
        return model_class.from_pretrained(
            None, config=config, state_dict=weights, dtype=torch.float32
        )


def without_weights(name: str, settings: dict[str, Any], dtype: Any) -> torch.nn.Module:
    """The model of a configuration on the meta device, by default in the dtype that it names."""
    model_class, config = _architecture(name, settings)
    dtype = dtype or config.dtype or config.get_text_config().dtype or torch.float32
    with _building(name), torch.device("meta"):
        return model_class._from_config(config, dtype=dtype).eval()


def fetch_settings(name: str) -> dict[str, Any]:
    """What a model's config.json holds. No other file is fetched."""
    if importlib.util.find_spec("transformers") is None:
        raise Unavailable(*missing_extra(f"loading {name}", "transformers", "hf").args)
    config_file = _fetch(name, _CONFIG)
    if config_file is None:
        raise BridgeError(f"{name} has no {_CONFIG}, so it is not a transformers model. {_FACTORY}")
    return _read_json(config_file)


def _architecture(name: str, settings: dict[str, Any]) -> tuple[Any, Any]:
    """The model's class, and its configuration."""
    import transformers

    if str(settings.get("model_type")) not in transformers.CONFIG_MAPPING:
        raise BridgeError(
            f"transformers has no model of the type {settings.get('model_type')!r}, and code that "
            f"comes with a model is never run. {_FACTORY}"
        )
    if "quantization_config" in settings:
        raise BridgeError(f"{name} is quantized, which this cannot load. Use its unquantized form")
    with _building(name):
        config = transformers.CONFIG_MAPPING[settings["model_type"]].from_dict(_local(settings))
        named = (getattr(transformers, str(kind), None) for kind in config.architectures or ())
        fitting = (kind for kind in named if getattr(kind, "config_class", None) is type(config))
        return next(fitting, None) or transformers.MODEL_MAPPING[type(config)], config


@contextlib.contextmanager
def _building(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise BridgeError(f"transformers cannot build {name}: {error}. {_FACTORY}") from error


def _local(settings: Any) -> Any:
    """A configuration without its choices of kernels, which may name code on the hub."""
    if not isinstance(settings, dict):
        return settings
    return {key: _local(value) for key, value in settings.items() if "_implementation" not in key}


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, TypeError, ValueError) as error:
        raise BridgeError(f"{path} does not hold a JSON object: {error}") from None


def _weights(name: str) -> dict[str, torch.Tensor]:
    files = [_fetch(name, _WEIGHTS)]
    if files[0] is None and (index := _fetch(name, _INDEX)) is not None:
        shards = sorted(set(map(str, _read_json(index).get("weight_map", {}).values())))
        usable = all(Path(s).name == s and s.endswith(".safetensors") for s in shards)
        files = [_fetch(name, shard) for shard in shards] if usable and shards else [None]
    weights = {}
    for file in files:
        if file is None:
            raise BridgeError(
                f"{name} lacks {_WEIGHTS}, or one of its shards. Other formats are pickles, which "
                f"can run code, and are never loaded. {_FACTORY}"
            )
        try:
            weights.update(safetensors.torch.load_file(file))
        except (OSError, safetensors.SafetensorError) as error:
            raise BridgeError(f"{file} is damaged: {error}. Copy or download it again") from None
    return weights


def _fetch(name: str, filename: str) -> Path | None:
    """One of a model's files, from its folder, the cache or the hub. None if there is none."""
    folder = as_path(name, "model")
    if folder.is_dir():
        return folder / filename if (folder / filename).is_file() else None
    import huggingface_hub as hub
    from huggingface_hub import errors

    try:
        cached = hub.try_to_load_from_cache(name, filename)
        if cached is not None:
            return Path(cached) if isinstance(cached, str) else None
        _ask_hub(name, filename)
        return Path(hub.hf_hub_download(name, filename))
    except errors.RemoteEntryNotFoundError:
        return None
    except (errors.HFValidationError, errors.RepositoryNotFoundError):
        raise BridgeError(
            f"{name!r} is neither a folder nor a model on the Hugging Face hub that you may read. "
            "Check its spelling; for a private or gated model, run: hf auth login"
        ) from None
    except Exception as error:  # The client's own errors, its HTTP library's, and the system's.
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        if isinstance(error, errors.OfflineModeIsEnabled):
            reason = "HF_HUB_OFFLINE is set"
        raise Unavailable(
            f"{name} is neither a folder nor in the cache, and the Hugging Face hub cannot be "
            f"reached or does not serve it ({reason})"
        ) from None


def _ask_hub(name: str, filename: str) -> None:
    """Raise unless the hub soon says that it has the file. No timeout covers a name look-up."""
    import huggingface_hub as hub

    outcome: list[Exception | None] = [TimeoutError(f"no answer in {_PATIENCE} s")]

    def ask() -> None:
        try:
            hub.get_hf_file_metadata(hub.hf_hub_url(name, filename), timeout=2 * _PATIENCE)
            outcome[0] = None
        except Exception as error:
            outcome[0] = error

    thread = threading.Thread(target=ask, daemon=True)
    thread.start()
    thread.join(_PATIENCE)
    if outcome[0] is not None:
        raise outcome[0]
