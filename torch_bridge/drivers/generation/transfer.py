"""Converts the arrays in a nest of objects."""

from collections.abc import Callable
from typing import Any

from torch_bridge.signature.template import Builder, Flattener


def converted(nest: Any, kind: Any, convert: Callable[[Any], Any]) -> Any:
    """A nest with each array of this kind converted. The nest that was given does not change."""
    flat = Flattener(arrays=kind)
    template = flat.describe(nest)
    results: dict[int, Any] = {}
    for array in flat.tensors:
        if id(array) not in results:
            results[id(array)] = convert(array)
    arrays = [results[id(array)] for array in flat.tensors]
    return Builder(arrays, flat.code, originals=flat.objects).build(template)
