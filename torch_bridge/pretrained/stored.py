"""Finds and opens the safetensors files of a checkpoint."""

import contextlib
import json
import os
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from torch_bridge.compat.safetensors_private import DTYPES
from torch_bridge.errors import BridgeError, BridgeWarning
from torch_bridge.files.paths import as_path
from torch_bridge.pretrained.deferred import Deferred, deferred

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
UNQUANTIZED = "Load the model's unquantized checkpoint; to save memory, use bfloat16"


def files_at(path: Any) -> list[Path]:
    """The files that a file, a folder or a list of them stands for."""
    if isinstance(path, (list, tuple)):
        return [file for item in path for file in files_at(item)]
    if not isinstance(path, (str, os.PathLike)):
        raise BridgeError(f"load_safetensors takes a path or a list of paths, not {path!r}")
    path = as_path(path)
    if not path.is_dir():
        return [path]
    single, index = path / WEIGHTS, path / INDEX
    if single.is_file():
        if not has_shards_too(single, index):
            return [single]
        newer = max(index, single, key=lambda file: file.stat().st_mtime_ns)
        warnings.warn(
            f"{path} holds two checkpoints, {WEIGHTS} and the shards that {INDEX} lists. That of "
            f"{newer.name} is loaded, since it was written later. Remove the other, or pass files",
            BridgeWarning,
            stacklevel=4,
        )
        if newer is single:
            return [single]
    if index.is_file():
        return [path / name for name in shard_names(index)]
    files = sorted(path.glob("[!.]*.safetensors"))
    if not files:
        raise BridgeError(f"the folder {path} has no .safetensors file")
    return files


def has_shards_too(single: Path, index: Path) -> bool:
    """Whether an index beside a single file is more than what an earlier save has left."""
    try:
        shards = {index.with_name(name) for name in shard_names(index)} - {single}
    except (BridgeError, ValueError):
        return False
    return bool(shards) and all(shard.is_file() for shard in shards)


def shard_names(index: Path) -> list[str]:
    """The files that an index lists."""
    try:
        names = set(json.loads(index.read_bytes())["weight_map"].values())
        return sorted(map(os.fspath, names))
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise BridgeError(f"{index} is not an index of safetensors files: {error!r}") from error


@contextlib.contextmanager
def opened(files: list[Path]) -> Iterator[dict[str, Deferred]]:
    """The files' tensors, which can be read until the block ends."""
    stored: dict[str, Deferred] = {}
    with contextlib.ExitStack() as stack:
        for file in files:
            with _reading(file):  # Not mapped: the pages that were read would stay resident.
                handle = stack.enter_context(safe_open(file, framework="pt", backend="pread"))
            keys = handle.keys()
            if twice := stored.keys() & keys:
                raise BridgeError(f"{min(twice)!r} is in {file} and in another file. Pass only one")
            stored |= {key: _entry(file, handle, key) for key in keys}
        yield stored


@contextlib.contextmanager
def _reading(file: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise BridgeError(
            f"cannot read {file} as a safetensors file: {error}. Copy or download it again"
        ) from error


def _entry(file: Path, handle: Any, key: str) -> Deferred:
    entry = handle.get_slice(key)
    shape, code = entry.get_shape(), entry.get_dtype()
    if code not in DTYPES:
        raise BridgeError(f"{key!r} in {file} is quantized, as {code}. {UNQUANTIZED}")

    def fetch() -> torch.Tensor:
        with _reading(file), torch.device("cpu"):
            return handle.get_tensor(key) if all(shape) else torch.empty(shape, dtype=DTYPES[code])

    return deferred(key, shape, DTYPES[code], fetch)


def refuse_codes(
    stored: Mapping[str, Deferred], value: Deferred, tensor: torch.Tensor, unused: Any
) -> None:
    """Raise if `value`, which `tensor` is to take, comes from codes that lack their scales."""
    for key in value.memory.sources:
        dtype = stored[key].dtype
        if (
            dtype.is_complex
            or dtype == torch.bool
            or (dtype.is_floating_point and dtype.itemsize > 1)
        ):
            continue
        layer = key[: key.rfind(".") + 1]
        beside = [other for other in unused if other.startswith(layer)]
        if dtype.is_floating_point:  # A float8 with nothing left over is a weight, only rounded.
            is_code = bool(beside) or any("scale" in other for other in unused)
        else:
            is_weight = isinstance(tensor, torch.nn.Parameter) and tensor.is_floating_point()
            scaled = any("scale" in other[len(layer) :] for other in beside)
            is_code = is_weight or (scaled and dtype.itemsize == 1)
        if is_code:
            raise BridgeError(
                f"the checkpoint is quantized: {key!r} holds {dtype} codes, which are not the "
                f"weights without their scales. {UNQUANTIZED}"
            )
