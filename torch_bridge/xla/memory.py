"""What a program needs beside its arguments, and what its devices have left."""

import contextlib
import math
import mmap
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax

from torch_bridge.errors import BridgeError

_NEGLIGIBLE_ON_HOST = 2**26  # Asking the system would cost more than a program that needs less.
_LOW_ON_HOST = 2**28  # Compiling a model may take this much.
_MEMINFO = Path("/proc/meminfo")
_GROUPS = Path("/sys/fs/cgroup")
# A container's limit, and the part of its use that cannot be reclaimed, in cgroups 2 and 1.
_GROUP_FILES = (("memory.max", "anon"), ("memory/memory.limit_in_bytes", "total_rss"))


def planned_bytes(compiled: jax.stages.Compiled) -> int:
    """What a run allocates on each device: scratch, and results that reuse no argument."""
    plan: Any = compiled.memory_analysis()
    if plan is None:
        return 0
    return int(plan.temp_size_in_bytes + plan.output_size_in_bytes - plan.alias_size_in_bytes)


def shard_bytes(arrays: Any) -> int:
    """What a tree of arrays, or of their structs, takes on each device."""
    leaves = jax.tree.leaves(arrays)
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in leaves)


def is_exhaustion(error: Exception) -> bool:
    """Whether an error of XLA's says that memory ran out."""
    return "RESOURCE_EXHAUSTED" in str(error) or "out of memory" in str(error).lower()


def out_of_memory(details: Any, outcome: str = "Nothing has changed") -> BridgeError:
    """The error for a program that does not fit."""
    return BridgeError(
        f"the program is out of memory. {str(details).rstrip('.')}. {outcome}. Use a smaller "
        "batch, a train step's accumulate= or remat=, or a mesh with sharding='fsdp'"
    )


class Memory:
    """The memory of this process's devices. If they are `on_host`, they share the system's."""

    def __init__(self, devices: Sequence[Any], on_host: bool) -> None:
        self._devices, self.on_host = devices, on_host

    def shortage(self, size: int) -> str | None:
        """Why each device cannot allocate so many bytes, if that is known."""
        if self.on_host:
            size *= len(self._devices)
            return _host_shortage(size) if size >= _NEGLIGIBLE_ON_HOST else None
        for device in self._devices:
            stats = device.memory_stats() or {}
            free = (stats.get("bytes_limit") or math.inf) - stats.get("bytes_in_use", 0)
            if size > free:
                return f"It needs {_gib(size)} more, and {device} has {_gib(free)} free"
        return None

    def host(self) -> "Memory":
        """The system's memory, as the same devices would share it."""
        return Memory(self._devices, on_host=True)


def is_host_low() -> bool:
    """Whether it is time to give up what can be made again."""
    return _host_shortage(_LOW_ON_HOST) is not None


def _host_shortage(size: int) -> str | None:
    if size > (free := _free_on_host()):
        return f"It needs {_gib(size)} more, and the host has {_gib(free)} free"
    try:
        mmap.mmap(-1, size, access=mmap.ACCESS_COPY).close()  # It touches no page.
    except (OSError, OverflowError):
        return f"It needs {_gib(size)} more, which the system does not grant this process"
    return None


def _free_on_host() -> float:
    """Linux grants more than it has, and then kills the process."""
    free, swap = math.inf, 0
    with contextlib.suppress(OSError, LookupError):
        system = _numbers(_MEMINFO)
        free, swap = system["MemAvailable"] * 1024, system["SwapFree"] * 1024
    for name, used in _GROUP_FILES:
        with contextlib.suppress(OSError, LookupError, ValueError):
            limit = int((_GROUPS / name).read_text())
            free = min(free, limit - _numbers((_GROUPS / name).with_name("memory.stat"))[used])
    return free + swap


def _numbers(file: Path) -> dict[str, int]:
    return {name: int(n) for name, n in re.findall(r"^(\w+):? +(\d+)", file.read_text(), re.M)}


def _gib(size: float) -> str:
    return f"{size / 2**30:,.2f} GiB"
