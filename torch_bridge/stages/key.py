"""What a call is filed under, and why it could not use an earlier program."""

from typing import Any, NamedTuple

from torch_bridge.signature.template import TENSOR, leaves
from torch_bridge.stages.modes import MODE_NAMES
from torch_bridge.stages.scan import State


class Key(NamedTuple):
    """Calls with one key differ only in the values of their tensors."""

    method: Any
    arguments: Any
    state: State
    modes: tuple[Any, ...]
    layouts: Any = None  # The strides of the arguments, once a trace has depended on them.
    dtypes: Any = None  # Those of the arrays that a pure function is given for the state.


def _argument_leaves(key: Key) -> dict[str, str]:
    positional, keywords, specs = key.arguments
    found = {}
    for name, template in (*enumerate(positional), *keywords):
        for path, leaf in leaves(template):
            if type(leaf) is tuple and leaf[0] == TENSOR:
                shape, dtype, requires_grad = specs[leaf[1]]
                text = f"{str(dtype).removeprefix('torch.')}{list(shape)}"
                text += " that requires grad" * requires_grad
            else:
                text = repr(leaf)
            found[f"argument {name}{path}"] = text
    return found


def difference(before: Key, after: Key) -> str:
    """The first things in which two keys differ, in words."""
    old, new = _argument_leaves(before), _argument_leaves(after)
    changes = [
        f"{name} changed from {old.get(name, 'nothing')} to {new.get(name, 'nothing')}"
        for name in {**old, **new}
        if old.get(name) != new.get(name)
    ]
    for (label, was), (new_label, now) in zip(before.state.tokens, after.state.tokens):
        if (label, was) != (new_label, now):
            detail = (
                f" from {was!r} to {now!r}" if label == new_label and type(now) is not tuple else ""
            )
            changes.append(f"{new_label!r} in or around the model changed{detail}")
            break
    changes += [
        f"{name} changed" for name, a, b in zip(MODE_NAMES, before.modes, after.modes) if a != b
    ]
    if before.layouts != after.layouts:
        changes.append("the strides of an argument changed")
    if before.dtypes != after.dtypes and not changes:
        changes.append("the entries or the dtypes of the given state changed")
    return "; ".join(changes[:3]) or "a value that the model reads from a tensor changed"
