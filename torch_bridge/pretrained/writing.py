"""Writes the folder that transformers' `save_pretrained` writes, one tensor at a time."""

import collections
import contextlib
import functools
import json
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import split_state_dict_into_shards_factory

from torch_bridge.compat import transformers_private
from torch_bridge.compat.safetensors_private import DTYPES
from torch_bridge.errors import BridgeError
from torch_bridge.files.writing import flush, staging
from torch_bridge.pretrained.deferred import Deferred, Memory, holding
from torch_bridge.pretrained.placing import in_turn
from torch_bridge.pretrained.stored import INDEX, WEIGHTS
from torch_bridge.state.convert import host_view

_CODES = {dtype: code for code, dtype in DTYPES.items()}


def write_model(
    model: Any,
    folder: Path,
    options: dict[str, Any],
    current: Callable[[str, torch.Tensor], Deferred],
    write: Callable[[Callable[[], Any]], None],
) -> None:
    """`current` gives an entry's values. `write` runs work in the one process that writes."""
    tensors = _as_saved(model, options, current)
    variant = options.get("variant")
    single, index = (transformers_private.with_variant(n, variant) for n in (WEIGHTS, INDEX))
    sizes: collections.Counter[Memory] = collections.Counter()
    for tensor in tensors.values():
        sizes[tensor.memory] += tensor.nbytes
    split = split_state_dict_into_shards_factory(
        tensors,
        get_storage_size=lambda tensor: sizes[tensor.memory],
        get_storage_id=lambda tensor: tensor.memory,
        filename_pattern=single.replace(".safetensors", "{suffix}.safetensors"),
        max_shard_size=options.get("max_shard_size", "50GB"),
    )
    with contextlib.ExitStack() as stack:
        draft = Path()
        starts: dict[str, int] = {}

        def begin() -> None:
            nonlocal draft
            draft = stack.enter_context(staging(folder, "pretrained"))
            # With no tensors, it writes all the other files.
            model.save_pretrained(
                draft, **options | {"state_dict": {}, "save_original_format": False}
            )
            for file, names in split.filename_to_tensors.items():
                starts.update(_begin_file(draft / file, {name: tensors[name] for name in names}))
            if split.is_sharded:
                (draft / single).unlink(missing_ok=True)
                totals = {"total_parameters": model.num_parameters(), **split.metadata}
                content = {"metadata": totals, "weight_map": split.tensor_to_filename}
                (draft / index).write_text(json.dumps(content, indent=2, sort_keys=True) + "\n")

        def put(name: str, fetched: list[torch.Tensor]) -> None:
            with (draft / split.tensor_to_filename[name]).open("r+b") as stream:
                stream.seek(starts[name])
                stream.write(host_view(fetched[0].contiguous().view(-1).view(torch.uint8)).data)

        write(begin)
        for name, fetched in in_turn(tensors, "Writing weights"):
            if fetched[0].numel():
                write(functools.partial(put, name, fetched))
            fetched.clear()
        write(lambda: _commit(draft, folder, single, index))
        write(stack.close)


def _as_saved(model: Any, options: dict[str, Any], current: Any) -> dict[str, Deferred]:
    """The state under the keys of the files: a tied tensor once, and conversions undone."""
    state = options.get("state_dict")
    state = model.state_dict() if state is None else state
    unsaved = transformers_private.unsaved_keys(model) or ()
    state = {name: value for name, value in state.items() if name not in unsaved}
    for name, value in state.items():
        if not isinstance(value, torch.Tensor) or value.dtype not in _CODES:
            raise BridgeError(f"safetensors cannot hold {name}. Pass a state_dict= without it")
    kept = transformers_private.without_ties(dict(state), model)
    with torch.inference_mode(False):
        tensors = {name: current(name, state[name]) for name in kept}
        if options.get("save_original_format", True):
            tensors = transformers_private.revert_conversions(model, tensors)
    return {name: x if isinstance(x, Deferred) else holding(x) for name, x in tensors.items()}


def _begin_file(file: Path, tensors: Mapping[str, Deferred]) -> dict[str, int]:
    """Write a header, and say where each tensor starts. safetensors' writer needs all at once."""
    header: dict[str, Any] = {}
    end = 0
    for name in sorted(tensors, key=lambda name: (-tensors[name].itemsize, name)):  # For alignment.
        tensor = tensors[name]
        start, end = end, end + tensor.nbytes
        code, shape = _CODES[tensor.dtype], list(tensor.shape)
        header[name] = {"dtype": code, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps({"__metadata__": {"format": "pt"}, **header}, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    file.write_bytes(len(text).to_bytes(8, "little") + text)
    return {name: 8 + len(text) + entry["data_offsets"][0] for name, entry in header.items()}


def _commit(draft: Path, folder: Path, single: str, index: str) -> None:
    """Move the files in, and remove the earlier weights, which a reader might prefer."""
    shard = re.compile(
        re.escape(single.removesuffix(".safetensors")) + r"-\d{5}-of-\d{5}\.safetensors"
    )
    files = sorted(draft.iterdir(), key=lambda file: file.suffix != ".safetensors")
    earlier = {
        f.name for f in folder.iterdir() if f.name in (single, index) or shard.fullmatch(f.name)
    }
    for file in files:
        flush(file)
    for file in files:
        file.replace(folder / file.name)
    for name in earlier - {file.name for file in files}:
        (folder / name).unlink()
    flush(folder)
