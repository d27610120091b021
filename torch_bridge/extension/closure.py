"""Finds the numbers and arrays that a function reads without taking them as arguments."""

import dis
import functools
import inspect
import types
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np
import torch

from torch_bridge.compat import torch_private
from torch_bridge.errors import BridgeError
from torch_bridge.signature import objects
from torch_bridge.signature.code import is_library_file

ARRAYS = (np.ndarray, jax.Array, torch.Tensor)


def refusal(function: str, array: Any, name: str = "") -> BridgeError:
    """The error for an array that a function closes over."""
    dtype = str(array.dtype).removeprefix("torch.")
    return BridgeError(
        f"{function} closes over {f'{name!r}, ' if name else ''}an array of shape "
        f"{tuple(array.shape)} and dtype {dtype}. Pass it as an argument: it would otherwise be "
        "frozen into the program and get no gradient. Python scalars are fine"
    )


def captured(function: Any) -> Iterator[tuple[str, Any]]:
    """The plain values and the arrays that a function names, itself or through what it calls."""
    return _walk([("", function)], frozenset(), {})


def _walk(
    members: Iterable[tuple[str, Any]], words: frozenset[str], seen: dict[Any, Any]
) -> Iterator[tuple[str, Any]]:
    """`words` are the names and strings in the code, which say what it can read of an object."""
    for name, value in members:
        if objects.is_value(value) or isinstance(value, ARRAYS):
            yield name, value
        elif (id(value), words) not in seen:
            seen[id(value), words] = value
            if isinstance(value, types.FunctionType):
                yield from _function(value, seen)
            else:
                yield from _walk(_members(name, value, words), words, seen)


def _function(function: types.FunctionType, seen: dict[Any, Any]) -> Iterator[tuple[str, Any]]:
    code = function.__code__
    cells = [
        (name, content)
        for name, cell in zip(code.co_freevars, function.__closure__ or ())
        for content in objects.attributes(cell).values()
    ]
    if is_library_file(code.co_filename):
        # A wrapper such as pallas_call or vmap holds the user's function. The rest is its own.
        wrapped = [(name, value) for name, value in cells if callable(value)]
        return _walk(wrapped, frozenset(), seen)
    loaded, words = _names(code)
    space = function.__globals__
    defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    members = [(name, space[name]) for name in loaded if name in space]
    return _walk([*cells, *members, *(("", value) for value in defaults)], words, seen)


@functools.lru_cache(maxsize=1024)
def _names(code: types.CodeType) -> tuple[tuple[str, ...], frozenset[str]]:
    """The globals that code loads, and all of its names and strings."""
    loaded = [step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"]
    words = {*code.co_names, *(word for word in code.co_consts if isinstance(word, str))}
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            loaded += _names(inner)[0]
            words |= _names(inner)[1]
    return tuple(dict.fromkeys(loaded)), frozenset(words)


def _members(name: str, value: Any, words: frozenset[str]) -> Iterable[tuple[str, Any]]:
    if isinstance(value, functools.partial):
        return [(name, value.func), (name, value.args), *value.keywords.items()]
    if isinstance(value, (jax.custom_vjp, jax.custom_jvp)):
        return [(name, getattr(value, part, None)) for part in ("fun", "fwd", "bwd", "jvp")]
    if isinstance(value, jax.stages.Wrapped):
        return [(name, getattr(value, "__wrapped__", None))]
    if isinstance(value, (list, tuple)):
        return [(name, item) for item in value]
    if isinstance(value, dict):
        return [(name, value[key]) for key in [key for key in value if key in words] or value]
    if isinstance(value, types.ModuleType):
        if is_library_file(getattr(value, "__file__", None) or "<frozen"):
            return []
    elif isinstance(value, types.MethodType):
        return _method(value.__func__, value.__self__)
    elif isinstance(call := inspect.getattr_static(value, "__call__", None), types.FunctionType):
        return [*_method(call, value), *_attributes(value, words)]
    return _attributes(value, words)


def _method(function: Any, owner: Any) -> list[tuple[str, Any]]:
    code = getattr(function, "__code__", None)
    if code is None or is_library_file(code.co_filename):
        return []
    return [("", function), *_attributes(owner, _names(code)[1])]


def _attributes(value: Any, words: frozenset[str]) -> list[tuple[str, Any]]:
    found = objects.attributes(value)
    if isinstance(value, torch.nn.Module):
        found |= {k: v for table in torch_private.TABLES[:3] for k, v in found[table].items()}
    return [(name, found[name]) for name in sorted(words & found.keys())]
