"""Makes the classes that a model takes and returns known to JAX, so that they pass through it."""

import contextlib
from typing import Any

import jax
import numpy as np

from torch_bridge.signature import objects
from torch_bridge.signature.template import OBJECT, TUPLE, Builder, Flattener, Template


def register_classes(template: Template) -> None:
    """Register each class of a template that holds tensors, unless JAX knows it already."""
    if type(template) is not tuple or template[0] not in (TUPLE, OBJECT):
        return
    kind, members = template[1], list(template[2])
    with contextlib.suppress(ValueError):  # It is registered already.
        if template[0] == OBJECT and template[5]:
            members += [member for _, member in template[3]]
            jax.tree_util.register_pytree_with_keys(kind, _flatten, _unflatten)
        elif template[0] == TUPLE and hasattr(kind, "n_sequence_fields"):  # As torch.max returns.
            jax.tree_util.register_pytree_node(kind, lambda t: (t, None), lambda _, t: kind(t))
    for member in members:
        register_classes(member)


def _is_setting(leaf: Any) -> bool:
    """False for arrays, and for the markers that JAX puts in their places."""
    if objects.is_value(leaf):
        return not isinstance(leaf, np.generic)
    return type(leaf) is not object and not type(leaf).__module__.startswith(("jax", "numpy"))


def _flatten(value: Any) -> tuple[list[tuple[Any, Any]], Any]:
    entries = objects.items(value)
    by_key = entries if isinstance(entries, dict) else dict(enumerate(entries or ()))
    children: list[tuple[Any, Any]] = [(jax.tree_util.DictKey(k), v) for k, v in by_key.items()]
    names, mirrored, settings = [], [], {}
    for name, member in objects.attributes(value).items():
        # A Hugging Face output holds each field twice, as an entry and as an attribute.
        if name in by_key and by_key[name] is member:
            mirrored.append(name)
        elif all(map(_is_setting, jax.tree.leaves(member))):
            settings[name] = member
        else:
            names.append(name)
    flat = Flattener(arrays=())
    static = flat.describe(tuple(sorted(settings.items()))), tuple(flat.code)
    names.sort()
    children += [(jax.tree_util.GetAttrKey(n), objects.attributes(value)[n]) for n in names]
    return children, (type(value), tuple(by_key), tuple(names), tuple(sorted(mirrored)), static)


def _unflatten(layout: Any, children: Any) -> Any:
    kind, keys, names, mirrored, (settings, code) = layout
    children = list(children)
    value = objects.base_of(kind).__new__(kind)
    by_key = dict(zip(keys, children))
    if isinstance(value, dict):
        for key, member in by_key.items():
            objects.set_item(value, key, member)
    elif keys:
        objects.set_items(value, list(by_key.values()))
    named = [*zip(names, children[len(keys) :]), *((name, by_key[name]) for name in mirrored)]
    for name, member in (*named, *Builder((), code).build(settings)):
        objects.set_attribute(value, name, member)
    return value
