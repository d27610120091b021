"""The folder of an export. The manifest names the other files, so replacing it switches all."""

import contextlib
import itertools
import json
import os
import secrets
import shutil
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from torch_bridge.errors import BridgeError

FORMAT = 1
MANIFEST = "manifest.json"
_KIND = "torch_bridge export"


def as_path(path: Any) -> Path:
    """The absolute path of the folder that a user named."""
    if not isinstance(path, (str, os.PathLike)) or not os.fspath(path):
        raise BridgeError(f"{path!r} is not the path of a folder")
    return Path(os.path.realpath(os.path.expanduser(path)))


def _checksum(file: Path) -> int:
    value = 0
    with file.open("rb") as stream:
        while chunk := stream.read(2**20):
            value = zlib.crc32(chunk, value)
    return value


def _member(folder: Path, name: str) -> Path:
    file = Path(os.path.realpath(folder / name))
    if file.parent != folder:
        raise BridgeError(
            f"{name!r} leads outside the export at {folder}, and is not read. "
            "If it is a link, put a copy of the file in its place"
        )
    if not file.is_file():
        raise BridgeError(f"there is no export at {folder}, or not all of it: {name} is missing")
    return file


def read_manifest(folder: Path) -> dict[str, Any]:
    """The manifest of an export whose format this release knows."""
    try:
        manifest = json.loads(_member(folder, MANIFEST).read_bytes())
    except ValueError as error:
        raise BridgeError(
            f"{folder / MANIFEST} is truncated or damaged ({error}). Copy or export it again"
        ) from None
    if not isinstance(manifest, dict) or manifest.get("kind") != _KIND:
        raise BridgeError(f"{folder / MANIFEST} is not the manifest of a {_KIND}")
    version = manifest.get("format_version")
    if type(version) is not int or version < 1:
        raise BridgeError(f"{folder / MANIFEST} is damaged: its format version is {version!r}")
    if version > FORMAT:
        raise BridgeError(
            f"the export at {folder} has format {version}, newer than format {FORMAT}, which this "
            "release reads. Upgrade torch-bridge"
        )
    return manifest


def verified(folder: Path, manifest: dict[str, Any], name: str) -> Path:
    """A file of the export, if it is as it was written."""
    file, written = _member(folder, name), manifest["files"][name]
    if (size := file.stat().st_size) != written["bytes"]:
        fault = "truncated" if size < written["bytes"] else "damaged"
        fault += f": it has {size} bytes, not {written['bytes']}"
    elif _checksum(file) != written["crc32"]:
        fault = "damaged: its checksum is wrong"
    else:
        return file
    raise BridgeError(f"{file} is {fault}. Copy or export it again")


def _flush(path: Path) -> None:
    if os.name != "posix" and path.is_dir():
        return
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class Draft:
    """An export being written. Its files take names that are free, and count once committed."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._files: dict[str, Any] = {}
        self._made: list[Path] = []

    def add(self, stem: str, suffix: str, write: Callable[[Path], Any]) -> str:
        """Have `write` fill a new file, and return its name."""
        for number in itertools.count(1):
            file = self._folder / (f"{stem}.{number}{suffix}" if number > 1 else stem + suffix)
            with contextlib.suppress(FileExistsError):
                file.touch(exist_ok=False)
                break
        self._made.append(file)
        mode = file.stat().st_mode
        write(file)
        file.chmod(mode)  # safetensors replaces the file by one that only its owner can read.
        _flush(file)
        self._files[file.name] = {"bytes": file.stat().st_size, "crc32": _checksum(file)}
        return file.name

    def commit(self, entries: dict[str, Any]) -> None:
        """Make this the folder's export, and remove the files of the one before it."""
        entries = {"kind": _KIND, "format_version": FORMAT, **entries, "files": self._files}
        lines = (f" {json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items())
        text = "{\n" + ",\n".join(lines) + "\n}\n"
        name = self.add("manifest", ".partial", lambda file: file.write_text(text, "utf-8"))
        earlier = _earlier_files(self._folder) - self._files.keys()
        os.replace(self._folder / name, self._folder / MANIFEST)
        _flush(self._folder)
        for file in self._folder.iterdir():
            if file.name in earlier and file.name != MANIFEST:
                with contextlib.suppress(OSError):
                    file.unlink()

    def discard(self) -> None:
        """Remove what was written, unless the folder's manifest already names it."""
        with contextlib.suppress(OSError, BridgeError):
            committed = _earlier_files(self._folder)
            for file in self._made:
                if file.name not in committed:
                    file.unlink(missing_ok=True)


def _earlier_files(folder: Path) -> set[str]:
    if not os.path.lexists(folder / MANIFEST):
        return set()
    try:
        files = read_manifest(folder).get("files")
    except BridgeError as error:
        raise BridgeError(
            f"{folder / MANIFEST} is in the way. Remove it, or export to another folder ({error})"
        ) from None
    return set(files) if isinstance(files, dict) else set()


def require_writable(folder: Path) -> None:
    """Refuse a place where an export would overwrite something that is not an export."""
    if folder.exists() and not folder.is_dir():
        raise BridgeError(f"{folder} is a file, and an export is a folder. Choose another path")
    _earlier_files(folder)


@contextlib.contextmanager
def drafting(folder: Path) -> Iterator[Draft]:
    """A draft for this folder. If the block raises, the folder stays as it was."""
    staged = not folder.exists()
    place = folder.with_name(f".{secrets.token_hex(8)}.partial") if staged else folder
    draft = Draft(place)
    try:
        place.mkdir(parents=True, exist_ok=True)
        yield draft
        if staged:
            place.rename(folder)
    except BaseException:
        draft.discard()
        if staged:
            shutil.rmtree(place, ignore_errors=True)
        raise
