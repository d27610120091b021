"""The options of a wrapped module, checked once."""

import dataclasses
import os
from collections.abc import Iterable, Mapping
from typing import Any

from torch_bridge.errors import BridgeError

_JIT_ARGUMENTS = {
    "donate_argnums", "donate_argnames", "static_argnums", "static_argnames",
    "compiler_options", "keep_unused", "inline", "device", "backend",
}  # fmt: skip
_CHOICES = {
    "kernels": ("auto", "xla", "pallas"),
    "precision": (None, "bfloat16", "int8"),
}


def _several(value: Any) -> tuple[Any, ...]:
    if value is None:
        return ()
    return tuple(value) if isinstance(value, Iterable) and type(value) is not str else (value,)


@dataclasses.dataclass(frozen=True)
class Options:
    """The arguments of `JittableModule`, which documents them."""

    extra_jit_args: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    dedup_parameters: bool = True
    device: Any = None
    mesh: Any = None
    sharding: Any = None
    write_back: bool = True
    checks: bool = True
    strict: bool = False
    max_variants: int = 16
    buckets: Any = None
    kernels: str = "auto"
    precision: str | None = None
    cache_dir: str | os.PathLike[str] | None = None
    skip_passes: tuple[str, ...] = ()
    dump_passes: str | os.PathLike[str] | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "skip_passes", _several(self.skip_passes))
        if not isinstance(self.dump_passes, (str, os.PathLike, type(None))):
            raise BridgeError(f"dump_passes={self.dump_passes!r} is not the path of a folder")
        if not isinstance(self.extra_jit_args, Mapping):
            raise BridgeError("extra_jit_args has to be a dict of arguments for jax.jit")
        if unknown := sorted(set(self.extra_jit_args) - _JIT_ARGUMENTS):
            raise BridgeError(
                f"extra_jit_args does not take {unknown}. It takes {sorted(_JIT_ARGUMENTS)}; "
                "to place state and inputs on several devices, pass mesh= and sharding="
            )
        if not all(type(n) is int and n >= 0 for n in self.jit_argument("donate_argnums")):
            raise BridgeError("donate_argnums has to hold positions in (params, buffers, *args)")
        for name, choices in _CHOICES.items():
            if getattr(self, name) not in choices:
                raise BridgeError(f"{name}={getattr(self, name)!r} is not one of {choices}")
        if type(self.max_variants) is not int or self.max_variants < 1:
            raise BridgeError(f"max_variants={self.max_variants!r} is not a positive integer")
        if self.mesh is not None and self.device is not None:
            raise BridgeError("pass either device= or mesh=, not both")
        if self.mesh is not None and self.precision == "int8":
            raise BridgeError('precision="int8" needs one device. On a mesh, use "bfloat16"')
        if self.mesh is None and self.sharding is not None:
            raise BridgeError("sharding= needs the devices to shard over: pass mesh= as well")

    def jit_argument(self, name: str) -> tuple[Any, ...]:
        """An entry of `extra_jit_args` that may be one position or name, or several."""
        return _several(self.extra_jit_args.get(name))

    def donates(self, position: int, name: str) -> bool:
        """Whether the user asked to donate this argument of `(params, buffers, *args)`."""
        by_position = position in self.jit_argument("donate_argnums")
        return by_position or name in self.jit_argument("donate_argnames")
