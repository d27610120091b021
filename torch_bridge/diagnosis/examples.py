"""Random inputs for a transformers model, inferred from its signature and its configuration."""

import inspect
from typing import Any

import torch

from torch_bridge.errors import BridgeError

_TOKENS, _DECODER_TOKENS, _PIXELS, _FRAMES, _SAMPLES = 32, 8, 224, 96, 16_000


def example_inputs(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Keyword arguments for a batch of one text, image, video or sound, or a pair of them."""
    config: Any = getattr(model, "config", None)
    accepted = inspect.signature(model.forward).parameters
    main = getattr(model, "main_input_name", None)
    inputs: dict[str, torch.Tensor] = {}
    if hasattr(config, "get_text_config"):
        seq2seq = config.is_encoder_decoder and "decoder_input_ids" in accepted
        # A model that takes media in its prompt needs a slot for each patch. It runs without.
        prompted = any(hasattr(config, f"{kind}_token_id") for kind in ("image", "audio"))
        if "input_ids" in accepted and (main == "input_ids" or not seq2seq):
            inputs["input_ids"] = _tokens(getattr(config, "text_config", config), _TOKENS)
            if "attention_mask" in accepted:
                inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
        for name, part, make in (
            ("pixel_values", "vision_config", _pixels),
            ("input_features", "audio_config", _features),
            ("input_values", "audio_config", _sound),
        ):
            needed = main == name or not inputs or (hasattr(config, part) and not prompted)
            if name in accepted and needed:
                inputs[name] = make(getattr(config, part, getattr(config, "encoder", config)))
        if inputs and seq2seq:
            decoder = getattr(config, "decoder", config)
            inputs["decoder_input_ids"] = _tokens(decoder, _DECODER_TOKENS)
    if not inputs:
        raise BridgeError(
            f"cannot infer inputs for {type(model).__name__}. Give each one, as in --input "
            "1x3x224x224 or --input ids=1x16:int64, or let a function return (model, args, kwargs) "
            "and pass package.module:function"
        )
    return inputs


def _setting(config: Any, names: str, default: Any) -> Any:
    """The first of these settings that the configuration has."""
    return next(filter(None, (getattr(config, name, None) for name in names.split())), default)


def positions_of(config: Any) -> int:
    """The longest text that a configuration provides for, or 0 if it names none."""
    return _setting(config, "max_target_positions max_position_embeddings", 0)


def _tokens(config: Any, length: int) -> torch.Tensor:
    # Some models count positions from 2, and special tokens are at the ends of a vocabulary.
    positions = positions_of(config)
    length = min(length, positions - 2) if positions > 2 else length
    vocabulary = _setting(config, "vocab_size", 2)
    ids = torch.randint(vocabulary // 4, vocabulary // 2 + 1, (1, length))
    end = getattr(config, "eos_token_id", None)
    if isinstance(end, int) and end < vocabulary:  # Classifiers read their result there.
        ids[:, -1] = end
    return ids


def _pixels(config: Any) -> torch.Tensor:
    size = _setting(config, "image_size", _PIXELS)
    sides = (size, size) if isinstance(size, int) else size
    frames = [config.num_frames] if hasattr(config, "num_frames") else []
    return torch.randn(1, *frames, _setting(config, "num_channels", 3), *sides)


def _features(config: Any) -> torch.Tensor:
    if hasattr(config, "num_mel_bins") and hasattr(config, "max_source_positions"):
        return torch.randn(1, config.num_mel_bins, 2 * config.max_source_positions)  # As Whisper.
    names = "input_feat_per_channel feature_projection_input_dim num_mel_bins"
    return torch.randn(1, _FRAMES, _setting(config, names, 80))


def _sound(config: Any) -> torch.Tensor:
    if hasattr(config, "num_mel_bins"):
        return torch.randn(1, _setting(config, "max_length", _FRAMES), config.num_mel_bins)
    channels = [_setting(config, "audio_channels", 1)] if hasattr(config, "codebook_size") else []
    return torch.randn(1, *channels, _SAMPLES) / 10


def described_input(text: str) -> tuple[str | None, torch.Tensor]:
    """The keyword, if any, and a random tensor for "[NAME=]2x3[:DTYPE]". Integers are 0 or 1."""
    name, _, form = text.rpartition("=")
    sizes, _, dtype_name = form.partition(":")
    dtype = getattr(torch, dtype_name or "float32", None)
    if not isinstance(dtype, torch.dtype) or not all(map(str.isdecimal, sizes.split("x"))):
        raise BridgeError(f"--input {text!r} is not of the form 1x3x224x224 or ids=1x16:int64")
    shape = list(map(int, sizes.split("x")))
    inexact = dtype.is_floating_point or dtype.is_complex
    return name or None, (torch.randn(shape) if inexact else torch.randint(2, shape)).to(dtype)
