"""Real architectures at a tiny size. `ARCHITECTURES[name]()` gives (model, args, kwargs)."""

import contextlib
import functools
import importlib.util
import inspect
import re
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from helpers import same
from torch import nn

from torch_bridge.signature.template import Flattener

VOCABULARY, WIDTH = 64, 32
IMAGE_TOKEN = 5

# Each configuration takes those of these settings that it has.
SMALL = {
    name: value
    for value, names in {
        0: "pad_token_id",
        1: "bos_token_id decoder_start_token_id n_group topk_group first_k_dense_replace",
        2: "eos_token_id num_hidden_layers n_layer n_layers num_layers encoder_layers "
        "decoder_layers num_key_value_heads num_experts_per_tok",
        4: "num_attention_heads n_head n_heads num_heads encoder_attention_heads "
        "decoder_attention_heads num_experts num_local_experts n_routed_experts rotary_dim",
        6: "sliding_window",
        8: "head_dim d_kv patch_size",
        16: "moe_intermediate_size shared_expert_intermediate_size projection_dim",
        WIDTH: "hidden_size d_model n_embd dim emb_dim embedding_size image_size",
        48: "intermediate_size d_ff ffn_dim encoder_ffn_dim decoder_ffn_dim d_inner dff hidden_dim",
        VOCABULARY: "vocab_size max_position_embeddings n_positions",
    }.items()
    for name in names.split()
}


def settings(config_class, **chosen):
    accepted = inspect.signature(config_class.__init__).parameters
    small = {name: value for name, value in SMALL.items() if name in accepted}
    for name, part in config_class.sub_configs.items():
        if not part.__name__.startswith("Auto") and name.endswith("_config"):
            small[name] = settings(part, **chosen.pop(name, {}))
    return {name: value for name, value in (small | chosen).items() if value is not ...}


def tokens(length=10):
    return torch.randint(8, VOCABULARY, (2, length))


def ids():
    return {"input_ids": tokens()}


def text():
    """A batch whose second row is padded."""
    mask = (torch.arange(10) < torch.tensor([[10], [7]])).long()
    return {"input_ids": tokens() * mask, "attention_mask": mask}


def translation():
    return text() | {"decoder_input_ids": tokens(4)}


def image(size=32):
    return {"pixel_values": torch.randn(2, 3, size, size)}


def large_image():
    return image(64)


def video():
    return {"pixel_values": torch.randn(2, 4, 3, 32, 32)}


def captioned():
    return text() | image()


def image_in_prompt(slots):
    batch = captioned()
    batch["input_ids"][:, :slots] = IMAGE_TOKEN
    return batch


def waveform():
    return {"input_values": torch.randn(2, 320)}


def normal(**shapes):
    """Inputs by name: a tuple is the shape of random numbers, and a callable makes the input."""
    return lambda: {
        name: torch.randn(shape) if isinstance(shape, tuple) else shape()
        for name, shape in shapes.items()
    }


def steps():
    return torch.randint(1, 900, (2,))


def prefix():
    return tokens(4)


def from_transformers(name, inputs, **chosen):
    model_class = getattr(pytest.importorskip("transformers"), name)
    config_class = model_class.config_class
    return model_class(config_class(**settings(config_class, **chosen))), (), inputs()


def from_diffusers(name, inputs, **chosen):
    return getattr(pytest.importorskip("diffusers"), name)(**chosen), (), inputs()


@functools.cache
def import_timm():
    """timm's models use nothing of torchvision, which has no build for some builds of torch."""
    spec = importlib.util.find_spec("timm")
    if spec is None:
        pytest.skip("timm is not installed: pip install --no-deps timm")
    with contextlib.suppress(ImportError, RuntimeError):
        return importlib.import_module("timm")
    sources = " ".join(path.read_text() for path in Path(spec.origin).parent.rglob("*.py"))
    absent = dict.fromkeys(re.findall(r"(?:from|import) (torchvision[\w.]*)", sources))
    absent = dict.fromkeys([*absent, "torchvision.ops", "torchvision.models"], mock.MagicMock())
    for stand_in in absent.values():
        stand_in.FrozenBatchNorm2d = type("FrozenBatchNorm2d", (nn.Module,), {})
        stand_in.ToTensor = stand_in.Compose = stand_in.Normalize = object
    sys.modules.update(absent)
    try:
        return importlib.import_module("timm")
    finally:
        for name in absent:
            del sys.modules[name]


def from_timm(name, size=32, **chosen):
    model = import_timm().create_model(name, num_classes=10, **chosen)
    return model, (torch.randn(2, 3, size, size),), {}


WAVE = {
    "conv_dim": (8, 8), "conv_stride": (5, 4), "conv_kernel": (10, 4),
    "num_conv_pos_embeddings": 8, "num_conv_pos_embedding_groups": 2,
}  # fmt: skip
STAGES = {"hidden_sizes": [8, 16], "depths": [1, 1]}
WINDOWS = {"patch_size": 2, "embed_dim": 8, "depths": [2, 1], "num_heads": [2, 2], "window_size": 4}
LATENT_ATTENTION = {
    "kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4,
    "v_head_dim": 8, "num_key_value_heads": 4, "head_dim": ...,
}  # fmt: skip
VISION_TOWER = {
    "hidden_size": WIDTH, "intermediate_size": 48, "num_hidden_layers": 2,
    "num_attention_heads": 4, "image_size": 32, "patch_size": 16,
}  # fmt: skip
LANGUAGE = {
    "vocab_size": VOCABULARY, "hidden_size": WIDTH, "intermediate_size": 48, "head_dim": 8,
    "num_hidden_layers": 1, "num_attention_heads": 4, "num_key_value_heads": 2,
}  # fmt: skip
BACKBONE = {"model_type": "resnet", "embedding_size": 8, **STAGES}

# fmt: off
TRANSFORMERS = [
    # Text encoders
    ("AlbertModel", text, {}),
    ("BertModel", text, {}),
    ("BigBirdModel", text, {"attention_type": "original_full"}),
    ("ConvBertModel", text, {}),
    ("DebertaModel", text, {"relative_attention": True, "pos_att_type": ["c2p", "p2c"]}),
    ("DebertaV2Model", text, {"relative_attention": True, "position_buckets": 4}),
    ("DistilBertModel", text, {}),
    ("ElectraForPreTraining", text, {}),
    ("EsmModel", text, {"position_embedding_type": "rotary", "mask_token_id": 3}),
    ("FNetModel", ids, {}),
    ("FunnelModel", text, {"block_sizes": [1, 1], "d_head": 8, "num_decoder_layers": 1}),
    ("LayoutLMModel", text, {}),
    ("LongformerModel", text, {"attention_window": 4}),
    ("MobileBertModel", text, {"intra_bottleneck_size": 16, "num_feedforward_networks": 2}),
    ("ModernBertModel", text, {"local_attention": 4, "cls_token_id": 3, "sep_token_id": 4}),
    ("MPNetModel", text, {}),
    ("NystromformerModel", ids, {"num_landmarks": 5, "segment_means_seq_len": 10}),
    ("RobertaForMaskedLM", text, {}),
    ("RoFormerModel", text, {}),
    ("SqueezeBertModel", text, {}),
    ("XLMModel", text, {}),
    ("XLNetModel", text, {"d_head": 8}),
    # Language models
    ("BioGptForCausalLM", text, {}),
    ("BloomForCausalLM", text, {}),
    ("CodeGenForCausalLM", text, {}),
    ("CohereForCausalLM", text, {}),
    ("FalconForCausalLM", text, {"alibi": True}),
    ("Gemma2ForCausalLM", text, {}),
    ("Gemma3ForCausalLM", text, {}),
    ("GlmForCausalLM", text, {}),
    ("GPT2LMHeadModel", text, {}),
    ("GPTBigCodeForCausalLM", text, {}),
    ("GPTJForCausalLM", text, {}),
    ("GPTNeoForCausalLM", text, {"attention_types": [[["global", "local"], 1]], "window_size": 4}),
    ("GPTNeoXForCausalLM", text, {}),
    ("GraniteForCausalLM", text, {}),
    ("LlamaForCausalLM", text, {}),
    ("MistralForCausalLM", text, {}),
    ("MptForCausalLM", text, {"max_seq_len": 16}),
    ("Olmo2ForCausalLM", text, {}),
    ("OPTForCausalLM", text, {}),
    ("Phi3ForCausalLM", text, {}),
    ("Qwen3ForCausalLM", text, {}),
    ("StableLmForCausalLM", text, {}),
    ("Starcoder2ForCausalLM", text, {}),
    ("XGLMForCausalLM", text, {"attention_heads": 4}),
    # Mixtures of experts, state-space and recurrent models
    ("DeepseekV3ForCausalLM", text, LATENT_ATTENTION),
    ("FalconMambaForCausalLM", ids, {"state_size": 4}),
    ("GptOssForCausalLM", text, {}),
    ("GraniteMoeForCausalLM", text, {}),
    ("JambaForCausalLM", text, {
        "attn_layer_period": 2, "attn_layer_offset": 1, "mamba_d_state": 4,
        "use_mamba_kernels": False,
    }),
    ("Lfm2ForCausalLM", text, {"full_attn_idxs": [1]}),
    ("Mamba2ForCausalLM", ids, {"num_heads": 8, "n_groups": 2, "state_size": 4, "chunk_size": 4}),
    ("MixtralForCausalLM", text, {}),
    ("OlmoeForCausalLM", text, {}),
    ("Qwen2MoeForCausalLM", text, {}),
    ("Qwen3NextForCausalLM", text, {
        "layer_types": ["linear_attention", "full_attention"], "linear_key_head_dim": 4,
        "linear_value_head_dim": 4, "linear_num_key_heads": 2, "linear_num_value_heads": 4,
    }),
    ("RecurrentGemmaForCausalLM", ids, {
        "block_types": ["recurrent", "attention"], "attention_window_size": 16,
    }),
    ("RwkvForCausalLM", ids, {}),
    # Encoder-decoders
    ("BartForConditionalGeneration", translation, {}),
    ("LongT5Model", translation, {"local_radius": 3}),
    ("M2M100Model", translation, {}),
    ("MarianMTModel", translation, {}),
    ("PegasusModel", translation, {}),
    ("SwitchTransformersModel", translation, {
        "num_decoder_layers": 2, "num_sparse_encoder_layers": 1, "num_sparse_decoder_layers": 1,
    }),
    ("T5ForConditionalGeneration", translation, {}),
    # Vision
    ("BeitModel", image, {"use_relative_position_bias": True}),
    ("BitModel", image, {**STAGES, "hidden_sizes": [32, 32], "num_groups": 2}),
    ("ConvNextV2Model", image, {**STAGES, "num_stages": 2, "patch_size": 4}),
    ("CvtModel", image, {"embed_dim": [8, 8, 8], "num_heads": [1, 2, 2], "depth": [1, 2, 3]}),
    ("DetrForObjectDetection", image, {"backbone_config": BACKBONE, "num_queries": 5}),
    ("Dinov2Model", large_image, {}),
    ("DPTForDepthEstimation", image, {
        "backbone_out_indices": [0, 1], "neck_hidden_sizes": [8, 8], "fusion_hidden_size": 8,
        "reassemble_factors": [2, 0.5],
    }),
    ("FocalNetModel", image, {"patch_size": 4, "embed_dim": 8, "depths": [1, 1], **STAGES}),
    ("GLPNForDepthEstimation", large_image, {
        "depths": [1] * 4, "hidden_sizes": [8] * 4, "num_attention_heads": [2] * 4,
        "decoder_hidden_size": 8,
    }),
    ("MobileNetV1Model", large_image, {"depth_multiplier": 0.125, "image_size": 64}),
    ("PoolFormerModel", image, {**STAGES, "num_encoder_blocks": 2}),
    ("RegNetModel", image, {**STAGES, "groups_width": 4}),
    ("ResNetModel", image, STAGES),
    ("SegformerForSemanticSegmentation", image, {
        **STAGES, "num_encoder_blocks": 2, "num_attention_heads": [1, 2], "decoder_hidden_size": 8,
    }),
    ("Swinv2Model", image, WINDOWS),
    ("TimesformerModel", video, {"num_frames": 4}),
    ("VideoMAEModel", video, {"num_frames": 4}),
    ("ViTModel", image, {}),
    ("YolosForObjectDetection", image, {"image_size": [48, 48], "num_detection_tokens": 4}),
    # Audio and time series
    ("ASTModel", normal(input_values=(2, 24, 16)), {"max_length": 24, "num_mel_bins": 16}),
    ("DacModel", normal(input_values=(2, 1, 64)), {
        "encoder_hidden_size": 4, "decoder_hidden_size": 16, "downsampling_ratios": [2, 4],
        "n_codebooks": 2, "codebook_size": 16,
    }),
    ("HubertModel", waveform, WAVE),
    ("MoonshineModel", normal(input_values=(2, 2400), decoder_input_ids=prefix), {
        "encoder_num_hidden_layers": 1, "decoder_num_hidden_layers": 1,
        "encoder_num_attention_heads": 4, "decoder_num_attention_heads": 4,
    }),
    ("PatchTSTModel", normal(past_values=(2, 32, 1)), {"patch_length": 4, "patch_stride": 4}),
    ("Speech2TextModel", normal(input_features=(2, 24, 80), decoder_input_ids=prefix), {
        "conv_channels": 16, "max_source_positions": 32,
    }),
    ("Wav2Vec2ConformerModel", waveform, {**WAVE, "conv_depthwise_kernel_size": 5}),
    ("Wav2Vec2ForCTC", waveform, WAVE),
    ("WavLMModel", waveform, WAVE),
    ("WhisperModel", normal(input_features=(2, 80, 24), decoder_input_ids=prefix), {
        "max_source_positions": 12,
    }),
    # Images with text
    ("BlipForImageTextRetrieval", captioned, {}),
    ("CLIPModel", captioned, {}),
    ("GitModel", captioned, {}),
    ("LlavaForConditionalGeneration", functools.partial(image_in_prompt, 4), {
        "text_config": {"model_type": "llama", **LANGUAGE}, "image_token_index": IMAGE_TOKEN,
        "vision_config": {"model_type": "clip_vision_model", **VISION_TOWER},
    }),
    ("OwlViTForObjectDetection", captioned, {"projection_dim": WIDTH}),
    ("PaliGemmaForConditionalGeneration", functools.partial(image_in_prompt, 4), {
        "text_config": {"model_type": "gemma", **LANGUAGE}, "image_token_index": IMAGE_TOKEN,
        "vision_config": {"model_type": "siglip_vision_model", **VISION_TOWER},
        "projection_dim": WIDTH,
    }),
    ("SiglipModel", captioned, {}),
]

UNET = {"block_out_channels": (8, 16), "layers_per_block": 1, "norm_num_groups": 4}
CODER = {
    **UNET, "down_block_types": ("DownEncoderBlock2D",) * 2,
    "up_block_types": ("UpDecoderBlock2D",) * 2,
}
HEADS = {"num_layers": 1, "num_attention_heads": 2, "attention_head_dim": 16, "in_channels": 4}
PROMPTED = {"timestep": steps, "encoder_hidden_states": (2, 5, 16)}
DIFFUSERS = [
    ("AutoencoderKL", normal(sample=(2, 3, 16, 16)), CODER),
    ("AutoencoderTiny", normal(sample=(2, 3, 16, 16)), {
        "encoder_block_out_channels": (8, 8), "decoder_block_out_channels": (8, 8),
        "num_encoder_blocks": (1, 1), "num_decoder_blocks": (1, 1),
    }),
    ("CogVideoXTransformer3DModel", normal(hidden_states=(2, 2, 4, 8, 8), **PROMPTED), {
        **HEADS, "out_channels": 4, "time_embed_dim": 8, "text_embed_dim": 16, "sample_width": 8,
        "sample_height": 8, "sample_frames": 5, "max_text_seq_length": 5,
    }),
    ("ControlNetModel", normal(sample=(2, 4, 8, 8), controlnet_cond=(2, 3, 16, 16), **PROMPTED), {
        **UNET, "down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D"),
        "cross_attention_dim": 16, "attention_head_dim": 2,
        "conditioning_embedding_out_channels": (4, 8),
    }),
    ("DiTTransformer2DModel",
        normal(hidden_states=(2, 4, 8, 8), timestep=steps, class_labels=steps),
        {**HEADS, "sample_size": 8}),
    ("FluxTransformer2DModel", normal(
        hidden_states=(2, 6, 4), encoder_hidden_states=(2, 5, 16), pooled_projections=(2, 8),
        timestep=lambda: torch.rand(2) / 10, img_ids=(6, 3), txt_ids=(5, 3),
    ), {
        **HEADS, "num_single_layers": 1, "joint_attention_dim": 16, "pooled_projection_dim": 8,
        "axes_dims_rope": (4, 6, 6),
    }),
    ("PixArtTransformer2DModel", normal(hidden_states=(2, 4, 8, 8), **PROMPTED), {
        **HEADS, "sample_size": 8, "cross_attention_dim": 32, "caption_channels": 16,
    }),
    ("SanaTransformer2DModel", normal(hidden_states=(2, 4, 4, 4), **PROMPTED), {
        **HEADS, "out_channels": 4, "num_cross_attention_heads": 2, "cross_attention_head_dim": 16,
        "cross_attention_dim": 32, "caption_channels": 16, "sample_size": 4,
    }),
    ("SD3Transformer2DModel",
        normal(hidden_states=(2, 4, 8, 8), pooled_projections=(2, 8), **PROMPTED), {
        **HEADS, "sample_size": 8, "joint_attention_dim": 16, "caption_projection_dim": 32,
        "pooled_projection_dim": 8, "out_channels": 4, "pos_embed_max_size": 8,
    }),
    ("UNet2DConditionModel", normal(sample=(2, 4, 8, 8), **PROMPTED), {
        **UNET, "down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D"),
        "up_block_types": ("UpBlock2D", "CrossAttnUpBlock2D"), "cross_attention_dim": 16,
        "attention_head_dim": 2,
    }),
    ("UNet2DModel", normal(sample=(2, 3, 8, 8), timestep=steps), {
        **UNET, "down_block_types": ("DownBlock2D", "AttnDownBlock2D"),
        "up_block_types": ("AttnUpBlock2D", "UpBlock2D"),
    }),
    ("VQModel", normal(sample=(2, 3, 16, 16)), {**CODER, "num_vq_embeddings": 16}),
    ("WanTransformer3DModel", normal(hidden_states=(2, 4, 2, 4, 4), **PROMPTED), {
        **HEADS, "out_channels": 4, "text_dim": 16, "freq_dim": 16, "ffn_dim": 32,
        "rope_max_seq_len": 8,
    }),
]

PATCHES = {"img_size": 32, "patch_size": 8, "embed_dim": 32, "depth": 1, "num_heads": 2}
TIMM = [
    ("beit_base_patch16_224", PATCHES),
    ("cait_xxs24_224", PATCHES),
    ("convit_tiny",
     {**PATCHES, "embed_dim": 8, "num_heads": 4, "depth": 2, "local_up_to_layer": 1}),
    ("convnext_atto", {"depths": (1, 1, 1, 1), "dims": (8, 8, 16, 16)}),
    ("deit_tiny_distilled_patch16_224", PATCHES),
    ("densenet121", {"growth_rate": 4, "block_config": (2, 2)}),
    ("edgenext_xx_small", {"depths": (1, 2, 1, 1), "dims": (8, 16, 16, 16),
        "global_block_counts": (0, 1, 0, 0), "size": 64}),
    ("eva02_tiny_patch14_224", PATCHES),
    ("pvt_v2_b0", {"depths": (1, 1, 1, 1), "embed_dims": (8, 8, 10, 16), "size": 64}),
    ("swin_tiny_patch4_window7_224", {"img_size": 32, "embed_dim": 8, "depths": (2, 1),
        "num_heads": (2, 2), "window_size": 4}),
    ("test_byobnet", {"size": 64}),
    ("test_efficientnet", {"size": 64}),
    ("test_mambaout", {}),
    ("test_nfnet", {"size": 64}),
    ("test_resnet", {"size": 64}),
    ("vit_tiny_patch16_224", PATCHES),
    ("xcit_nano_12_p8_224", PATCHES),
]
# fmt: on


def assert_same_output(got, want):
    """The same nest of objects, with each tensor's error small against its largest value."""
    ours, theirs = Flattener(), Flattener()
    ours.describe(got), theirs.describe(want)
    same(got, want, rtol=0, atol=1e30)
    for number, (a, b) in enumerate(zip(ours.tensors, theirs.tensors, strict=True)):
        rtol = atol = 0
        if b.is_floating_point() and b.numel():
            assert not b.isnan().any(), "eager's own result is no reference"
            rtol, atol = 1e-3, 1e-4 * float(b.where(b.abs() < 1e30, 0).abs().max())
        same(a, b, rtol=rtol, atol=atol, where=f"tensor {number}")


@torch.no_grad()
def enlivened(build):
    """The model in eval mode, with weights under which every layer shows in the result."""
    model, args, kwargs = build()
    for parameter in model.parameters():
        spread = parameter[0].numel() ** -0.5 if parameter.ndim > 1 else 0.1
        parameter.add_(torch.randn_like(parameter), alpha=0.7 * spread)
    norms = [m for m in model.eval().modules() if isinstance(m, nn.modules.batchnorm._BatchNorm)]
    if norms:  # With the initial statistics, a deep network forgets its input.
        for norm in norms:
            norm.train().momentum = 1.0
        model(*args, **kwargs)
        for norm in norms:
            norm.eval().running_var.add_(0.1)
    return model, args, kwargs


ARCHITECTURES = {
    f"{library}.{name}": functools.partial(
        enlivened, functools.partial(build, name, *inputs, **chosen)
    )
    for library, build, table in (
        ("transformers", from_transformers, TRANSFORMERS),
        ("diffusers", from_diffusers, DIFFUSERS),
        ("timm", from_timm, TIMM),
    )
    for name, *inputs, chosen in table
}
