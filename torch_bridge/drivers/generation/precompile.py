"""Compiles ahead all that `generate` needs within some limits, by generating a few tokens."""

import dataclasses
import itertools
import numbers
from typing import Any

import torch
from tqdm.auto import tqdm

from torch_bridge.drivers.generation.entry import generate, run_of
from torch_bridge.errors import BridgeError
from torch_bridge.stages import Core


def precompile_generate(core: Core, batch_size: int, max_length: int) -> None:
    """For up to `batch_size` sequences of up to `max_length` tokens, with the prompt's."""
    for name, value, least in (("batch_size", batch_size, 1), ("max_length", max_length, 3)):
        if not isinstance(value, numbers.Integral) or value < least:
            raise BridgeError(f"{name} has to be a whole number of at least {least}, not {value!r}")
    run = run_of(core)
    model: Any = core.model.get_submodule(next(iter(run.drivers))) if run.drivers else None
    if model is None or model.main_input_name != "input_ids":
        raise BridgeError(
            "precompile_generate is for transformers' models that read text. Call generate once "
            "for each shape"
        )
    from torch_bridge.drivers.generation.room import capacities
    from torch_bridge.drivers.generation.shapes import Shapes

    shapes = Shapes(model, core.placement)
    if shapes.positions is not None and max_length > shapes.positions:
        raise BridgeError(f"max_length is beyond the model's {shapes.positions} positions")
    sizes, lengths = capacities(0, shapes.capacity(max_length)), shapes.prompt_lengths(max_length)
    cases = [
        (length, size)
        for length, size in itertools.product(lengths, sizes)
        if shapes.has_encoder
        or size == shapes.capacity(length + 1)
        or (size > length and (length == 1 or (length == lengths[-1] and shapes.splits(length))))
    ]
    batches = sorted({shapes.rows(batch) for batch in range(1, batch_size + 1)})
    with core.locked():
        device = core.scanner.scan().device
    options = {"max_new_tokens": 2, "min_new_tokens": 2, "do_sample": False}
    for batch, (length, size) in tqdm(
        [*itertools.product(batches, cases)], "Compiling", unit="shape"
    ):
        ones = torch.ones(batch, length, dtype=torch.long, device=device)
        inputs = {"input_ids": ones, "attention_mask": ones.clone()}
        generate(dataclasses.replace(run, least_capacity=size), (), inputs | options)
