"""A transformers model's files, in a folder or on the hub."""

import logging
import os
from pathlib import Path
from typing import Any

from transformers.utils import cached_file

from torch_bridge.compat import transformers_private
from torch_bridge.errors import BridgeError
from torch_bridge.files.paths import as_path
from torch_bridge.pretrained.stored import INDEX, WEIGHTS, has_shards_too, shard_names

log = logging.getLogger("torch_bridge")
_DEFAULTS = {
    "cache_dir": None, "force_download": False, "local_files_only": False, "proxies": None,
    "revision": None, "subfolder": "", "token": None,
}  # fmt: skip


class Source:
    """It takes the keywords that concern the hub out of `keywords`, and keeps them as `hub`."""

    def __init__(self, name: Any, keywords: dict[str, Any]) -> None:
        path = as_path(name, "name_or_folder")
        self.name, self.is_folder = os.path.expanduser(os.fsdecode(name)), path.is_dir()
        is_path = os.path.isabs(self.name) or self.name.startswith(".")
        if not self.is_folder and (is_path or path.exists()):
            raise BridgeError(f"{self.name} is not a folder. Pass one that save_pretrained wrote")
        hub: dict[str, Any] = {key: keywords.pop(key, usual) for key, usual in _DEFAULTS.items()}
        hub["subfolder"] = hub["subfolder"] or ""
        if hub["cache_dir"] is not None:
            hub["cache_dir"] = os.fspath(as_path(hub["cache_dir"], "cache_dir"))
        reach = {key: hub[key] for key in ("cache_dir", "local_files_only", "token")}
        hub["revision"] = transformers_private.resolve_revision(self.name, hub["revision"], **reach)
        self.hub = hub

    def find(self, filename: str) -> Path | None:
        """One of the files, downloaded if need be. None if there is none."""
        found = cached_file(self.name, filename, **self.hub, **transformers_private.IF_PRESENT)
        return None if found is None else Path(found)

    def weights(self, config: Any, variant: str | None) -> list[Path]:
        """The files that transformers would load, if they are safetensors."""
        single, index = (transformers_private.with_variant(n, variant) for n in (WEIGHTS, INDEX))
        if chosen := getattr(config, "transformers_weights", None):
            names = self._shards(chosen) if chosen.endswith(".index.json") else [chosen]
        elif file := self.find(single):
            names = [single]
            if self.is_folder and has_shards_too(file, file.with_name(index)):
                log.warning("%s has two checkpoints: loading %s, not the shards", self.name, single)
        else:
            names = self._shards(index)
        if not names or not all(name.endswith(".safetensors") for name in names):
            raise BridgeError(
                f"{self.name} has neither {single} nor shards in that format. Other formats are "
                "pickles, which can run code, and are never loaded. If you trust the files, load "
                "them with transformers once, and write them again with save_pretrained"
            )
        extras = (self.find(name) for name in type(config).extra_files if name not in names)
        return [*map(self._require, names), *filter(None, extras)]

    def _shards(self, index: str) -> list[str]:
        file = self.find(index)
        return [] if file is None else shard_names(file)

    def _require(self, name: str) -> Path:
        inside = not os.path.isabs(name) and ".." not in Path(name).parts
        if not inside or (file := self.find(name)) is None:
            raise BridgeError(f"{self.name} lacks its file {name}. Copy or download it again")
        return file
