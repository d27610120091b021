"""The options of a wrapped module, checked once, and the checks that other entries share."""

import dataclasses
import difflib
import functools
import inspect
import numbers
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ParamSpec, TypeVar

from torch_bridge.errors import BridgeError, BridgeTypeError
from torch_bridge.files.paths import as_path

P = ParamSpec("P")
T = TypeVar("T")

_JIT_ARGUMENTS = {
    "donate_argnums", "donate_argnames", "static_argnums", "static_argnames",
    "compiler_options", "keep_unused", "inline", "device", "backend",
}  # fmt: skip
_CHOICES = {
    "kernels": ("auto", "xla", "pallas"),
    "precision": (None, "bfloat16", "int8"),
}
_SWITCHES = ("dedup_parameters", "write_back", "checks", "strict")


def require_known_names(name: str, function: Callable[..., Any], given: Iterable[str]) -> None:
    """Answer a keyword that a function lacks with those that the entry called `name` takes."""
    parameters = inspect.signature(function).parameters
    if unknown := [keyword for keyword in given if keyword not in parameters]:
        options = [p.name for p in parameters.values() if p.default is not p.empty]
        near = difflib.get_close_matches(unknown[0], options, n=1)
        hint = f" Is {near[0]} meant?" if near else ""
        raise BridgeTypeError(
            f"{name} has no option {unknown[0]!r}.{hint} It takes {', '.join(options)}"
        )


def with_checked_names(name: str) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """`require_known_names`, for each call of a function."""

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        @functools.wraps(function)
        def checked(*args: P.args, **kwargs: P.kwargs) -> T:
            require_known_names(name, function, kwargs)
            return function(*args, **kwargs)

        return checked

    return decorate


def require_switch(name: str, value: Any) -> None:
    """None, 0, 1 and a scalar of an array library serve too. A text such as "no" would be true."""
    plain = value.item() if getattr(value, "shape", None) == () else value
    if plain is not None and not (isinstance(plain, numbers.Real) and plain in (0, 1)):
        raise BridgeError(f"{name}={value!r} is neither True nor False")


def _several(value: Any) -> tuple[Any, ...]:
    if value is None:
        return ()
    is_one = isinstance(value, (str, bytes)) or getattr(value, "shape", None) == ()
    return tuple(value) if isinstance(value, Iterable) and not is_one else (value,)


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
        for name in _SWITCHES:
            require_switch(name, getattr(self, name))
        if self.cache_dir not in (None, ""):
            as_path(self.cache_dir, "cache_dir")
        dumps = self.dump_passes
        if dumps not in (None, "") and os.path.isfile(as_path(dumps, "dump_passes")):
            raise BridgeError(f"dump_passes needs a folder, and {self.dump_passes} is a file")
        self._check_jit_arguments()
        for name, choices in _CHOICES.items():
            if not isinstance(value := getattr(self, name), str | None) or value not in choices:
                raise BridgeError(f"{name}={value!r} is not one of {choices}")
        if type(self.max_variants) is not int or self.max_variants < 1:
            raise BridgeError(f"max_variants={self.max_variants!r} is not a positive integer")
        if self.mesh is not None and self.device is not None:
            raise BridgeError("pass either device= or mesh=, not both")
        if self.mesh is not None and self.precision == "int8":
            raise BridgeError('precision="int8" needs one device. On a mesh, use "bfloat16"')
        if self.mesh is None and self.sharding is not None:
            raise BridgeError("sharding= needs the devices to shard over: pass mesh= as well")

    def _check_jit_arguments(self) -> None:
        given = self.extra_jit_args
        if not isinstance(given, Mapping):
            raise BridgeError(
                f"extra_jit_args has to be a dict with keys among {sorted(_JIT_ARGUMENTS)}, "
                f"not {given!r}"
            )
        if unknown := sorted(set(given) - _JIT_ARGUMENTS, key=str):
            raise BridgeError(
                f"extra_jit_args does not take {unknown}. It takes {sorted(_JIT_ARGUMENTS)}; "
                "to place state and inputs on several devices, pass mesh= and sharding="
            )
        positions = "positions in (params, buffers, *args), such as (0, 2)"
        names = 'names of arguments, such as ("mask",)'
        entries: list[tuple[str, Callable[[Any], bool], str]] = [
            ("donate_argnums", lambda n: type(n) is int and n >= 0, positions),
            ("static_argnums", lambda n: hasattr(n, "__index__"), positions),
            ("donate_argnames", lambda name: isinstance(name, str), names),
            ("static_argnames", lambda name: isinstance(name, str), names),
        ]
        for name, fits, wanted in entries:
            if not all(map(fits, self.jit_argument(name))):
                raise BridgeError(f"{name} has to hold {wanted}, not {given[name]!r}")
        for name in ("keep_unused", "inline"):
            require_switch(name, given.get(name))
        try:
            self.compiler_options()
        except (TypeError, ValueError):
            raise BridgeError(
                "compiler_options has to be a dict of XLA's options, such as "
                f"{{'xla_cpu_enable_fast_math': False}}, not {given['compiler_options']!r}"
            ) from None

    def compiler_options(self) -> dict[str, Any]:
        """The user's options for XLA."""
        return dict(self.extra_jit_args.get("compiler_options") or {})

    def jit_argument(self, name: str) -> tuple[Any, ...]:
        """An entry of `extra_jit_args` that may be one position or name, or several."""
        return _several(self.extra_jit_args.get(name))

    def donates(self, position: int, name: str) -> bool:
        """Whether the user asked to donate this argument of `(params, buffers, *args)`."""
        by_position = position in self.jit_argument("donate_argnums")
        return by_position or name in self.jit_argument("donate_argnames")
