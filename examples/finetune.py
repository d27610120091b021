"""Fine-tunes a pretrained model on a mesh: python examples/finetune.py [STEPS]. A rerun resumes."""

import os
import sys
from pydoc_data.topics import topics

import jax
import optax
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import torch_bridge as tb

jax.config.update("jax_num_cpu_devices", 4)  # Without an accelerator, these stand in for chips.
NAME, MESH = "HuggingFaceTB/SmolLM2-135M", jax.make_mesh((2, 2), ("data", "model"))
STEPS, BATCH, LENGTH = int(sys.argv[1]) if sys.argv[1:] else 20, MESH.shape["data"], 128


def loss_fn(model, ids):
    return model(ids, labels=ids, use_cache=False).loss


tokenizer = AutoTokenizer.from_pretrained(NAME)
text = tokenizer(" ".join(topics.values()), return_tensors="pt", verbose=False).input_ids[0]
batches = text.unfold(0, BATCH * LENGTH, BATCH * LENGTH).unflatten(1, (BATCH, LENGTH))

fast = tb.from_pretrained(AutoModelForCausalLM, NAME, mesh=MESH, sharding="auto", dtype="float32")
optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(2e-5))
step = fast.train().train_step(loss_fn, optimizer, remat=True, compute_dtype=torch.bfloat16)
if os.path.exists("checkpoint"):
    step.restore("checkpoint")
while step.count < STEPS:
    loss = step(batches[step.count % len(batches)])
    print(f"step {step.count}: loss {loss:.3f}")
    if step.count % 10 == 0 or step.count == STEPS:
        step.save("checkpoint")

fast.save_pretrained("finetuned")
tokenizer.save_pretrained("finetuned")
