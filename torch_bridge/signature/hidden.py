"""Reads the state of objects that keep it out of their attributes."""

import array
import contextvars
import itertools
import operator
import random
import threading
import types
from collections.abc import Iterator
from typing import Any

import numpy as np

from torch_bridge.compat import torch_private
from torch_bridge.errors import Untraceable
from torch_bridge.signature.objects import Identity, Value, is_value

_SCRIPTED = torch_private.ScriptModule


def _shallow(value: Any) -> Any:
    if type(value) in (list, tuple):
        return tuple(map(_shallow, value))
    if type(value) is dict:
        return _shallow(list(value.items()))
    return Value(value) if is_value(value) else Identity(value)


def hidden_state(value: Any) -> Any:
    """The state of an object that keeps it out of sight, or None if we cannot tell."""
    if isinstance(value, np.ndarray):
        return value.shape, value.dtype.str, hash(value.tobytes())
    if isinstance(value, random.Random):
        return None if isinstance(value, random.SystemRandom) else hash(value.getstate())
    if isinstance(value, np.random.Generator):
        return repr(value.bit_generator.state)
    if isinstance(value, np.random.RandomState):
        _, keys, *position = value.get_state()
        return hash(keys.tobytes()), *position  # type: ignore[attr-defined]
    if isinstance(value, (bytearray, array.array, itertools.count)):
        return repr(value)
    if isinstance(value, contextvars.ContextVar):
        try:
            return _shallow(value.get())
        except LookupError:
            return "unset"
    if isinstance(value, threading.Event):
        return value.is_set()
    if isinstance(value, threading.local):
        return _shallow(vars(value))
    if isinstance(value, _SCRIPTED):
        members = torch_private.script_members(value)["named_attributes"]
        return _shallow([pair for pair in members if not isinstance(pair[1], _SCRIPTED)])
    if isinstance(value, types.GeneratorType) and value.gi_frame is not None:
        frame = value.gi_frame
        return frame.f_lasti, *map(id, frame.f_locals.values())
    return operator.length_hint(value, -1) if isinstance(value, Iterator) else None


def require_no_hidden_writes(value: Any) -> None:
    """Refuse TorchScript that assigns to attributes, since a capture could not undo that."""
    if isinstance(value, _SCRIPTED):
        names = torch_private.script_method_names(value)
        graphs = (torch_private.script_method(value, name).graph for name in names)
        if any(graph.findNode("prim::SetAttr") for graph in graphs):
            raise Untraceable("a TorchScript module assigns to its attributes")
