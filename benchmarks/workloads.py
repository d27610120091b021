"""Real architectures at real size, with random weights, in float32 and eval mode."""

from collections.abc import Callable
from typing import Any

import torch
import transformers as hf
from torch import nn

Workload = tuple[nn.Module, torch.Tensor]


class MainOutput(nn.Module):
    """One tensor in and one out, which every engine can run."""

    def __init__(self, model: nn.Module, **options: Any) -> None:
        super().__init__()
        self.model, self.options = model, options

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.model(x, **self.options)[0]


def _text(model: nn.Module, batch: int, length: int, **options: Any) -> Workload:
    ids = torch.randint(1000, 20000, (batch, length))
    return MainOutput(model, return_dict=False, **options), ids


def _images(model: nn.Module, batch: int) -> Workload:
    return MainOutput(model, return_dict=False), torch.randn(batch, 3, 224, 224)


def minilm(layers: int = 6) -> nn.Module:
    """The encoder of all-MiniLM-L6-v2."""
    config = hf.BertConfig(hidden_size=384, num_hidden_layers=layers, intermediate_size=1536)
    return hf.BertModel(config)


def _smollm() -> nn.Module:
    config = hf.LlamaConfig(
        vocab_size=49152, hidden_size=576, intermediate_size=1536, num_hidden_layers=30,
        num_attention_heads=9, num_key_value_heads=3, tie_word_embeddings=True,
    )  # fmt: skip
    return hf.LlamaForCausalLM(config)


def _resnet() -> nn.Module:
    return hf.ResNetForImageClassification(hf.ResNetConfig())


def _unet() -> Workload:
    from diffusers import UNet2DModel

    model = UNet2DModel(
        sample_size=32, block_out_channels=(64, 128, 256), layers_per_block=1,
        down_block_types=("DownBlock2D", "AttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "AttnUpBlock2D", "UpBlock2D"),
    )  # fmt: skip
    return MainOutput(model, timestep=37, return_dict=False), torch.randn(1, 3, 32, 32)


def _mobilenet() -> Workload:
    model, x = _images(hf.MobileNetV2Model(hf.MobileNetV2Config()), 1)
    for layer in model.modules():  # With its initial statistics, the output would vanish.
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = 1.0
    with torch.no_grad():
        model.train()(torch.randn(4, 3, 224, 224))
    return model, x


WORKLOADS: dict[str, Callable[[], Workload]] = {
    "minilm_1x16": lambda: _text(minilm(), 1, 16),
    "minilm_16x64": lambda: _text(minilm(), 16, 64),
    "bert_1x128": lambda: _text(hf.BertModel(hf.BertConfig()), 1, 128),
    "gpt2_1x128": lambda: _text(hf.GPT2LMHeadModel(hf.GPT2Config()), 1, 128, use_cache=False),
    "smollm_1x1": lambda: _text(_smollm(), 1, 1, use_cache=False),
    "resnet50_1": lambda: _images(_resnet(), 1),
    "vit_1": lambda: _images(hf.ViTForImageClassification(hf.ViTConfig()), 1),
    "resnet50_8": lambda: _images(_resnet(), 8),
    "mobilenet_1": _mobilenet,
    "unet_1": _unet,
    "lstm_8x128": lambda: (
        MainOutput(nn.LSTM(256, 256, 2, batch_first=True)),
        torch.randn(8, 128, 256),
    ),
    "gru_1x256": lambda: (
        MainOutput(nn.GRU(128, 384, 2, batch_first=True, bidirectional=True)),
        torch.randn(1, 256, 128),
    ),
    "wav2vec2_2s": lambda: (
        MainOutput(hf.Wav2Vec2Model(hf.Wav2Vec2Config()), return_dict=False),
        torch.randn(1, 32000),
    ),
}


def build(name: str) -> Workload:
    """A built-in workload, or a Hugging Face model by its name or folder. The same on each call."""
    torch.manual_seed(0)
    if name in WORKLOADS:
        model, x = WORKLOADS[name]()
        return model.eval(), x
    model = hf.AutoModel.from_pretrained(name, use_safetensors=True, dtype=torch.float32)
    if model.config.is_encoder_decoder:
        model = model.get_encoder()
    config = model.config
    if model.main_input_name == "pixel_values":
        side = getattr(config, "image_size", 224)
        x = torch.randn(1, getattr(config, "num_channels", 3), side, side)
    elif model.main_input_name == "input_features":
        x = torch.randn(1, config.num_mel_bins, 2 * config.max_source_positions)
    elif model.main_input_name == "input_values":
        x = torch.randn(1, 16000)
    else:
        x = torch.randint(config.vocab_size, (1, 128))
    options = {"use_cache": False} if getattr(config, "use_cache", False) else {}
    return MainOutput(model, return_dict=False, **options).eval(), x
