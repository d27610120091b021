"""Validates each graph after each pass. `conftest.py` has it watch every test."""

import operator
import threading

import torch
from torch import fx

from torch_bridge.ir.graph import Spec, inputs_of, outputs_of, spec_of, subgraphs
from torch_bridge.ops import registry
from torch_bridge.passes.hoist import Derived

_seen = threading.local()
_sound = set()  # The calls whose shapes are known to be right.


class InvalidGraph(BaseException):
    """No Exception, so that none of the library's fallbacks can take it for the model's own."""


def _require(condition, message):
    if not condition:
        raise AssertionError(message)


def _described(spec):
    """Comparing symbolic sizes would leave guards."""
    return repr(spec)


def _blank(spec):
    if isinstance(spec, Spec):
        return torch.empty(spec.shape, dtype=spec.dtype, device="meta")
    return spec and [_blank(item) for item in spec]


def _check_shapes(node):
    """A node that a pass made has the shape that its operator gives on its inputs' shapes."""
    call = fx.map_arg((node.args, node.kwargs), lambda given: given.meta["spec"])
    key = node.target, repr(call), repr(node.meta["spec"])
    if key not in _sound:
        args, kwargs = fx.map_arg((node.args, node.kwargs), lambda x: _blank(x.meta["spec"]))
        # These rules take an array in the place of a number that varies.
        kwargs = {
            n: 1 if n in ("alpha", "value") and torch.is_tensor(x) else x for n, x in kwargs.items()
        }
        if "device" in kwargs:
            kwargs = {**kwargs, "device": torch.device("meta")}
        with torch._C.DisableTorchFunction(), torch._C._DisableAutocast():
            found = spec_of(node.target(*args, **kwargs))
        _require(found.shape == node.meta["spec"].shape, f"{node} has the shape {found.shape}")
        _sound.add(key)


def _forms(graph):
    """Each call with the shapes that go in and come out, by a description of that."""
    forms = {}
    for node in graph.nodes:
        if node.op == "call_function":
            shapes = [given.meta.get("spec") for given in (node, *node.all_input_nodes)]
            forms[node.target, _described(shapes)] = node
        for inner in subgraphs(node):
            forms |= _forms(inner)
    return forms


def _check_alone(graph):
    graph.lint()
    sources = [node.meta["source"] for node in inputs_of(graph)]
    _require(len(set(sources)) == len(sources), "two placeholders have one source")
    for node in graph.nodes:
        _require(node.op == "output" or "spec" in node.meta, f"{node} has no spec")
        if node.target is operator.getitem:
            part = node.args[0].meta["spec"][node.args[1]]
            _require(_described(part) == _described(node.meta["spec"]), f"{node} is not its part")
        elif node.op == "call_function" and not node.meta.get("host"):
            _require((node.target, None) in registry._RULES, f"{node} has no rule")
        for inner in subgraphs(node):
            _check_alone(inner)


def _summary(graph):
    read = {node.meta["source"] for node in inputs_of(graph)}
    read = {each for s in read for each in (s.sources if isinstance(s, Derived) else [s])}
    outputs = [_described(node.meta["spec"]) for node in outputs_of(graph)]
    guards = {node.meta["where"] for node in graph.nodes if node.meta.get("guess")}
    return read, outputs, guards, _forms(graph)


def _check_change(before, after):
    _require(after[0] <= before[0], "it reads an input that the graph did not have")
    _require(after[1] == before[1], "the outputs have changed their shapes or dtypes")
    _require(after[2] == before[2], "a guard is gone")
    for form, node in after[3].items():
        spec = node.meta["spec"]
        is_aten = getattr(node.target, "namespace", "") == "aten" and isinstance(spec, Spec)
        if form not in before[3] and is_aten and all(type(n) is int for n in spec.shape):
            _check_shapes(node)


def check(name, graph):
    """An observer of the pipeline."""
    try:
        _check_alone(graph)
        summary = _summary(graph)
        if name != "captured":
            _check_change(_seen.summary, summary)
        _seen.summary = summary
    except Exception as error:
        raise InvalidGraph(f"after the pass {name!r}: {error}") from error
