"""The examples run as a user would run them."""

import re
import subprocess
import sys
from pathlib import Path
from pydoc_data.topics import topics

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

FINETUNE = Path(__file__).parent.parent / "examples" / "finetune.py"


@pytest.mark.hub
def test_finetuning_resumes_and_saves(tmp_path):
    def run(steps):
        command = [sys.executable, FINETUNE, str(steps)]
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
