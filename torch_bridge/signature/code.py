"""Whose code a function is, and what it names."""

import dis
import functools
import importlib.util
import os
import site
import sys
import sysconfig
from collections.abc import Iterator, Sequence
from types import CodeType
from typing import Any, NamedTuple

OWN = os.path.dirname(os.path.dirname(__file__)) + os.sep
_SITES = tuple(os.path.join(p, "") for p in (*site.getsitepackages(), site.getusersitepackages()))
_STANDARD = (os.path.join(sysconfig.get_path("stdlib"), ""), "<frozen")
# These may be anywhere: in a checkout, or in a folder that the user's code is in too.
_PACKAGES = tuple(
    os.path.join(folder, "")
    for spec in map(importlib.util.find_spec, ("torch", "jax", "jaxlib", "numpy", "sympy"))
    for folder in (spec and spec.submodule_search_locations) or ()
)


def _is_in_a_site(path: str) -> bool:
    return path.startswith(_SITES) or "site-packages" in path


def is_machinery(path: str) -> bool:
    """Whether the code is Python's own, or of a package that a capture itself runs on."""
    return path.startswith(_PACKAGES) or (path.startswith(_STANDARD) and not _is_in_a_site(path))


@functools.lru_cache(maxsize=4096)
def is_library_file(path: str) -> bool:
    """Whether the code is installed rather than the user's own."""
    return path.startswith(OWN) or is_machinery(path) or _is_in_a_site(path)


def is_library(module_name: Any) -> bool:
    """Whether a module is installed rather than the user's own."""
    path = getattr(sys.modules.get(module_name), "__file__", None)
    return module_name in sys.builtin_module_names or is_library_file(path or "")


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _with_nested(inner)


@functools.lru_cache(maxsize=4096)
def names_in(code: CodeType) -> tuple[str, ...]:
    """The names of all globals, attributes and imports."""
    return tuple(dict.fromkeys(name for part in _with_nested(code) for name in part.co_names))


def tests_exact_type(code: CodeType) -> bool:
    """Whether it may ask `type(x) is int`, which no stand-in for a number can answer rightly."""

    def has_both(names: Sequence[str]) -> bool:
        return "type" in names and ("int" in names or "float" in names)

    return has_both(names_in(code)) and has_both(mentions(code).variables)


class Mentions(NamedTuple):
    """What the user's code refers to outside itself."""

    variables: tuple[str, ...]  # `output.loss` does not read a script's variable `loss`.
    imports: tuple[str, ...]
    environment: tuple[str, ...]  # If it uses the environment, each string that could be a key.


@functools.lru_cache(maxsize=4096)
def mentions(code: CodeType) -> Mentions:
    """Slower than `names_in`, as it reads the instructions."""
    steps = [step for part in _with_nested(code) for step in dis.get_instructions(part)]
    variables = (s.argval for s in steps if "GLOBAL" in s.opname or "_NAME" in s.opname)
    imports = (s.argval for s in steps if s.opname == "IMPORT_NAME")
    uses_environment = not {"environ", "getenv"}.isdisjoint(names_in(code))
    constants = (s.argval for s in steps if s.opname == "LOAD_CONST" and uses_environment)
    keys = (key for key in constants if isinstance(key, str) and key.isidentifier())
    return Mentions(*(tuple(dict.fromkeys(found)) for found in (variables, imports, keys)))
