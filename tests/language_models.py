"""Tiny transformers models for the tests of generation and buckets."""

import contextlib

import jax
import torch
import transformers

VOCABULARY = 61
_COMMON = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
_DECODER = {
    "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4,
    "num_key_value_heads": 2, "head_dim": 4, "max_position_embeddings": 1024,
}  # fmt: skip


def _lively(model):
    """Larger weights, so that the next token depends on the whole context."""
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim > 1:
                parameter.normal_(0, 0.4)
    return model.eval()


def causal(kind="llama", **settings):
    sizes = {"n_embd": 16, "n_layer": 1, "n_head": 2} if kind == "gpt2" else _DECODER
    config = transformers.AutoConfig.for_model(kind, **_COMMON | sizes | settings)
    return _lively(transformers.AutoModelForCausalLM.from_config(config))


def t5():
    config = transformers.T5Config(
        d_model=16, d_kv=4, d_ff=32, num_layers=1, num_heads=2, decoder_start_token_id=0, **_COMMON
    )
    return _lively(transformers.T5ForConditionalGeneration(config))


def whisper():
    config = transformers.WhisperConfig(
        d_model=16, encoder_layers=1, decoder_layers=1, encoder_attention_heads=2,
        decoder_attention_heads=2, encoder_ffn_dim=16, decoder_ffn_dim=16, num_mel_bins=8,
        max_source_positions=10, max_target_positions=40, decoder_start_token_id=1,
        suppress_tokens=[5, 6], begin_suppress_tokens=[2, 7], **_COMMON | {"eos_token_id": 2},
    )  # fmt: skip
    return _lively(transformers.WhisperForConditionalGeneration(config))


def bert(head=transformers.BertModel):
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    return _lively(head(transformers.BertConfig(num_hidden_layers=1, **_COMMON | sizes)))


@contextlib.contextmanager
def xla_compiles():
    """The names of all that XLA compiles meanwhile, be it ever so small."""
    names = []

    def listen(event, _, **details):
        if event.endswith("backend_compile_duration"):
            names.append(details.get("fun_name"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield names
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def prompts(*lengths, side="left"):
    """A padded batch of random tokens, with its mask."""
    rows = [torch.randint(3, VOCABULARY, (length,)) for length in lengths]
    tokens = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_side=side)
    return {"input_ids": tokens, "attention_mask": (tokens != 0).long()}
