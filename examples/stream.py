"""Streams a chat model's answer: python examples/stream.py "Why is the sky blue?" """

import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, TextStreamer

import torch_bridge as tb

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"

tokenizer = AutoTokenizer.from_pretrained(NAME)
fast = tb.JittableModule(AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32))

question = " ".join(sys.argv[1:]) or "Why is the sky blue?"
inputs = tokenizer.apply_chat_template(
    [{"role": "user", "content": question}], add_generation_prompt=True, return_tensors="pt"
)
streamer = TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
fast.generate(**inputs, max_new_tokens=200, repetition_penalty=1.1, streamer=streamer)
print(f"\n{fast.stats.compiles} programs were compiled: one for the prompt, one for decoding.")
