"""Greedy search and sampling with the loop on the device: the counterpart of `_sample`."""

import dataclasses
from typing import Any

import numpy as np
import torch
from transformers import generation as hf

from torch_bridge.capture.trace import draw_seed
from torch_bridge.drivers.generation import scores
from torch_bridge.drivers.generation.cache import FixedCache
from torch_bridge.drivers.generation.loop import MOST_STEPS, Loop, Settings, State
from torch_bridge.drivers.generation.shapes import wants_details
from torch_bridge.state.convert import copy_to_torch, host_view
from torch_bridge.state.placement import Placement

# Methods that transformers' loop calls between steps, and the classes whose versions the device
# loop repeats: each step adds one to the positions and a 1 to the mask. Whisper's only adds
# positions that follow its mask.
_BETWEEN_STEPS = ("_sample", "prepare_inputs_for_generation", "_update_model_kwargs_for_generation")
_REGULAR = ("GenerationMixin", "WhisperForConditionalGeneration")


@dataclasses.dataclass
class Request:
    """The arguments that transformers has prepared for its loop."""

    input_ids: torch.Tensor
    processors: Any
    criteria: Any
    config: Any
    streamer: Any
    model_kwargs: dict[str, Any]


def fits_device(model: Any, cache: FixedCache, request: Request) -> bool:
    """Whether the device loop does all that transformers' loop would."""
    owners = (getattr(getattr(model, name), "__qualname__", "") for name in _BETWEEN_STEPS)
    kwargs = request.model_kwargs
    return (
        all(owner.partition(".")[0] in _REGULAR for owner in owners)
        and scores.are_known(request.processors)
        and scores.fit_one_table(request.input_ids, request.processors)
        and cache.shapes.is_text_only(kwargs)
        and not wants_details(kwargs)
        and kwargs.get("logits_to_keep", 1) == 1
        and request.criteria.max_length is not None
        and not cache.forgets
    )


def decode(model: Any, cache: FixedCache, request: Request) -> Any:
    """Generate with the stand-in `model`. Raises Unfit, if at all, before it streams a token."""
    sequences, config, streamer = request.input_ids, request.config, request.streamer
    run, kwargs = model._bridge_run, request.model_kwargs | {"cache": cache}
    outputs = model._prefill(sequences, config, kwargs, is_first_iteration=not config.is_assistant)
    cache.prefilled = outputs
    kwargs = model._update_model_kwargs_for_generation(outputs, kwargs, cache.shapes.has_encoder)
    following = torch.cat([sequences, sequences.new_zeros(len(sequences), 1)], 1)
    inputs = model.prepare_inputs_for_generation(following, next_sequence_length=1, **kwargs)
    first, room = cache.length, cache.room(inputs)

    def make_loop() -> Loop:
        cache.reserve(1, inputs)
        return Loop(run.core, cache.arguments(inputs, first), cache.shapes.names)

    loop = make_loop()
    cache.prefilled = None  # From here on, this loop does not give up.
    state, settings = _start(request, cache, outputs.logits, loop.random, run.core.placement)
    on_device = (hf.MaxLengthCriteria, hf.EosTokenCriteria)
    on_host = hf.StoppingCriteriaList(c for c in request.criteria if type(c) not in on_device)
    wanted = {"scores": config.output_scores, "logits": config.output_logits}
    records: dict[str, tuple[torch.Tensor, ...]] = {
        name: () for name in wanted if wanted[name] and config.return_dict_in_generate
    }
    one_by_one = streamer is not None or bool(on_host or records)
    end = min(c.max_length for c in request.criteria if type(c) is hf.MaxLengthCriteria)
    begins, unfinished = True, torch.ones(len(sequences), dtype=torch.bool)
    while sequences.shape[1] < end and unfinished.any():
        steps = min(1 if one_by_one else MOST_STEPS, end - sequences.shape[1]) - begins
        if room is not None:
            steps = min(steps, first + room - cache.length)
        if not begins and steps < 1:
            raise cache.overflow(1)
        if not begins and not cache.free:
            loop = make_loop()
        steps = min(steps, cache.free)
        settings = settings._replace(steps=np.int64(steps), begins=np.bool_(begins))
        state = state._replace(stored=[array for pair in cache.stored for array in pair])
        if run.lowered is not None:
            with run.core.locked():
                run.lowered.append(loop.program(state, settings).lower().staged)
            return sequences
        state, chosen = loop.run(state, settings)
        arrays = iter(state.stored)
        cache.stored = tuple(tuple(next(arrays) for _ in pair) for pair in cache.stored)
        cache.length += chosen.shape[1] - begins
        begins, tokens = False, torch.from_numpy(cache.without_padding(chosen))
        sequences = torch.cat([sequences, tokens.to(sequences.device)], 1)
        for name in records:
            row = cache.without_padding(copy_to_torch(getattr(state, name), sequences.device))
            records[name] += (row.float().flatten(1),)
        unfinished = cache.without_padding(copy_to_torch(state.unfinished))
        if on_host:
            unfinished &= ~on_host(sequences, records.get("scores")).cpu()
            padding = len(state.unfinished) - len(unfinished)
            state = state._replace(unfinished=np.pad(unfinished.numpy(), (0, padding)))
        if streamer is not None:
            streamer.put(tokens[:, 0])
    if streamer is not None:
        streamer.end()
    if not config.return_dict_in_generate:
        return sequences
    kind = (
        hf.GenerateEncoderDecoderOutput
        if cache.shapes.has_encoder
        else hf.GenerateDecoderOnlyOutput
    )
    return kind(sequences=sequences, cache=cache, **records)


def _start(
    request: Request, cache: FixedCache, logits: Any, random: bool, placement: Placement
) -> tuple[State, Settings]:
    config, prompt = request.config, cache.with_padding(request.input_ids)
    batch, vocabulary = len(prompt), logits.shape[-1]
    links = list(map(scores.link_of, request.processors))
    chain = scores.chain_of(links, np.full(batch, bool(config.do_sample)), vocabulary)
    ends = np.zeros(vocabulary, bool)
    for criterion in request.criteria:
        if type(criterion) is hf.EosTokenCriteria:
            ends |= scores.token_mask(criterion.eos_token_id, vocabulary)
    # Without end tokens, transformers lets a finished sequence run on beside the others.
    pads = any(hasattr(criterion, "eos_token_id") for criterion in request.criteria)
    pad = int(config._pad_token_tensor) if pads else -1
    seen = scores.seen_in(request.input_ids, request.processors, vocabulary)
    state = State(
        stored=None,
        cached=np.int64(cache.length),
        length=np.int64(prompt.shape[1]),
        token=np.zeros(batch, np.int64),
        unfinished=np.arange(batch) < len(request.input_ids),
        seen=cache.with_padding(seen).numpy().copy(),
        logits=host_view(cache.with_padding(logits)).copy(),
        scores=np.zeros((batch, vocabulary), np.float32),
    )
    seed = placement.agreed(draw_seed()) if config.do_sample or random else np.zeros(2, np.uint32)
    settings = Settings(None, None, seed, ends, np.int64(pad), np.bool_(pads), chain)
    return state, settings
