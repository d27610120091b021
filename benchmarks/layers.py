"""Layers of real models at real size, in bfloat16."""

from typing import Any, NamedTuple

import jax
import torch
import transformers as hf

from torch_bridge import JittableModule


class Layers(NamedTuple):
    """A model of transformers, and the shape of its batch."""

    kind: Any
    settings: dict[str, Any]
    batch: int
    tokens: int
    padded: bool = False

    @property
    def config(self) -> Any:
        return self.kind.config_class(use_cache=False, **self.settings)

    def build(self, device: str = "meta") -> tuple[torch.nn.Module, dict[str, torch.Tensor]]:
        """The model, and its keyword arguments, which are on the CPU."""
        with torch.device(device):
            model = self.kind(self.config).bfloat16().eval()
        inputs = {"input_ids": torch.ones(self.batch, self.tokens, dtype=torch.long)}
        if self.padded:
            inputs["attention_mask"] = inputs["input_ids"].triu(self.tokens // 10 - self.batch)
        return model, inputs

    def lower(self, device: Any, **options: Any) -> jax.stages.Lowered:
        """The program of a call."""
        model, inputs = self.build()
        with torch.no_grad():
            return JittableModule(model, device=device, strict=True, **options).lower(**inputs)

    def flops(self) -> int:
        """The operations in the products with weights. A token passes only some of the experts."""
        config, weights = self.config, 0
        for name, weight in self.build()[0].named_parameters():
            if weight.ndim == 3:
                weights += weight[0].numel() * config.num_experts_per_tok
            elif weight.ndim == 2 and "layer" in name:
                weights += weight.numel()
        return 2 * self.batch * self.tokens * weights


LLAMA_3_8B = {
    "hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32,
    "num_key_value_heads": 8, "vocab_size": 128256, "max_position_embeddings": 2**17,
    "num_hidden_layers": 1,
}  # fmt: skip
_BERT_LARGE = {"hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 16}
LAYERS = {
    "llama_8k": Layers(hf.LlamaModel, LLAMA_3_8B, 1, 8192),
    "llama_32k": Layers(hf.LlamaModel, LLAMA_3_8B, 1, 32768),
    "llama_32k_padded": Layers(hf.LlamaModel, LLAMA_3_8B, 1, 32768, padded=True),
    # The configuration's defaults have 128 experts, of which a token takes 8.
    "experts": Layers(hf.Qwen3MoeModel, {"num_hidden_layers": 1}, 4, 1024),
    "bert_padded": Layers(hf.BertModel, _BERT_LARGE | {"num_hidden_layers": 2}, 64, 512, True),
}
