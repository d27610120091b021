"""Small models and losses for the tests of training, sharding and to_jax."""

import torch
import torch.nn.functional as F
from torch import nn


def gpt2():
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"vocab_size": 64, "n_positions": 16, "n_embd": 16, "n_layer": 1, "n_head": 2}
    config = GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
    return GPT2LMHeadModel(config).eval()


def cnn():
    return nn.Sequential(
        nn.Conv2d(3, 8, 3, padding=1, bias=False),
        nn.BatchNorm2d(8),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(8 * 3 * 3, 8),
    )


def next_token_loss(model, ids):
    return model(ids, labels=ids).loss


def class_loss(model, x, y):
    return F.cross_entropy(model(x), y)


def tokens():
    return (torch.randint(64, (8, 6)),)


def images():
    return torch.randn(8, 3, 6, 6), torch.randint(8, (8,))


def eager_losses(model, loss_fn, optimizer, batches):
    losses = []
    for batch in batches:
        optimizer.zero_grad()
        loss = loss_fn(model, *batch)
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    return torch.stack(losses)
