"""The chips that can be planned for, as data. It needs neither torch nor JAX."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch_bridge.errors import BridgeError

GIB = 2**30


@dataclasses.dataclass(frozen=True)
class Chip:
    """A kind of accelerator."""

    platform: str  # As JAX names it, and a key of `COMPILERS`.
    memory: int  # The bytes that programs can use.
    hertz: float
    # What `get_topology_desc` takes for each number of chips that can be had together.
    topologies: Mapping[int, Mapping[str, Any]]
    cores: int = 1  # What one chip counts for in a target's name.
    share: float = 1.0  # Of the memory, what JAX takes by default.
    # The options with which the compiler writes down its estimates of time.
    estimating: Mapping[str, Any] = dataclasses.field(default_factory=dict)


def _tpu(name: str, gib: float, hertz: float, grids: str, cores: int = 1) -> Chip:
    joined = {"chip_config_name": "megacore"} if cores > 1 else {}
    topologies = {}
    for grid in grids.split():
        count = math.prod(map(int, grid.split("x")))
        topologies[count] = {"topology_name": f"{name}:{grid}", **joined}
    # One chip is the first of a host's four.
    return Chip("tpu", int(gib * GIB), hertz, {1: topologies[4], **topologies}, cores)


def _card(
    name: str, gib: float, gigahertz: float, capability: tuple[int, int], cores: int, lanes: int,
    threads: int, shared_kib: int, cache_mib: int, gigabytes_a_second: int,
) -> Chip:  # fmt: skip
    """`lanes`, `threads` and `shared_kib` are for one of the `cores`. XLA reads this text form."""
    limits = {
        "device_memory_size": int(gib * GIB), "memory_bandwidth": gigabytes_a_second * 10**9,
        "clock_rate_ghz": gigahertz, "core_count": cores, "fpus_per_core": lanes,
        "l2_cache_size": cache_mib << 20, "shared_memory_per_core": shared_kib << 10,
        "shared_memory_per_block": 48 << 10, "shared_memory_per_block_optin": shared_kib - 1 << 10,
        "threads_per_core_limit": threads, "threads_per_block_limit": 1024, "threads_per_warp": 32,
        "registers_per_core_limit": 2**16, "registers_per_block_limit": 2**16,
        "block_dim_limit_x": 2**31 - 1, "block_dim_limit_y": 65535, "block_dim_limit_z": 65535,
        "cuda_compute_capability": "{{major: {} minor: {}}}".format(*capability),
    }  # fmt: skip
    config = (
        f'platform_name: "CUDA" device_description_str: "NVIDIA {name}" '
        "runtime_version {major: 13} dnn_version_info {major: 9 minor: 12} "
        f"gpu_device_info {{{' '.join(f'{key}: {value}' for key, value in limits.items())}}}"
    )
    topologies = {
        count: {"target_config": config, "topology": f"1x{max(count // 8, 1)}x{min(count, 8)}"}
        for count in (2**n for n in range(9))
    }
    # XLA has tables of the speed of products from Hopper on, and fails if asked about others.
    estimating = {"xla_gpu_collect_cost_model_stats": True} if capability >= (9, 0) else {}
    return Chip("cuda", int(gib * GIB), gigahertz * 1e9, topologies, 1, 0.75, estimating)


_SQUARES = "2x2 2x4 4x4 4x8 8x8 8x16 16x16"
_CUBES = "2x2x1 2x2x2 2x2x4 2x4x4 4x4x4 4x4x8 4x8x8"
CHIPS = {
    "v4": _tpu("v4", 30.75, 1.05e9, _CUBES, cores=2),
    "v5e": _tpu("v5e", 15.75, 1.5e9, _SQUARES),
    "v5p": _tpu("v5", 95.74, 1.75e9, _CUBES, cores=2),
    "v6e": _tpu("v6e", 31.25, 1.75e9, _SQUARES),
    "l4": _card("L4", 22.0, 2.04, (8, 9), 58, 128, 1536, 100, 48, 300),
    "a100": _card("A100-SXM4-80GB", 79.1, 1.41, (8, 0), 108, 64, 2048, 164, 40, 2039),
    "h100": _card("H100 80GB HBM3", 79.1, 1.98, (9, 0), 132, 128, 2048, 228, 50, 3352),
    "h200": _card("H200", 139.7, 1.98, (9, 0), 132, 128, 2048, 228, 50, 4800),
    "b200": _card("B200", 178.3, 1.965, (10, 0), 148, 128, 2048, 228, 126, 8000),
}


class Machine(NamedTuple):
    """Some chips of one kind."""

    name: str
    chip: Chip
    chips: int


def find_machine(target: str) -> Machine:
    """For a name such as "h100" or "v5e-8"."""
    name = str(target).lower()
    kind = name.partition("-")[0]
    if kind not in CHIPS:
        raise BridgeError(
            f"there is no target {target!r}. The chips are {', '.join(CHIPS)}; for several, add "
            "their number, as in v5e-8"
        )
    chip = CHIPS[kind]
    counts = {kind: 1} | {f"{kind}-{n * chip.cores}": n for n in chip.topologies}
    if name not in counts:
        raise BridgeError(f"there is no target {target!r}. Choose among {', '.join(counts)}")
    return Machine(name, chip, counts[name])
