"""Fine-tunes GPT-2 on a text: python examples/finetune.py [TEXT_FILE] [--steps N] [--out FOLDER]"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import optax
import torch
from tqdm import trange
from transformers import AutoModelForCausalLM, AutoTokenizer

import torch_bridge as tb

NAME, BATCH, LENGTH = "openai-community/gpt2", 2, 64

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("text", nargs="?", type=Path, help="by default, Python's language reference")
parser.add_argument("--steps", type=int, default=30)
parser.add_argument("--out", default="gpt2-finetuned")
options = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(NAME)
text = options.text.read_text() if options.text else " ".join(" ".join(topics.values()).split())
tokens = tokenizer(text, return_tensors="pt", verbose=False).input_ids[0]
if len(tokens) < LENGTH:
    parser.error(f"the text has {len(tokens)} tokens, and needs at least {LENGTH}")
windows = tokens.unfold(0, LENGTH, 1)


def loss_fn(model, ids):
    return model(ids, labels=ids, use_cache=False).loss


fast = tb.JittableModule(AutoModelForCausalLM.from_pretrained(NAME).train())
step = fast.train_step(loss_fn, optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(5e-5)))
for _ in (progress := trange(options.steps, desc="Fine-tuning")):
    loss = step(windows[torch.randint(len(windows), (BATCH,))])
    progress.set_postfix(loss=f"{loss:.3f}")

fast.save_pretrained(options.out)
tokenizer.save_pretrained(options.out)
print(f"Saved to {options.out}, which from_pretrained loads.")
