"""A bounded folder of checksummed entries, which any number of processes can share."""

import contextlib
import hashlib
import os
import re
import secrets
import stat
import time
from pathlib import Path

FORMAT = 1
_MAGIC = b"torch_bridge cache %d\n" % FORMAT
_DIGEST_SIZE = hashlib.sha256().digest_size
_OURS = re.compile(r"[0-9a-f]{64}\.(program|[0-9a-f]+\.partial)")
_ABANDONED_AFTER = 3600  # Seconds. Until then, a partial file may have a live writer.


class CacheProblem(Exception):
    """Why an entry, or the whole folder, cannot be used."""


def _require_private(status: os.stat_result, what: str) -> None:
    """Entries are machine code, so whoever can write one can run code as this user."""
    if not hasattr(os, "geteuid"):
        return
    if status.st_uid not in (0, os.geteuid()):
        raise CacheProblem(f"{what} belongs to another user and is not trusted")
    if status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        raise CacheProblem(f"other users can write to {what}, so it is not trusted (chmod go-w)")


def _digest(key: str, payload: bytes) -> bytes:
    """It covers the key as well, so that an entry under another's name is not taken for it."""
    digest = hashlib.sha256(key.encode())
    digest.update(payload)
    return digest.digest()


class CacheFolder:
    """Maps keys of 64 hexadecimal digits to bytes. Faults raise CacheProblem or OSError."""

    def __init__(self, path: Path, most_bytes: int) -> None:
        self._path, self._most_bytes = path, most_bytes
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
        _require_private(path.stat(), "the folder")

    def read(self, key: str) -> bytes | None:
        """The entry, or None if there is none."""
        entry = self._path / f"{key}.program"
        try:
            with entry.open("rb") as file:
                _require_private(os.fstat(file.fileno()), entry.name)
                header, payload = file.read(len(_MAGIC) + _DIGEST_SIZE), file.read()
        except FileNotFoundError:
            return None
        if header != _MAGIC + _digest(key, payload):
            raise CacheProblem(f"the entry {entry.name} is damaged")
        with contextlib.suppress(OSError):  # A read-only folder still gives hits.
            os.utime(entry)
        return payload

    def write(self, key: str, payload: bytes) -> None:
        """Store an entry, and drop those that were used longest ago to make room for it."""
        header = _MAGIC + _digest(key, payload)
        size = len(header) + len(payload)
        if size > self._most_bytes:
            raise CacheProblem(f"the program's {size} bytes exceed the limit of {self._most_bytes}")
        partial = self._path / f"{key}.{secrets.token_hex(8)}.partial"
        try:
            # No fsync: an entry that a power cut tears fails its checksum.
            with open(partial, "xb", opener=lambda p, flags: os.open(p, flags, 0o644)) as file:
                file.write(header)
                file.write(payload)
            os.replace(partial, self._path / f"{key}.program")
        finally:
            with contextlib.suppress(OSError):
                partial.unlink()
        self._evict(keep=f"{key}.program")

    def _evict(self, keep: str) -> None:
        found = []
        for path in self._path.iterdir():
            if _OURS.fullmatch(path.name):
                with contextlib.suppress(FileNotFoundError):  # Another process was quicker.
                    status = path.stat()
                    found.append((path.name == keep, status.st_mtime, status.st_size, path))
        total = 0
        for _, used, size, path in sorted(found, reverse=True):
            if path.suffix == ".partial":
                drop = time.time() - used > _ABANDONED_AFTER
            else:
                total += size
                drop = total > self._most_bytes
            if drop:
                path.unlink(missing_ok=True)
