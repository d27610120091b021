"""The examples run as a user would run them."""

import itertools
import os
import re
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from pydoc_data.topics import topics

import openai
import pytest
import tokenizers
import torch
from language_models import VOCABULARY, causal
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

EXAMPLES = Path(__file__).parent.parent / "examples"


@pytest.mark.hub
def test_finetuning_resumes_and_saves(tmp_path):
    def run(steps):
        command = [sys.executable, EXAMPLES / "finetune.py", str(steps)]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return re.findall(r"step (\d+): loss", done.stdout)

    assert run(2) == ["1", "2"] and run(3) == ["3"]
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "finetuned")
    ids = tokenizer(" ".join(topics.values())[:2000], return_tensors="pt").input_ids[:, :128]
    with torch.no_grad():
        tuned, base = (
            AutoModelForCausalLM.from_pretrained(name, dtype="float32")(ids, labels=ids).loss
            for name in (tmp_path / "finetuned", "HuggingFaceTB/SmolLM2-135M")
        )
    assert tuned < base


@pytest.mark.slow
def test_the_server_batches_requests_on_a_compiled_model(tmp_path):
    words = {f"w{number}": number for number in range(VOCABULARY)}
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "w0"))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=inner)
    tokenizer.chat_template = "{% for turn in messages %}{{ turn.content }}{% endfor %}"
    model, folder = causal(num_hidden_layers=1), str(tmp_path / "model")
    for part in (model, tokenizer):
        part.save_pretrained(folder)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = f"--continuous-batching --device cpu --host 127.0.0.1 --port {port}"
    options += " --cb-num-blocks 8 --cb-max-batch-tokens 32"
    server = subprocess.Popen(
        [sys.executable, EXAMPLES / "serve.py", folder, *options.split()],
        env=os.environ | {"TORCH_BRIDGE_CACHE_DIR": str(tmp_path / "cache"), "HF_HUB_OFFLINE": "1"},
        stderr=subprocess.PIPE, text=True,
    )  # fmt: skip
    local = openai.DefaultHttpxClient(trust_env=False)
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="-", http_client=local)

    def answer(text):
        messages, options = [{"role": "user", "content": text}], {"max_tokens": 9, "temperature": 0}
        parts = client.chat.completions.create(
            model=folder, messages=messages, stream=True, **options
        )
        return "".join(part.choices[0].delta.content or "" for part in parts if part.choices)

    texts = ["w5", "w7 w9 w30", "w11 " * 40]
    try:
        log = list(itertools.takewhile(lambda line: "running on" not in line, server.stderr))
        assert server.poll() is None, "".join(log)
        with ThreadPoolExecutor(len(texts)) as pool:
            answers = list(pool.map(answer, texts))
    finally:
        server.terminate()
        server.communicate()
    for text, got in zip(texts, answers):
        ids = tokenizer(text, return_tensors="pt").input_ids
        want = model.generate(ids, max_new_tokens=9)[0, ids.shape[1] :]
        assert got.split() == tokenizer.decode(want).split()
    assert any((tmp_path / "cache").iterdir())
